"""A program that sends one message to one URL through Apprise.

It reads JSON on stdin, so that the URL is in no argument. Without a `body` there, it only tests
that Apprise understands the URL. It answers by its exit status alone, as Apprise's own messages and
tracebacks can quote the URL. It is run by its path, and imports nothing of runnerd's.
"""

import json
import logging
import os
import sys

NOT_SENT, BAD_URL, NO_APPRISE = 10, 11, 12


def _send() -> int:
    request = json.load(sys.stdin)
    logging.disable()
    try:
        import apprise
    except ImportError:
        return NO_APPRISE
    sender = apprise.Apprise(asset=apprise.AppriseAsset(app_id="runnerd", app_desc="runnerd"))
    if not sender.add(request["url"]):
        return BAD_URL
    if "body" not in request:
        return 0
    was_sent = sender.notify(
        request["body"],
        request["title"],
        apprise.NotifyType.SUCCESS if request["is_good_news"] else apprise.NotifyType.FAILURE,
        body_format=apprise.NotifyFormat.TEXT,  # so it is escaped for a service that takes HTML
    )
    return 0 if was_sent else NOT_SENT


if __name__ == "__main__":
    status = NOT_SENT
    try:
        status = _send()
    finally:
        os._exit(status)  # with no traceback, and without waiting for a plug-in's threads
