"""OpenPBS and PBS Pro, as a dialect of the batch backend.

`dialect` has the operations that the daemon needs: submit, list and cancel. It takes its command
lines from `commands`, the meaning of a job's state and of qsub's refusals from `reasons`, and the
queues and nodes from `site`. None of those does any I/O. `checks` serves `runnerd check`, and
`interview` serves `runnerd init`. PBS's settings are in `runnerd.config.pbs`.
"""
