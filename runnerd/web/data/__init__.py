"""What the dashboard knows.

`source` keeps a `View` current for as long as somebody looks. A view has the daemon's status, and
the `history` of its records. `jobs` and `lives` turn records into the rows that pages list. That is
done once for each ended record, so that a page need not go through 100,000 of them.
"""
