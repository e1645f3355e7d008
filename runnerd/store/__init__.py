"""The daemon's memory: records in SQLite, under a lock that admits one owner."""
