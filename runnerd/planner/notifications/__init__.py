"""Deciding what to tell the operator, and when. `daemon/notifying/` does the sending.

A *cause* is one thing that is wrong now, such as a login node that is down, however many pools and
jobs it stops (`causes`). An *incident* is what is remembered of a cause: since when it is known,
and whether the operator has been told (`incidents`). A cause that no longer shows is not yet over,
because a daemon that has just started knows nothing; `recoveries` looks for proof. `news` compares
the causes with the incidents, and `wording` makes a message of the difference.
"""
