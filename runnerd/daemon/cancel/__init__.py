"""`runnerd cancel`: an operator's order to end one job, runner or allocation.

An allocation has one runner at a time, and a runner one job, so all three names lead to an
allocation, and the order is stored on its record. `order` does that and words the answer. It ends
nothing itself: `planner/endings.py` decides the steps, so they go on after a restart. With no
daemon running, `without_daemon` makes the passes for that one allocation.
"""
