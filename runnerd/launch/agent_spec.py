"""Building the spec: the message that tells an allocation's agent all that it needs to know."""

from collections.abc import Callable, Sequence

from runnerd import backends
from runnerd.agent import messages
from runnerd.config.backends.tunnel import github_hosts
from runnerd.config.containers import Container, Engine, JobContainers, is_path
from runnerd.config.mount_safety import mounts
from runnerd.config.pools import Pool
from runnerd.config.settings import Config
from runnerd.launch import secret_access
from runnerd.launch.artifacts import Artifacts, Fetch
from runnerd.link.machine import Machine
from runnerd.model import Allocation, Shape
from runnerd.model.shapes import kibibytes

_NO_CONTAINER = messages.Container("", "none", [])


async def build(
    config: Config,
    allocation: Allocation,
    machine: Machine,
    artifacts: Artifacts,
    on_fetch: Callable[[Fetch], None],
) -> messages.Spec:
    """Fetch the runner and the images to `machine`, and return the spec that names them.

    `on_fetch` is called before each fetch. Raises Exposed if the pool's jobs could read secrets.
    """
    pool, backend = config.pools[allocation.pool], config.backends[allocation.backend]
    private_paths = await secret_access.check(config, pool, machine)
    facts = await machine.facts()
    shape = allocation.shape or pool.shape

    async def fetch(settings: Engine, image: str) -> str:
        on_fetch(Fetch(image, is_download=not is_path(image)))
        return await artifacts.image(machine, settings, image)

    if not pool.starts_own_runner:
        on_fetch(Fetch(image=None, is_download=not machine.config.runner_dir))
        await artifacts.runner(machine, facts.arch)
    container = job_containers = _NO_CONTAINER
    if own := pool.container:
        image = await fetch(own, own.image)
        limits = _engine_limits(shape) if backend.traits.leases_gpus else []
        container = _container_settings(pool, own, shape, limits)._replace(
            image=image, entrypoint=own.entrypoint
        )
    if jobs := pool.job_containers:
        sources = {**{name: name for name in jobs.prepull}, **jobs.images}
        images = {name: await fetch(jobs, source) for name, source in sources.items()}
        job_containers = _container_settings(pool, jobs, shape)._replace(
            images=images, writable=jobs.writable
        )
    return messages.Spec(
        allocation=allocation.name,
        scratch_dir=facts.expand_home(backend.scratch_dir or facts.work_dir),
        ready_timeout=pool.ready_timeout,
        idle_timeout=allocation.idle_timeout,
        job_timeout=allocation.job_timeout,
        start_window=allocation.start_window,
        env=_proxy_variables(pool) | pool.env | dict(allocation.env),
        container=container,
        job_containers=job_containers,
        backend=allocation.backend,
        host=allocation.host,
        whole_host=allocation.whole_host,
        ca_file=facts.expand_home(pool.ca_file or ""),
        gpus=allocation.gpus,
        lease=list(allocation.leases),
        hide_gpus=config.leases_gpus_on(allocation.place),
        probe_timeout=backend.probe_timeout,
        idle_gpu_mib=backend.idle_gpu_rule.mib,
        ignore_gpu_processes=list(backend.idle_gpu_rule.ignored_processes),
        before=pool.hooks.before,
        after=pool.hooks.after,
        hook_timeout=pool.hooks.timeout,
        keep_failed_workspace=pool.keep_failed_workspace or 0,
        hold_failed_allocation=allocation.hold_timeout,
        private_paths=private_paths,
        scheduler=backends.profile_of(backend),
        size=shape.size,
        nodes=shape.nodes,
        tasks=shape.tasks,
        job_cache=_job_cache(pool),
        tunnel=_tunnel(config, pool),
    )


def _tunnel(config: Config, pool: Pool) -> messages.Tunnel:
    """Return the tunnel's settings. Its password is made on the machine, and stays there."""
    tunnel = config.tunnel_of(pool)
    if not tunnel:
        return messages.Tunnel()
    hosts = github_hosts(config.github.url)
    return messages.Tunnel(hosts, list(tunnel.allow), tunnel.address or "")


def _job_cache(pool: Pool) -> messages.JobCache:
    cache = pool.cache
    return messages.JobCache(cache.max_gib, cache.dir or "") if cache else messages.JobCache()


def _engine_limits(shape: Shape) -> list[str]:
    """Return Docker's and Podman's options that keep a job to its CPUs and memory on a host."""
    cpus = [f"--cpus={shape.cpus}"] if shape.cpus else []
    return cpus + ([f"--memory={kibibytes(shape.memory)}k"] if shape.memory else [])


def _container_settings(
    pool: Pool, settings: Container | JobContainers, shape: Shape, limits: Sequence[str] = ()
) -> messages.Container:
    """Return the part of the spec that is the same for `container` and `job_containers`."""
    args = [*pool.engine_args, *limits]
    positions = {mount.position for mount in mounts(args)}
    return messages.Container(
        settings.engine,
        settings.gpu or ("auto" if pool.has_gpus or shape.gpus else "none"),
        args,
        pull_args=list(settings.pull_args),
        pull_interval=settings.pull_interval or 0,
        mount_args=sorted(positions),
        mounts=pool.mounts,
        listed_mounts=len(pool.listed_mounts),
    )


def _proxy_variables(pool: Pool) -> dict[str, str]:
    """Return the proxy settings in both lower and upper case, as tools disagree on the case."""
    env = dict.fromkeys(("http_proxy", "https_proxy"), pool.proxy) if pool.proxy else {}
    if pool.no_proxy:
        env["no_proxy"] = ",".join(pool.no_proxy)
    return env | {name.upper(): value for name, value in env.items()}
