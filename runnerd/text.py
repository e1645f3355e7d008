"""Small helpers that format text for people to read."""

from datetime import datetime


def printable(text: str) -> str:
    """Spell out control characters, so that outside text cannot drive a terminal or fake a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def one_line(output: str, lines: int = 3) -> str:
    """Return the end of a program's output, short enough for a message."""
    kept = [line.strip() for line in output.splitlines() if line.strip()]
    return "; ".join(kept[-lines:])[-600:]


def span(seconds: float) -> str:
    """Return a length of time in its two largest units, such as 1h30m."""
    left = max(0, round(seconds))
    parts: list[str] = []
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 GPU" or "2 GPUs"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def seconds_of(moment: str) -> float:
    """Return a time in ISO 8601, as a status has it, in seconds since the epoch."""
    return datetime.fromisoformat(moment).timestamp()
