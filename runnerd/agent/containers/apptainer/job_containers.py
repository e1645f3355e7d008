"""Starting and stopping a job's containers: its own, its services and its Docker actions."""

import os
from typing import Dict

from ... import messages
from . import steps
from .container_request import Json, Request
from .launcher import Launcher
from .running import Command, Container
from .services import Services


class JobContainers:
    """The containers of one job. Between calls of the hook, the runner keeps their `state`."""

    def __init__(self, setting: messages.Setting, engine: str, runner_env: Dict[str, str]) -> None:
        self._setting = setting
        self._runner_env = runner_env
        self._launcher = Launcher(setting, engine)
        self._services = Services(setting.directory, self._launcher)

    def start(self, args: Json) -> Json:
        """Start the job's services and its own container, and return the hook's response."""
        services = self._services
        response: Json = {"state": {}, "context": {}}
        try:
            request = self._request(args["container"]) if args.get("container") else None
            services.start([self._request(service) for service in args.get("services") or []])
            if request:
                response = self._start_job_container(request)
        except BaseException:  # the runner keeps no state of a call that fails
            services.stop(services.state())
            raise
        response["state"].update(services=services.state(), hosts=services.hosts)
        response["context"]["services"] = services.context()
        return response

    def run_action(self, step: Json, state: Json) -> int:
        """Run a Docker action in a container of its own, and return its exit status."""
        request = self._request(step)
        image = self._launcher.image(request)
        hosts = state.get("hosts") or []
        env = self._launcher.container_env(request, image, hosts)
        command = Command(image.command(request), env, image.directory(request))
        container = self._launcher.start(request, image, hosts)
        try:
            return steps.run(self._setting, container, command)
        finally:
            container.stop()

    def stop(self, state: Json) -> None:
        # If the job has failed, a shell may yet enter it. The agent ends it in any case.
        if state.get("container") and not self._setting.spec.hold_failed_allocation:
            Container(state["container"]).stop()
        self._services.stop(state.get("services") or [])

    def _request(self, container: Json) -> Request:
        work = os.path.join(self._setting.directory, "root", "_work")
        return Request(container, self._runner_env, work)

    def _start_job_container(self, request: Request) -> Json:
        """Start the job's own container, and return its part of the hook's response."""
        containers = self._setting.spec.job_containers
        if not containers.writable:
            print(
                "runnerd: the image is read-only, so steps can write only to the workspace, "
                "HOME, /tmp and volumes. To install packages, " + steps.install_advice(containers)
            )
        if request.ports:
            print("runnerd: ignoring the container's ports; it listens on the node's own")
        image = self._launcher.image(request)
        container = self._launcher.start(request, image, self._services.hosts, is_jobs_own=True)
        env = self._launcher.container_env(request, image, self._services.hosts)
        alpine_test = Command(["/bin/sh", "-c", "test -e /etc/alpine-release"])
        is_alpine = container.run(alpine_test, 60).code == 0
        return {
            "state": {"container": container.directory, "env": env},
            "context": {"container": {"id": container.name, "network": "host"}},
            "isAlpine": is_alpine,  # the runner then uses its Node.js for musl
        }
