"""The far end of `runnerd shell`: running a shell or a command where a job runs.

    runnerd shell <-- a link of its own --> relay (carrier.py) <-- pipes --> session.py --> shell

The relay starts the session through the scheduler's launcher, or directly on a host. The session
needs nothing of the agent but its files, so it also works if the agent is stuck. It finds the job's
container (`entrance.py`) and variables (`variables.py`), with the help of `notes.py`. It makes the
terminal itself, on the job's node (`command.py`). So a scheduler has to carry only lines of text,
and the job never gets hold of the operator's own terminal. `ending.py` ends sessions with their
job.

A job in a pool's container may be a stranger's, and must gain nothing. So whatever that job can
write, such as its variables and its directories, is only ever used inside its container. The
command that enters the container is made of the runner's `Setting` and of files in `engine/`,
which no container can see.

The session speaks in frames (`frames.py`), as the relay does. Bytes travel in base64.

    to the session     {"command": [...], "terminal": [TERM, ROWS, COLUMNS] or None}, first
                       {"input": BYTES}, which is empty at the input's end
                       {"size": [ROWS, COLUMNS]}
    from the session   {"entered": a description of the place}
                       {"stream": 1 or 2, "output": BYTES}
                       {"took": True}, after each input; the next one waits for this
                       {"status": EXIT STATUS} or {"error": TEXT}, last
"""
