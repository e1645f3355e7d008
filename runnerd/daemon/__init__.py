"""The long-running process: facts come in, the planner decides, and actions go out.

`observing/` turns what agents, backends and GitHub say into events, and `records` applies them.
Every change wakes `core`, which gives the planner a snapshot and hands its actions to `actions/`.
Each action runs as a task of its own, so that a slow one never holds up the next pass. Nothing here
decides anything: that is all in `runnerd.planner`, where it can be tested without I/O.

Around that loop, `process` handles signals and reloads, `service` runs the tasks of one config,
`sockets/` answers commands, webhooks and metrics, and `logging/` writes the logs. `contributors/`
follows the approval of forks, and tells GitHub why jobs wait. `notifying/` sends messages to the
operator, and `cancel/` takes the orders of `runnerd cancel`.
"""
