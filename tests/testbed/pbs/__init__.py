"""A stand-in for PBS, which has no package that the tests could install.

`commands.py` is its commands, and really runs the jobs. `cluster.py` sets it up, and acts as its
administrator. `recorded/` has what OpenPBS 23.06 printed, on a server with two nodes, and
`tests/backends/pbs/test_stand_in.py` holds the stand-in to that. `recordings.py` has the format.
"""
