"""The [backends.NAME] sections."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from runnerd.config.fields import BackendDir, Count, Duration, LocalPath, Section, Several, Text

LOCAL = "local"
_TARGET = re.compile(r"(?:(\S+)@)?([\w.][\w.-]*|\[[0-9a-fA-F:]+\])(?::([0-9]{1,5}))?")


def split_target(target: str) -> tuple[str | None, str, int | None]:
    """The user, host and port of [user@]host[:port]."""
    match = _TARGET.fullmatch(target)
    if not match or int(match[3] or 0) > 65535:
        raise ValueError(f"{target!r} should be [user@]host[:port], or a Host of your ssh_config")
    return match[1], match[2].strip("[]"), int(match[3]) if match[3] else None


def _check_target(target: str) -> str:
    split_target(target)
    return target


Target = Annotated[str, AfterValidator(_check_target)]


class BackendBase(Section):
    work_dir: BackendDir | None = None
    scratch_dir: BackendDir | None = None
    runner_dir: BackendDir | None = None
    prologue: Text = ""
    python: Text = Field("python3", min_length=1)
    ssh_config: LocalPath | None = None
    ssh_client: Literal["asyncssh"] = "asyncssh"

    @model_validator(mode="after")
    def _check_ssh_config(self) -> Self:
        if self.ssh_config and not self.ssh_config.exists():
            raise ValueError(f"ssh_config: {self.ssh_config} does not exist")
        return self


class SlurmBackend(BackendBase):
    type: Literal["slurm"]
    ssh: Target = LOCAL
    poll_interval: Duration = 60.0

    @property
    def machines(self) -> tuple[str, ...]:
        """What the daemon links to: SSH targets, or "local"."""
        return (self.ssh,)


class Host(Section):
    ssh: Target
    slots: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_target(cls, value: Any) -> Any:
        return {"ssh": value} if isinstance(value, str) else value


class HostsBackend(BackendBase):
    type: Literal["hosts"]
    hosts: Several[Host] = Field(min_length=1)
    poll_interval: Duration = 15.0

    @property
    def machines(self) -> tuple[str, ...]:
        return tuple(host.ssh for host in self.hosts)

    @model_validator(mode="after")
    def _check_hosts(self) -> Self:
        if len(set(self.machines)) < len(self.machines):
            raise ValueError("hosts lists a host twice; use slots to say how much it takes")
        return self


Backend = Annotated[SlurmBackend | HostsBackend, Field(discriminator="type")]
