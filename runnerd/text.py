"""Text for people to read."""


def printable(text: str) -> str:
    """Spell out control characters, so that outside text cannot drive a terminal or fake a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def one_line(output: str, lines: int = 3) -> str:
    """The end of a program's output, short enough for a message."""
    kept = [line.strip() for line in output.splitlines() if line.strip()]
    return "; ".join(kept[-lines:])[-600:]


def span(seconds: float) -> str:
    """A length of time in its two largest units, such as 1h30m."""
    left = max(0, round(seconds))
    parts: list[str] = []
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
