"""A runner's private root.

The runner writes its identity and logs beside its own program, which it finds by resolving
links. So a root has copies of the three programs and links to all else: about 1 MB.
"""

import base64
import json
import os
import shutil

from . import files

_COPIED = {
    "Runner.{}{}".format(program, suffix)
    for program in ("Listener", "Worker", "PluginHost")
    for suffix in ("", ".dll")
}
_SCRIPTS = ("config.sh", "env.sh")


def build(root: str, install: str, install_inside: str) -> None:
    """`install_inside` is where the runner will see `install`, which differs in a container."""
    os.mkdir(os.path.join(root, "bin"))
    for name in os.listdir(os.path.join(install, "bin")):
        target = os.path.join(root, "bin", name)
        if name in _COPIED:
            shutil.copy(os.path.join(install, "bin", name), target)
        else:
            os.symlink(os.path.join(install_inside, "bin", name), target)
    os.symlink(os.path.join(install_inside, "externals"), os.path.join(root, "externals"))
    for name in _SCRIPTS:
        if os.path.exists(os.path.join(install, name)):
            shutil.copy(os.path.join(install, name), root)


def unpack_jit_config(root: str, encoded: str) -> None:
    """Do as the runner would, so that the config is in no argument list or environment."""
    try:
        entries = json.loads(base64.b64decode(encoded).decode())
        contents = {name: base64.b64decode(content) for name, content in entries.items()}
    except (ValueError, TypeError, AttributeError):
        raise ValueError("GitHub's JIT config cannot be decoded") from None
    for name, content in contents.items():
        files.create(os.path.join(root, os.path.basename(name)), content)
