"""Keeping secrets out of what the check prints.

The check copies no secret into its report. But the report quotes GitHub, the scheduler, hooks and
the runner, and any of them may repeat a secret. So known secrets are masked. So is anything that
looks like a secret, since the check never sees the secrets of a daemon in another process.
"""

import contextlib
import os
import re
from typing import Any
from urllib.parse import unquote, urlsplit

from runnerd.config.settings import Config
from runnerd.github.transport import Reply

_MASK = "***"
# Masking a shorter secret would garble the report, and the masks would give the secret away.
_SHORTEST = 4
_SECRET_NAME = re.compile(r"token|secret|pass|key|credential", re.IGNORECASE)
_SECRET_FIELDS = ("encoded_jit_config", "token", "temp_download_token")
_SECRET_FORMS = re.compile(
    r"""
      (?<=://)[^/\s]+(?=@)                 # a URL's user and password
    | \?[\w%.-]+=[^\s"']*                  # a URL's query, which may be a signature
    | \b(?:gh[pousr]_|github_pat_)[\w.-]+  # GitHub's tokens
    | \bey[IJ][\w+/=.-]{8,}                # JSON in base64: a JWT or a JIT config, even if cut off
    | \b[A-Z0-9]{29,}\b                    # a registration token
    | [A-Za-z0-9+/]{100,}=*                # any other long base64
    """,
    re.VERBOSE,
)


class Redactor:
    """Call it with a text to get that text with its secrets masked."""

    def __init__(self, config: Config) -> None:
        self._secrets: set[str] = set()
        self._learn(config.github.credential.get_secret_value())
        if config.webhook:
            self._learn(config.webhook.key.get_secret_value())
        for url in config.notify.all_urls if config.notify else ():
            self._learn(url.secret.get_secret_value())
        variables = list(os.environ.items())
        for pool in config.pools.values():
            self._learn_proxy(pool.proxy or "")
            variables += pool.env.items()
            for name, value in pool.env.items():
                self._learn(value if _SECRET_NAME.search(name) else "")
        for name, value in variables:
            self._learn_proxy(value if name.lower().endswith("_proxy") else "")

    def __call__(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, _MASK)
        return _SECRET_FORMS.sub(_MASK, text)

    def note_reply(self, method: str, path: str, sent: Any, reply: Reply) -> None:
        """Learn the secrets in a reply from GitHub."""
        for item in reply.body if isinstance(reply.body, list) else [reply.body]:
            for field in _SECRET_FIELDS if isinstance(item, dict) else ():
                self._learn(str(item.get(field) or ""))

    def _learn_proxy(self, url: str) -> None:
        with contextlib.suppress(ValueError):
            password = urlsplit(url if "://" in url else f"http://{url}").password or ""
            self._learn(password)
            self._learn(unquote(password))

    def _learn(self, secret: str) -> None:
        """Remember each line of a secret, as a message may quote only a part of an App's key."""
        self._secrets.update(line for line in secret.splitlines() if len(line) >= _SHORTEST)
