"""Reading job ads as `condor_q -json` prints them. The daemon's dialect uses this too."""

import json
import re
from typing import Any, Dict, List

Ad = Dict[str, Any]

# The values of JobStatus.
IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5
# Some values of HoldReasonCode.
HELD_BY_PERSON, OVER_MEMORY, OVER_TIME = 1, 34, 46


def parse(stdout: str) -> List[Ad]:
    """Return the ads, skipping what a site's wrapper prints around them. May raise ValueError."""
    if not stdout.strip():  # that is how HTCondor says that nothing matches
        return []
    start = re.search(r"(?m)^\[\s*[{\]]", stdout)
    if not start:
        raise ValueError("its output is not JSON")
    ads = json.JSONDecoder(strict=False).raw_decode(stdout, start.start())[0]
    if not all(isinstance(ad, dict) for ad in ads):
        raise ValueError("its output is not a list of ads")
    return list(ads)


def number(ad: Ad, name: str) -> int:
    """Return an attribute, or 0 if it is missing or is an expression."""
    value = ad.get(name)
    return value if isinstance(value, int) else 0


def text(ad: Ad, name: str) -> str:
    """Return a string attribute as one short line, or "" if it is missing."""
    value = ad.get(name)
    return " ".join(value.split())[:500] if isinstance(value, str) else ""


def hold_code(ad: Ad) -> int:
    """Return why a job is held, or was until it was removed. It is 0 if it never was."""
    return number(ad, "HoldReasonCode") or number(ad, "LastHoldReasonCode")
