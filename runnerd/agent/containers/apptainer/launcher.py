"""Starting a workflow's container with Apptainer or Singularity, as Docker would create it."""

import hashlib
import os
import re
import resource
import shlex
import shutil
import tempfile
from typing import Dict, List, Sequence

from ... import messages
from ...caches import environment as cache_environment
from ...gpus import gpu_selection, vendors
from ...job import certificates, job_paths
from ...shell import notes
from ...system import commands, files, processes
from .. import shims, used_images
from ..docker import docker_user
from . import apptainer_cli, images, loader_cache
from .container_request import Mount, Request, Unsupported
from .images import Image
from .running import INSIDE, Container

_VOLUME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,200}\Z")
_COPY_TIMEOUT = 600
_TEMPORARY = ("/tmp", "/var/tmp")


class Launcher:
    """Starts the containers of one job."""

    def __init__(self, setting: messages.Setting, engine: str) -> None:
        self._setting = setting
        self._containers = setting.spec.job_containers._replace(engine=engine)
        self._directory = os.path.join(setting.directory, "engine")
        self._hardware = apptainer_cli.hardware_variables(self._containers, setting)
        self.is_root = apptainer_cli.runs_as_root(self._containers)

    def image(self, request: Request) -> Image:
        private = os.path.join(self._directory, "pulled")
        os.makedirs(private, exist_ok=True)
        return images.get(self._containers, request, self._setting.cache, private)

    def container_env(
        self, request: Request, image: Image, hosts: Sequence[str] = ()
    ) -> Dict[str, str]:
        """Return the variables that every command in the container gets, on top of the image's.

        `hosts` are the names of the job's services, which no proxy could reach.
        """
        env = dict(image.env_to_restore(), **shims.job_environment(self._setting))
        env.update(cache_environment.everywhere(self._setting))
        env.update(certificates.environment(self._setting, certificates.BUNDLE_INSIDE))
        user = "root" if self.is_root else docker_user.account_name()
        env.update(USER=user, LOGNAME=user, CI="true", SINGULARITY_NO_EVAL="1")
        env.update(request.env, GITHUB_ACTIONS="true")
        for name in ("no_proxy", "NO_PROXY"):
            if env.get(name, "*") != "*":  # some programs know a star only on its own
                env[name] = ",".join(filter(None, [env[name], *hosts]))
        env.update(
            {name: self._hardware[name] for name in vendors.BY_INDEX if name in self._hardware}
        )
        env.update(gpu_selection.for_container(request.env, self._hardware))
        return env

    def start(
        self,
        request: Request,
        image: Image,
        hosts: List[str],
        is_service: bool = False,
        is_jobs_own: bool = False,
    ) -> Container:
        """Start a container in which `hosts`, the names of the job's services, mean localhost."""
        writable = is_service or self._containers.writable
        self._report_ignored(request)
        setting, containers = self._setting, self._containers._replace(writable=writable)
        container = Container(tempfile.mkdtemp(prefix="container-", dir=self._directory))
        directory = container.directory
        for path in (container.shared, directory + "/tmp"):
            os.mkdir(path)
        used_images.note_image(setting, image.path)

        root = image.path
        # A service gets a copy instead of an overlay: its image is small, and a copy works on NFS.
        overlay = writable and not is_service and apptainer_cli.can_overlay(containers)
        writes_to_copy = writable and not overlay
        if writes_to_copy or apptainer_cli.must_unpack(containers.engine, root, overlay):
            root = images.unpack(containers.engine, root, directory + "/root")
        binds, index_driver = loader_cache.index_driver(containers, setting, root, directory)
        # Parents first, or they would hide what is mounted below them.
        mounts = sorted({m.target: m for m in request.mounts}.values(), key=lambda m: m.target)
        binds += [self._bind(mount, root) for mount in mounts]
        binds += self._own_binds(request, container, hosts)

        # The job's own has its /tmp where `temporary.of_container` says.
        workdir = (setting.directory if is_jobs_own else directory) + "/tmp"
        options = ["--no-home", "--workdir", workdir, "--pwd", "/"]
        options += ["--bind=" + bind for bind in binds]
        if request.hostname:
            options += ["--hostname", request.hostname]
        if overlay:
            os.mkdir(directory + "/overlay")
            options += ["--overlay", directory + "/overlay"]
        elif writable:
            options.append("--writable")
        argv = apptainer_cli.command(containers, setting, root, options)
        if writes_to_copy:
            tool = shutil.which("nvidia-smi") if "--nv" in argv else None
            bound_by_nv = ["--bind={}:/usr/bin/nvidia-smi".format(tool)] if tool else []
            images.make_mount_points(root, argv + bound_by_nv)

        notes.write_command(directory, argv)
        limits = _allowed_limits(request.limits)
        tag = shlex.quote("{}={}".format(processes.TAG, setting.spec.allocation))
        # A job container's HOME is the runner's choice, but a service has only /tmp.
        setup = ["export HOME=/tmp " + tag, "umask 022", index_driver]
        container.start(argv, setup, lambda: _set_limits(limits))
        return container

    def _report_ignored(self, request: Request) -> None:
        for name in sorted(set(request.ignored)):
            notice = "runnerd: ignoring the Docker option {}, which this pool's engine lacks"
            print(notice.format(name))
        wanted = request.user.partition(":")[0]
        actual = ("root", "0") if self.is_root else (docker_user.account_name(), str(os.getuid()))
        if wanted and wanted not in actual:
            notice = "runnerd: ignoring --user {}; the container runs as {}"
            if wanted in ("root", "0"):
                notice += ". For root, add --fakeroot to the args of the pool's job_containers"
            print(notice.format(request.user, actual[0]))

    def _own_binds(self, request: Request, container: Container, hosts: List[str]) -> List[str]:
        """Return our own binds: for running commands, the cache, certificates and /etc/hosts."""
        binds = ["{}:{}".format(container.shared, INSIDE), *cache_environment.binds(self._setting)]
        if self._setting.spec.ca_file:
            binds.append(
                "{}:{}:ro".format(certificates.bundle(self._setting), certificates.BUNDLE_INSIDE)
            )
        names = [*hosts, *request.aliases]
        if names or request.hosts:
            lines = [*request.hosts, " ".join(["127.0.0.1", "localhost", *names])]
            with open("/etc/hosts", encoding="utf-8", errors="replace") as file:
                files.publish(container.directory + "/hosts", "\n".join([*lines, file.read()]))
            os.chmod(container.directory + "/hosts", 0o644)
            binds.append(container.directory + "/hosts:/etc/hosts")
        return binds

    def _bind(self, mount: Mount, root: str) -> str:
        source = mount.source
        if not source.startswith("/"):
            source = self._volume(mount, root)
        elif not os.path.lexists(commands.utf8(source)):
            source = self._create_source(source)
        return "{}:{}{}".format(source, mount.target, ":ro" if mount.read_only else "")

    def _create_source(self, source: str) -> str:
        """Create the missing source of a volume, and return its path.

        Docker creates a missing directory anywhere. Here, none may outlast the job.
        """
        path = source
        if not job_paths.is_own(source, self._setting):
            if not any(job_paths.is_below(source, parent) for parent in _TEMPORARY):
                problem = "the volume {} is not on this node".format(source)
                raise Unsupported(problem, fix="create it there, or use one in /tmp")
            path = self._volume_path(job_paths.real(source))
            notice = "runnerd: this node has no {}, so that volume is empty, and only for this job"
            print(notice.format(source))
        os.makedirs(path, exist_ok=True)
        return path

    def _volume_path(self, name: bytes) -> str:
        return os.path.join(self._directory, "volumes", hashlib.sha256(name).hexdigest()[:16])

    def _volume(self, mount: Mount, root: str) -> str:
        """Return the directory of a named or anonymous volume. Containers share it by its name.

        As under Docker, it starts with what the image has at that path.
        """
        if mount.source and not _VOLUME.match(mount.source):
            raise Unsupported("{!r} is neither a volume's name nor a path".format(mount.source))
        path = self._volume_path(mount.source.encode() or os.urandom(16))
        if not os.path.isdir(path):
            os.makedirs(path)
            if mount.source:
                print("runnerd: the volume {} lasts only for this job".format(mount.source))
        if not os.listdir(path):
            options = ["--no-home", "--workdir", self._directory, "--bind", path + ":" + INSIDE]
            argv = apptainer_cli.command(self._containers, self._setting, root, options)
            # This fails where the image has no such directory, and the volume stays empty.
            commands.run([*argv, "cp", "-a", mount.target + "/.", INSIDE], _COPY_TIMEOUT)
        return path


def _allowed_limits(wanted: Dict[int, int]) -> Dict[int, int]:
    """Return the soft limits to set. Locked memory is always raised, for the fast network."""
    limits = {resource.RLIMIT_MEMLOCK: resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]}
    for kind, amount in wanted.items():
        hard = resource.getrlimit(kind)[1]
        if hard != resource.RLIM_INFINITY and not 0 <= amount <= hard:
            print("runnerd: --ulimit asks for {}, but this node allows {}".format(amount, hard))
            amount = hard
        limits[kind] = amount if 0 <= amount < 1 << 63 else resource.RLIM_INFINITY
    return limits


def _set_limits(limits: Dict[int, int]) -> None:
    for kind, amount in limits.items():
        resource.setrlimit(kind, (amount, resource.getrlimit(kind)[1]))
