"""PBS's settings: a backend's section (`settings`) and a pool's `pbs` table (`options`).

Limits and budgets must know how large a pool's allocations are, so runnerd alone writes the
`select` that gives their size. `args` reads the pool's other options for qsub, and refuses those
that would change the size, or how the job is run.
"""
