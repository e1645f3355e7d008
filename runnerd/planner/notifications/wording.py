"""Writing news as messages of plain text.

No message names a job or a branch. But a cause's details quote labels and programs' output, which
a workflow can choose, and a message may be read by `mail`, a chat service or a mail client. So all
text is first made inert for each of those.
"""

import re
from collections.abc import Iterator, Sequence

from runnerd.planner.notifications.incidents import Cause, Message
from runnerd.planner.notifications.news import News
from runnerd.text import printable

_MAX_CAUSES = 10  # in full; a message lists only the titles of the rest
_MAX_DETAILS = 8
_MAX_LINE = 600
_REPLACEMENTS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"<", "("),  # HTML, and Slack's <!channel> and <URL|words>
        (r">", ")"),
        (r"&(?=#?\w+;)", "& "),  # the same, as entities
        (r"\](?=[(\[:])", "] "),  # Markdown's links and images
        # Mentions. An SSH target such as ci@dgx1 is none, and must stay fit to copy.
        (r"(?<![a-z0-9])@|@(?=(?:everyone|here|channel|room|all)(?![a-z0-9]))", "(at)"),
    )
]


def messages(news: News, host: str) -> Iterator[Message]:
    """Yield at most one message for all good news, and one for all bad news."""
    if news.recovered:
        body = "\n".join(f"Resolved: {inert(sentence)}." for sentence in news.recovered)
        yield Message(_title(host, news.recovered), body, is_good_news=True)
    if news.opened:
        is_alone = len(news.opened) == 1
        parts = [_paragraph(cause, is_alone) for cause in news.opened[:_MAX_CAUSES]]
        if rest := news.opened[_MAX_CAUSES:]:
            parts.append(inert(f"And {len(rest)} more: {'; '.join(c.title for c in rest)}"))
        yield Message(_title(host, [cause.title for cause in news.opened]), "\n\n".join(parts))


def for_a_test(host: str) -> Message:
    """Return the message of `runnerd check --notify`."""
    body = "Nothing is wrong. runnerd check --notify sent this to show that messages reach you."
    return Message(_title(host, ["test message"]), body, is_good_news=True)


def inert(text: str) -> str:
    """Return the text as one line that holds no markup and mentions nobody."""
    text = printable(" ".join(text.split()))
    if len(text) > _MAX_LINE:
        text = f"{text[:_MAX_LINE]}..."
    for pattern, replacement in _REPLACEMENTS:
        text = pattern.sub(replacement, text)
    return text


def _title(host: str, titles: Sequence[str]) -> str:
    more = f", and {len(titles) - 1} more" if len(titles) > 1 else ""
    return inert(f"runnerd on {host}: {titles[0]}{more}")


def _paragraph(cause: Cause, is_alone: bool) -> str:
    # Each line starts with our own text, as `mail` can take one that starts with ~ for a command.
    heading = [] if is_alone else [f"Problem: {inert(cause.title)}"]
    details = [f"- {inert(line)}" for line in dict.fromkeys(cause.details)][:_MAX_DETAILS]
    return "\n".join([*heading, *details, f"Fix: {inert(cause.fix)}"])
