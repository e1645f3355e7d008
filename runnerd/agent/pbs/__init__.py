"""What the agent does only under PBS.

PBS tells a job little, so this package asks: `notices.py` finds out why the job is being ended, and
`tasks.py` runs commands on the job's other nodes. The daemon's dialect shares `records.py`, which
reads qstat's output, and `batch_script.py`, which starts the agent in the way that this package
expects. The rest of the agent reaches all this only through `schedulers.py`.
"""
