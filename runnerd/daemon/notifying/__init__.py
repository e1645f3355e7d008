"""Sending the operator the messages that `planner/notifications/` decides on.

`notifier` looks for news after each pass, and puts it in the `outbox`, a file that outlasts the
daemon. Each of the `channels`, which are the command and the URLs, has a task that works through
the outbox. Every send is a child process with a deadline (`child`), so a hung service costs the
daemon nothing. Apprise is large, and is imported only by the program `apprise_sender`.
"""
