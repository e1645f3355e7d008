"""The whole config, and the checks that span its sections."""

import contextlib
import os
import re
import stat
import sys
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator, model_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from runnerd.backends import registry
from runnerd.config import caches, mount_safety
from runnerd.config.backends import LOCAL, BackendBase, BackendConfig, HostsBackend
from runnerd.config.backends.tunnel import Tunnel
from runnerd.config.digest import digest, narrow_digest
from runnerd.config.fields import LocalPath, suggest
from runnerd.config.github import GitHub, Listener, Scope, Webhook
from runnerd.config.locate import default_state_dir
from runnerd.config.notify.settings import Notify
from runnerd.config.pools import Pool
from runnerd.model import Place


class _Environment(EnvSettingsSource):
    """Reads the few keys that variables may set. Other RUNNERD_ variables are meant for jobs."""

    def __call__(self) -> dict[str, Any]:
        allowed = ("runnerd_state_dir", "runnerd_github__", "runnerd_webhook__")
        self.env_vars = {k: v for k, v in self.env_vars.items() if k.startswith(allowed)}
        return super().__call__()


def _real_path(path: str) -> str:
    """Resolve ~ and links. A path that starts with a variable is left, and so matches no other."""
    return path if path.startswith("$") else os.path.realpath(os.path.expanduser(path))


def no_such_backend(name: str, known: Collection[str]) -> str:
    """Return the problem of a pool whose `backend` names no section."""
    return f"backend: there is no [backends.{name}]{suggest(name, known)}"


class Config(BaseSettings):
    """A whole config. Use `load.load` to make one, since only that also runs `problems`."""

    model_config = SettingsConfigDict(
        env_prefix="RUNNERD_",
        env_nested_delimiter="__",
        env_ignore_empty=True,
        enable_decoding=False,
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
    )

    state_dir: LocalPath = Field(default_factory=default_state_dir)
    installation: str | None = None
    github: GitHub
    webhook: Webhook | None = None
    metrics: Listener | None = None
    backends: dict[str, BackendConfig] = Field(default_factory=dict)
    pools: dict[str, Pool] = Field(min_length=1)
    notify: Notify | None = None
    _secret_source: Path | None = None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return _Environment(settings_cls), init_settings

    @field_validator("installation")
    @classmethod
    def _check_installation(cls, text: str | None) -> str | None:
        # No dots. In every name a dot follows the id, so that one id cannot be taken for another.
        if text is not None and not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9_-]{0,19}", text):
            raise ValueError("should be at most 20 letters, digits, - and _")
        return text and text.lower()

    @model_validator(mode="after")
    def _add_this_machine(self) -> "Config":
        """Define the backend "local" as this machine, if a pool uses it and no section has."""
        if LOCAL not in self.backends and any(p.backend == LOCAL for p in self.pools.values()):
            self.backends[LOCAL] = HostsBackend.model_validate(
                {"type": "hosts", "hosts": [LOCAL], "python": sys.executable}
            )
        return self

    def scopes_of(self, pool: Pool) -> list[Scope]:
        """Return the scopes that a pool serves: those that it lists, or else all."""
        return [s for s in self.github.scopes if pool.scopes is None or s.name in pool.scopes]

    def places_of(self, pool: Pool) -> tuple[str, ...]:
        """Return a pool's hosts or zones, or one empty name if its backend has neither."""
        return pool.hosts or tuple(self.backends[pool.backend].targets)

    def tunnel_of(self, pool: Pool) -> Tunnel | None:
        """Return the tunnel that a pool's jobs use: their backend's, unless it has a proxy."""
        has_proxy = pool.proxy or any(name.lower() == "https_proxy" for name in pool.env)
        return None if has_proxy else self.backends[pool.backend].tunnel

    def has(self, place: Place) -> bool:
        """Return whether the config has that backend, and the backend that host or zone."""
        return place in self.places

    @cached_property
    def places(self) -> Collection[Place]:
        return {(name, host): None for name, b in self.backends.items() for host in b.targets}

    def leases_gpus_on(self, place: Place) -> bool:
        """Return whether any pool leases GPUs on that host."""
        backend, host = place
        pools = (p for p in self.pools.values() if p.backend == backend and p.may_ask_for_gpus)
        return bool(host) and any(host in self.places_of(pool) for pool in pools)

    def needs_inventory(self, place: Place) -> bool:
        """Return whether any pool takes GPUs, or a share of the CPUs or memory, on that host."""
        backend, host = place
        pools = (pool for pool in self.pools.values() if pool.backend == backend)
        takes_share = (pool for pool in pools if pool.size_settings.keys() & {"cpus", "memory"})
        is_shared_out = bool(host) and any(host in self.places_of(pool) for pool in takes_share)
        return is_shared_out or self.leases_gpus_on(place)

    @cached_property
    def digests(self) -> dict[str, str]:
        """Each pool's digest as the first release stored it. New records get `digest_for`."""
        return {name: digest(p, self.backends[p.backend]) for name, p in self.pools.items()}

    def digest_for(self, pool: str, host: str = "", scope: str = "") -> str:
        """Return the digest of the settings that bear on an allocation or, with `scope`, a runner.

        It is empty if the config has no such pool, or the pool no such host or scope.
        """
        key = (pool, host, scope)
        if key not in self._narrow_digests:
            self._narrow_digests[key] = self._narrow_digest(*key)
        return self._narrow_digests[key]

    def is_current(self, stored: str, pool: str, host: str = "", scope: str = "") -> bool:
        """Return whether a record with that digest was made with the settings that apply now."""
        current = self.digest_for(pool, host, scope)
        return bool(current) and stored in (current, self.digests[pool])

    @cached_property
    def _narrow_digests(self) -> dict[tuple[str, str, str], str]:
        return {}

    def _narrow_digest(self, name: str, host: str, scope: str) -> str:
        pool = self.pools.get(name)
        if pool is None:
            return ""
        scopes = {served.name: served for served in self.scopes_of(pool)}
        if (host and host not in self.places_of(pool)) or (scope and scope not in scopes):
            return ""
        backend = self.backends[pool.backend]
        return narrow_digest(pool, backend, backend.by_name.get(host), scopes.get(scope))

    @property
    def secret_keys(self) -> dict[Path, str]:
        """Each file that holds a secret, with the key that names the file or holds the secret."""
        files = {
            "github.token_file": self.github.token_file,
            "github.private_key_file": self.github.private_key_file,
            "webhook.secret_file": self.webhook.secret_file if self.webhook else None,
            "notify.urls_file": self.notify.urls_file if self.notify else None,
        }
        for name, backend in self.backends.items():
            files |= {f"backends.{name}.{key}": file for key, file in backend.secret_files.items()}
        files[self._key_of_inline_secret] = self._secret_source
        return {file: key for key, file in files.items() if file}

    @property
    def _key_of_inline_secret(self) -> str:
        if self.notify and self.notify.urls:
            return "notify.urls"
        return "github.token" if self.github.token else "webhook.secret"

    @property
    def secret_files(self) -> list[Path]:
        return list(self.secret_keys)

    @property
    def private_paths(self) -> dict[str, str]:
        """The paths that no job may see, each with what a message calls it."""
        private = {str(file): "a secret of the daemon's" for file in self.secret_files}
        return private | {str(self.state_dir): "the daemon's state"}

    @cached_property
    def secret_stamps(self) -> list[tuple[str, int, int]]:
        """The path, size and time of each secret file, to tell if another machine sees it."""
        stamps = []
        for file in self.secret_files:
            with contextlib.suppress(OSError):
                stamps.append((str(file), file.stat().st_size, int(file.stat().st_mtime)))
        return stamps

    def secrets_open_to_others(self) -> Iterator[Path]:
        """Yield the secret files that other users can read. It blocks on the filesystem."""
        # systemd protects the credentials in this directory by other means than their modes.
        by_systemd = Path(os.environ.get("CREDENTIALS_DIRECTORY", ""))
        for file in (file for file in self.secret_files if file.parent != by_systemd):
            with contextlib.suppress(OSError):
                if file.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
                    yield file

    def note_secret_source(self, file: Path) -> None:
        """Record that the config file itself holds a secret."""
        self._secret_source = file

    def problems(self) -> Iterator[str]:
        """Yield "KEY: PROBLEM" for each mistake that shows only when sections are compared."""
        for name, pool in self.pools.items():
            # It becomes part of a runner's name, which GitHub limits to 64 characters.
            if not re.fullmatch(r"[a-zA-Z0-9_.-]{1,30}", name):
                yield f"pools.{name}: a pool's name is at most 30 letters, digits, ., - and _"
            for problem in self._pool_problems(pool):
                yield f"pools.{name}.{problem}"

    def _pool_problems(self, pool: Pool) -> Iterator[str]:
        scopes = [scope.name for scope in self.github.scopes]
        for scope in pool.scopes or ():
            if scope not in scopes:
                yield f"scopes: {scope} is not in github.scopes{suggest(scope, scopes)}"
        if pool.most_idle and len(self.scopes_of(pool)) > 1:
            yield f'min_idle: a warm runner serves one scope; set scopes = ["{scopes[0]}"]'

        backend = self.backends.get(pool.backend)
        if backend is None:
            yield no_such_backend(pool.backend, self.backends)
            return
        if backend.max_gpus and pool.gpus != "all" and pool.gpus > backend.max_gpus:
            yield f"gpus: backend {pool.backend} allows only max_gpus = {backend.max_gpus}"
        for key, owner in registry.by_options_key().items():
            is_given = key in pool.model_fields_set and getattr(pool, key) is not None
            if is_given and key != backend.options_key:
                yield (
                    f"{key}: backend {pool.backend} is not a {owner.traits.name} backend; "
                    "set the pool's backend to one that is"
                )
        for key, setting in pool.size_settings.items():
            if why := backend.why_not_sized(key, pool):
                yield f"{setting}: {why}"
        yield from backend.pool_problems(pool)
        if LOCAL in map(backend.targets.get, self.places_of(pool)):
            yield from self._exposure_problems(pool, backend)

    def _exposure_problems(self, pool: Pool, backend: BackendBase) -> Iterator[str]:
        """Yield how the jobs of a pool on the daemon's own account could read its secrets."""
        if not pool.container and not pool.allow_unconfined:
            yield (
                "container: without one, jobs run as you and can read the daemon's secrets; "
                f"set container, {pool.instead_of_container}"
            )
        work_dir = backend.work_dir or str(self.state_dir / "work")
        private = {work_dir: "work_dir", **self.private_paths}
        private |= caches.private_paths(self.pools, self.backends, pool.backend)
        # A path with a variable is checked later, once the backend has said what its value is.
        real_private = {_real_path(path): what for path, what in private.items()}
        scratch_dir = _real_path(backend.scratch_dir or work_dir)
        for source in (source for source in pool.mounts if source.startswith("/")):
            sources = {source: _real_path(source)}
            if objection := mount_safety.objection(sources, real_private, scratch_dir):
                yield f"{pool.key_of_mount(source)}: {objection}"
