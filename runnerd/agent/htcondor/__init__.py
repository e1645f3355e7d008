"""What the agent does only under HTCondor.

HTCondor describes a job in a file on its node, the job ad, and ends a job with the same signal
whatever the cause. So this package reads that file for what was granted, and asks the access point
why the job is being ended. The rest of the agent reaches it only through `schedulers.py`.
"""
