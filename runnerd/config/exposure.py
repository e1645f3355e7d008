"""Whether a container's mounts would hand a job something that it must not have."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

_BINDS = ("-B", "--bind", "-v", "--volume", "-H", "--home")


def mounted(args: Sequence[str]) -> Iterator[str]:
    """The host's paths that an engine's options mount, for any of the four engines."""
    for word, following in zip(args, [*args[1:], ""], strict=False):
        option, equals, value = word.partition("=")
        if not word.startswith("--") and len(word) > 2:
            option, value = word[:2], word[2:].removeprefix("=")
        elif not equals:
            value = following
        if option in _BINDS:
            sources = [bind.partition(":")[0].strip() for bind in value.split(",")]
        else:
            sources = re.findall(r'(?:^|,)"?(?:src|source)=([^,"]+)', value) * (option == "--mount")
        yield from (source for source in sources if source.startswith("/"))


def objection(sources: Mapping[str, str], private: Mapping[str, str], scratch_dir: str) -> str:
    """`sources` maps each mount to its real path, and `private` real paths to what they hold."""
    for source, real in sources.items():
        mount = PurePosixPath(real)
        exposed = [
            what
            for path, what in private.items()
            if mount.is_relative_to(path) or PurePosixPath(path).is_relative_to(mount)
        ]
        # Something else inside scratch_dir is fine, since that may well be /tmp.
        exposed += ["other jobs' workspaces"] * PurePosixPath(scratch_dir).is_relative_to(mount)
        if exposed:
            return f"mounting {source} would give jobs {exposed[0]}; mount a directory beside it"
    return ""
