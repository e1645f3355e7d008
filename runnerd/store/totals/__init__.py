"""How records add up to usage, and the monthly totals that remain when old records are deleted.

`tally` shares out jobs and hours among the periods of the `calendar`, and among pools, people and
so on. Each share is a `Figures`. Reports run a tally over the records, and `folding` runs the same
tally over records that it is about to delete. So a report is the same before and after a deletion.

Only `folding` does any I/O.
"""
