"""A stand-in for nvidia-smi, so that the demo has GPUs to hand out on any machine."""

import uuid
from pathlib import Path

_COUNT = 8
_IN_USE, _FAULTY = 6, 7  # the indices of the two GPUs that no job may have


def install(directory: Path) -> None:
    """Write the program to a new directory. Somebody uses one of its GPUs, and one has errors."""
    ids = [f"GPU-{uuid.uuid4()}" for _ in range(_COUNT)]
    gpus = "\n".join(
        f"{index}, {gpu}, NVIDIA A100 (stand-in), 00000000:8{index}:00.0, 81920, "
        f"{40000 if index == _IN_USE else 0}, 0, Disabled, {2 if index == _FAULTY else 0}"
        for index, gpu in enumerate(ids)
    )
    directory.mkdir()
    program = directory / "nvidia-smi"
    program.write_text(
        "#!/bin/sh\n"
        'case "$1" in\n'
        f"--query-gpu=*) echo '{gpus}' ;;\n"
        f"--query-compute-apps=*) echo '{ids[_IN_USE]}, 4242, 40000, python' ;;\n"
        "esac\n"
    )
    program.chmod(0o700)
