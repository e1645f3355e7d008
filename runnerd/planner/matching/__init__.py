"""Matching queued jobs to runners and allocations, and acting on the difference.

GitHub gives a runner any job of its scope whose labels it has, so no runner is ever "for" a job,
and nothing is remembered from one pass to the next. Each pass pairs the queued jobs (demand) with
what could serve them (supply). It requests what is missing, and gives back what is left over.

`Matcher.match` makes a pass in these steps:

1. `demand` gives each queued job its routes, and groups the jobs that ask for the same. It leaves
   out jobs that no pool takes, those of paused repositories, and jobs that GitHub does not hand
   out (`unassigned`, `max_parallel`).
2. `fair_share` puts the jobs in order: oldest first, with repositories alternating in each pool.
3. In that order, jobs claim `supply`, the kind that is nearest to running a job first. So all jobs
   try for a runner, then those left try for a ready allocation, and then for a pending one.
   Each must be of the job's own size. Between the last two, jobs try for one that is `larger`.
   Of what is left, one allocation is set aside for each fork's job whose approval is in doubt.
4. For each job that is still left, `capacity` checks the limits, and `placement` chooses the host
   and the GPUs (`host_ledger`). That gives a `Request`, or an obstacle that is the job's reason.
5. `warm_pools` keeps what `min_idle` asks for, and `surplus` gives back the rest.

For example, pool a100 has max_runners = 4. It holds an idle runner, a ready allocation, and an
allocation that is pending in the scheduler's queue. Five jobs are queued:

    job   claims                   action     reason
    1     the idle runner                     runner a.1 is idle
    2     the ready allocation     Register   allocation b is ready
    3     the pending allocation              allocation c is pending: Priority
    4     room for an allocation   Request    pool a100 is requesting an allocation
    5     nothing                             pool a100 is full (max_runners = 4)

If GitHub then gives job 5 to the idle runner, nothing has gone wrong. In the next pass job 1 claims
the runner on b, and the others each move down by one row.
"""
