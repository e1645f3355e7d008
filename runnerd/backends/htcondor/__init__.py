"""HTCondor, as a dialect of the batch backend. It needs a pool with a shared filesystem.

`dialect` has the operations that the daemon needs. `description` writes what it submits, `listing`
says what a job's ad means, and `refusals` reads the errors of condor_submit. None of them does any
I/O. `slots`, `checks` and `interview` serve `runnerd check` and `runnerd init`, and HTCondor's
settings are in `runnerd.config.htcondor`.
"""
