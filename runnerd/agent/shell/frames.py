"""A session's frames, on its stdin and stdout. `__init__.py` lists them."""

import os
from typing import Any, Dict, List

from .. import messages

_CHUNK = 1 << 16


def send(**fields: Any) -> None:
    data = messages.frame(fields)
    while data:
        data = data[os.write(1, data) :]


class Reader:
    """Reads the frames that come on stdin."""

    def __init__(self) -> None:
        self._unfinished = b""

    def read(self) -> List[Dict[str, Any]]:
        """Read once, and return the frames that are complete. Raises EOFError at the end."""
        data = os.read(0, _CHUNK)
        if not data:
            raise EOFError
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        return [fields for fields in map(messages.unframe, lines) if fields]
