"""Images and runner releases, fetched once per work_dir and named by their content."""

import contextlib
import fcntl
import hashlib
import os
import time
import urllib.request
from typing import Dict, Iterator, List, Optional

from . import commands, files


def pull_image(
    cache: str, engine: str, url: str, args: List[str], max_age: Optional[float], timeout: float
) -> str:
    """The SIF file for a URL. A newer pull never replaces a file that may be in use."""
    key = hashlib.sha256("\0".join([url, *args]).encode()).hexdigest()[:32]
    pointer = os.path.join(cache, "url-" + key)
    with _locked(pointer):
        known = _pulled(cache, pointer)
        if known and (max_age is None or time.time() - os.stat(pointer).st_mtime < max_age):
            return known
        with _staging(pointer) as staging:
            partial = os.path.join(staging, "image.sif")
            # The engine's own cache would keep a second copy in a home with a small quota.
            result = commands.run(
                [engine, "--quiet", "pull", "--disable-cache", *args, partial, url],
                timeout,
                env=_temp_settings(staging),
            )
            if result.code != 0 and known:
                os.utime(pointer)  # a registry's bad day must not stop jobs
                return known
            if result.code != 0:
                raise OSError("cannot pull {}: {}".format(url, result.stderr.strip()[-500:]))
            path = os.path.join(cache, "image-{}.sif".format(_sha256(partial)))
            if not os.path.exists(path):
                os.rename(partial, path)
        files.publish(pointer, os.path.basename(path))
        return path


def _pulled(cache: str, pointer: str) -> Optional[str]:
    with contextlib.suppress(FileNotFoundError):
        path = os.path.join(cache, files.read(pointer, 200))
        if os.path.isfile(path):
            return path
    return None


def _temp_settings(staging: str) -> Dict[str, str]:
    """Unpack layers in work_dir rather than a small /tmp, unless the user chose a place."""
    names = ("APPTAINER_TMPDIR", "SINGULARITY_TMPDIR")
    return {} if any(name in os.environ for name in names) else {"TMPDIR": staging}


def download_runner(cache: str, url: str, sha256: str, token: str, timeout: float) -> str:
    """The directory that holds this release, unpacked."""
    path = os.path.join(cache, "runner-" + sha256)
    with _locked(path):
        if _is_whole(path):
            return path
        with _staging(path) as staging:
            archive = os.path.join(staging, "runner.tar.gz")
            _download(url, token, archive, time.monotonic() + timeout)
            actual = _sha256(archive)
            if actual != sha256:
                raise OSError("{} has checksum {}, but GitHub lists {}".format(url, actual, sha256))
            unpacked = os.path.join(staging, "runner")
            os.mkdir(unpacked)
            # -m dates the files now: a scratch purge would take them for months old.
            result = commands.run(
                ["tar", "-xzmf", archive, "--no-same-owner", "-C", unpacked], timeout
            )
            if result.code != 0:
                raise OSError("cannot unpack {}: {}".format(url, result.stderr.strip()[-500:]))
            files.publish(os.path.join(unpacked, ".files"), str(_count_programs(unpacked)))
            files.remove_tree(path)
            os.rename(unpacked, path)
        return path


def _count_programs(install: str) -> int:
    return len(os.listdir(os.path.join(install, "bin")))


def _is_whole(install: str) -> bool:
    try:
        return files.read(os.path.join(install, ".files"), 20) == str(_count_programs(install))
    except OSError:
        return False


def _download(url: str, token: str, path: str, deadline: float) -> None:
    request = urllib.request.Request(url, headers={"User-Agent": "runnerd"})
    if token:
        request.add_unredirected_header("Authorization", "Bearer " + token)
    try:
        with urllib.request.urlopen(request, timeout=60) as reply, open(path, "wb") as file:
            for block in iter(lambda: reply.read(1 << 16), b""):
                file.write(block)
                if time.monotonic() > deadline:
                    raise OSError("it took too long")
    except Exception as error:  # http.client's errors are no OSErrors
        raise OSError(
            "cannot download {}: {}; set a proxy in the prologue, or runner_dir".format(url, error)
        ) from None


def _sha256(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            digest.update(block)
    return digest.hexdigest()


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    with open(path + ".lock", "a") as file:
        # Some Lustre mounts have no locks. Renames keep that safe, at the cost of a second fetch.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _staging(path: str) -> Iterator[str]:
    staging = "{}.{}.partial".format(path, os.uname().nodename)
    files.remove_tree(staging)  # of a fetch that was cut off
    os.mkdir(staging)
    try:
        yield staging
    finally:
        files.remove_tree(staging)
