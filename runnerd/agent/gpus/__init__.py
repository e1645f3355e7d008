"""Finding a machine's GPUs, and giving a job exactly its own.

On a plain host, the daemon chooses a job's GPUs from the inventory that `discovery.py` reads from
the vendors' tools. That choice is the job's *lease*. Under a batch scheduler, the scheduler
chooses, and `grant.py` works out which GPUs it gave. If the scheduler only counts GPUs, the agent
chooses, in `choice.py`. In each case `lease.py` checks them before a runner registers, so a broken
or busy GPU costs an allocation and not somebody's job.

`devices.py` and `gpu_selection.py` carry those GPUs into containers.
"""
