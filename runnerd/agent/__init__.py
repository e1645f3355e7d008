"""All that runs on the machines where jobs run: the agent, the relay, and the mailbox between them.

The **agent** is the process that holds one allocation: the batch job under a scheduler, or a
detached process on a host or a TPU VM. It checks the node and its GPUs, starts GitHub's runner when
the daemon says so, checks the job that arrives, and cleans up afterwards. It keeps its own
deadlines, so jobs finish and idle hardware is given back even if the daemon is down. Start reading
at `supervisor.py`.

The **relay** (`relay/`) is the process at the far end of the daemon's one connection to a machine,
such as a cluster's login node. It runs commands and handles files there for the daemon.

The **mailbox** (`mailbox.py`) is a private directory in work_dir, one for each allocation. A
compute node often has no network path to the daemon, but it shares a filesystem with the login
node. So the relay writes the daemon's `messages` there as files, and passes the agent's back:

    daemon <-- SSH or a pipe --> relay <-- files in the mailbox --> agent --> runner --> job

`job/` has one runner's life. `gpus/`, `containers/`, `caches/` and `nodes/` provide what its job
runs on, and `system/` wraps Linux. `scheduler.py` is all that they know of a batch scheduler, and
`slurm/`, `pbs/` and `htcondor/` implement it. `joblog/` adds lines to a job's log. `tunnel/` lets
a node with no route out reach GitHub through the login node. `shell/` is the far end of
`runnerd shell`.

Nothing has to be installed on those machines. The daemon sends this package as source, and
`bundle.py` stores it in work_dir under another name. So it must run on Python 3.6 with the standard
library alone, and its own imports must be relative. Every allocation pays for what the agent
imports, so large modules are imported where they are needed.
"""
