"""HTCondor's settings: a backend's section (`settings`) and a pool's `htcondor` table (`options`).

A pool may add any command to the submit description through `htcondor.submit`. `reserved` lists the
exceptions: the commands with which runnerd starts its agent, finds the job again, counts its size
and keeps it from restarting.
"""
