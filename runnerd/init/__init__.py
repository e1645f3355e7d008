"""`runnerd init`: writing a first config that works, or adding a pool to an existing one.

It has five steps. `backend_choice` settles which machines the pool is for. `detection` looks at
this machine, or `ssh_detection` at others: their schedulers, container engines and GPUs.
`interview` asks only what that leaves open, and `draft` turns the answers into TOML. Then `writing`
stores a first config and its credential, or `editing` adds to a config, all or nothing.

Each scheduler detects itself and asks its own questions (see `backends/interviews.py`), so nothing
here knows of any one of them. Init runs without an event loop, so its calls may block.
"""
