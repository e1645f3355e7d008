"""All that runnerd keeps in state_dir, so that a new daemon can go on where the last one stopped.

The daemon works with `records.Store`. That holds the live records in memory, where a change is
visible at once, and saves them to an SQLite file (`database`) off the event loop. Jobs are not
stored, since GitHub is their record. Old records are deleted, and leave monthly `totals` behind.

On a cluster, state_dir is usually on NFS or Lustre and shared by several login nodes, and file
locks may not hold between them. So `owner` admits one process at a time without locks, and
`state_directory` opens everything under that ownership. Commands that only read, such as
`runnerd usage`, work on a copy of the database (`history`).
"""
