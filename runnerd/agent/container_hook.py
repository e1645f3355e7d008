"""Serves a workflow's `container:` with Singularity or Apptainer, as the runner's container hook.

Each call is a new process with a request on stdin. Each step is a container of its own; what
lasts from one to the next is the workspace, the home directory and /tmp.
"""

import json
import os
import re
import shlex
import sys
import tempfile
from typing import Any, Dict, List

from . import apptainer, cache, cleanup, commands, messages, network, shims
from .docker_options import RUN_SWITCHES, parse

Json = Dict[str, Any]

_PULL_TIMEOUT = 3600
_STEP = "/runnerd/step"
_IMAGE = re.compile(r"[a-zA-Z0-9][\w.:/@-]{0,400}$")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*$")


class Unsupported(Exception):
    pass


class Hook:
    def __init__(self, setting: messages.Setting, engine: str) -> None:
        self._setting = setting
        self._containers = setting.spec.job_containers._replace(engine=engine)

    def serve(self, request: Json) -> None:
        command, args = request["command"], request["args"]
        if command == "prepare_job":
            if args.get("services"):
                raise Unsupported("service containers need Docker or Podman")
            state = self._prepare(args["container"])
            with open(request["responseFile"], "w") as file:
                json.dump({"state": state, "isAlpine": self._is_alpine(state)}, file)
        elif command == "run_script_step":
            if not request.get("state"):  # an always() step, after a failed start
                raise Unsupported("the job's container did not start")
            self._run(request["state"], args, [args["entryPoint"], *_arguments(args)])
        elif command == "run_container_step":
            program = args.get("entryPoint") or apptainer.RUNSCRIPT
            self._run(self._prepare(args), args, [program, *_arguments(args)])

    def _prepare(self, container: Json) -> Json:
        if container.get("dockerfile"):
            raise Unsupported("a Dockerfile cannot be built here; use a published image instead")
        env = dict(container.get("environmentVariables") or {})
        mounts = [
            (mount.get("sourceVolumePath"), mount["targetVolumePath"], mount.get("readOnly"))
            for kind in ("systemMountVolumes", "userMountVolumes")
            for mount in container.get(kind) or []
        ]
        for option in parse(_split(container.get("createOptions") or ""), RUN_SWITCHES)[0]:
            value = option.value or ""
            if option.name == "--env":
                env.setdefault(value.partition("=")[0], value.partition("=")[2])
            elif option.name == "--volume" and ":" in value:
                source, target, mode = (value + ":").split(":")[:3]
                mounts.append((source, target, "ro" in mode.split(",")))
            elif option.name != "--gpus":
                print("runnerd: ignoring the Docker option " + option.name)
        binds = [self._bind(*mount) for mount in mounts if mount[0] != "/var/run/docker.sock"]
        image = self._image(container["image"], container.get("registry") or {})
        cleanup.note_image(self._setting, image)
        return {"image": image, "binds": binds, "env": env, "overlay": self._private("overlay-")}

    def _private(self, prefix: str) -> str:
        return tempfile.mkdtemp(prefix=prefix, dir=os.path.join(self._setting.directory, "engine"))

    def _bind(self, source: str, target: str, read_only: bool) -> str:
        if re.search("[,:]", (source or "") + target):
            raise Unsupported("a volume's path cannot have a comma or a colon")
        if not source or not source.startswith("/"):  # a named volume lasts for the job
            source = self._private("volume-")
        elif source.startswith(self._setting.directory + "/") and not os.path.lexists(source):
            os.makedirs(source)
        return "{}:{}{}".format(source, target, ":ro" if read_only else "")

    def _image(self, name: str, registry: Json) -> str:
        containers = self._containers
        image = containers.images.get(name)
        if image is None:
            name = name[len("docker://") :] if name.startswith("docker://") else name
            if not _IMAGE.match(name):
                raise Unsupported("{!r} is not an image's name".format(name))
            print("runnerd: getting " + name, flush=True)
            where = self._setting.cache
            if registry.get("password"):  # so that other repositories' jobs do not get it
                where = self._private("pull-")
                for prefix in ("APPTAINER", "SINGULARITY"):
                    os.environ[prefix + "_DOCKER_USERNAME"] = registry.get("username") or ""
                    os.environ[prefix + "_DOCKER_PASSWORD"] = registry["password"]
            image = cache.pull_image(
                where,
                containers.engine,
                "docker://" + name,
                containers.pull_args,
                containers.pull_interval,
                _PULL_TIMEOUT,
            )
        if apptainer.must_unpack(containers.engine, image, containers.writable):
            # Once, rather than for every step.
            sandbox = os.path.join(self._private("image-"), "root")
            build = [containers.engine, "--quiet", "build", "--sandbox", sandbox, image]
            commands.output(build, _PULL_TIMEOUT)
            return sandbox
        return image

    def _is_alpine(self, state: Json) -> bool:
        """The runner then uses its node for musl. This also shows that the container starts."""
        test = ["sh", "-c", "test ! -e /etc/alpine-release || echo alpine"]
        return "alpine" in commands.output([*self._command(state, []), *test], 600)

    def _command(self, state: Json, binds: List[str]) -> List[str]:
        options = ["--no-home"]
        for bind in state["binds"] + binds:
            options += ["--bind", bind]
        if self._containers.writable:
            options += ["--overlay", state["overlay"]]
        return apptainer.command(self._containers, self._setting, state["image"], options)

    def _run(self, state: Json, step: Json, argv: List[str]) -> None:
        setting = self._setting
        env = dict(
            shims.job_environment(setting), **network.environment(setting, network.BUNDLE_INSIDE)
        )
        env.update(CI="true", GITHUB_ACTIONS="true", SINGULARITY_NO_EVAL="1")
        env.update(state["env"])
        env.update(step.get("environmentVariables") or {})
        env.update(setting.hardware)

        directory = self._private("step-")
        with open(os.path.join(directory, "run.sh"), "w", encoding="utf-8") as file:
            file.write(_script(directory, step, env, argv))
        binds = ["{}:{}:ro".format(directory, _STEP)]
        if setting.spec.ca_file:
            binds.append("{}:{}:ro".format(network.bundle(setting), network.BUNDLE_INSIDE))
        shims.become([*self._command(state, binds), "sh", _STEP + "/run.sh"], dict(os.environ))


def _script(directory: str, step: Json, env: Dict[str, str], argv: List[str]) -> str:
    """The engines shell-evaluate the variables that they pass on. Here each one is quoted."""
    lines = ["set -e"]
    for name, value in sorted(env.items()):
        if _VARIABLE.match(name):
            lines.append("export " + shlex.quote("{}={}".format(name, value)))
    if step.get("prependPath"):
        lines.append('export PATH={}:"$PATH"'.format(shlex.quote(":".join(step["prependPath"]))))
    if step.get("workingDirectory"):
        lines.append("cd " + shlex.quote(step["workingDirectory"]))

    # No shell can export a name such as INPUT_GITHUB-TOKEN.
    odd = {name: value for name, value in env.items() if not _VARIABLE.match(name)}
    if odd and argv[0].startswith("/__e/"):  # the runner's node; keep secrets out of arguments
        with open(os.path.join(directory, "env.js"), "w") as file:
            file.write("Object.assign(process.env, {});".format(json.dumps(odd)))
        argv = [argv[0], "--require", _STEP + "/env.js", *argv[1:]]
    elif odd:
        argv = ["env", "--", *("{}={}".format(*pair) for pair in odd.items()), *argv]
    lines.append("exec {} </dev/null".format(" ".join(map(shlex.quote, argv))))
    return "\n".join(lines) + "\n"


def _arguments(step: Json) -> List[str]:
    """The runner cuts a command line at every space, and leaves its quotes in."""
    return _split(" ".join(step.get("entryPointArgs") or []))


def _split(line: str) -> List[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.quotes = True, "", '"'
    return list(lexer)


def main(setting_path: str, engine: str) -> None:
    setting = shims.load(setting_path)
    request = json.loads(sys.stdin.buffer.read().decode("utf-8-sig"))
    # Ours has the job's own PATH in it, and whatever else its steps have set.
    os.environ.clear()
    os.environ.update(apptainer.environment(setting))
    os.environ.update({n: v for n, v in setting.spec.env.items() if n.lower().endswith("_proxy")})
    os.environ.update(network.environment(setting, network.bundle(setting)))
    try:
        Hook(setting, engine).serve(request)
    except (Unsupported, OSError, ValueError) as error:
        name = os.path.basename(engine)
        print("::error::runnerd runs containers with {} here: {}".format(name, error))
        sys.exit(1)
