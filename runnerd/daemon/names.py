"""The names of allocations and runners. They are how we know our own, wherever we meet them."""

import re
import secrets


class Names:
    """INSTALLATION.POOL.RANDOM for an allocation, and .NUMBER after that for its runners."""

    def __init__(self, installation: str) -> None:
        self.installation = installation
        self.prefix = f"{installation}."
        self._pattern = re.compile(
            rf"({re.escape(self.prefix)}([a-z0-9_.-]+)\.[0-9a-f]{{8}})(\.\d{{1,3}})?"
        )

    def new_allocation(self, pool: str) -> str:
        return f"{self.prefix}{pool.lower()}.{secrets.token_hex(4)}"

    def pool_of(self, allocation: str) -> str | None:
        """In lower case. None unless that is exactly the name of an allocation of ours."""
        match = self._pattern.fullmatch(allocation)
        return match[2] if match and not match[3] else None

    def allocation_of(self, runner: str) -> str | None:
        match = self._pattern.fullmatch(runner)
        return match[1] if match and match[3] else None
