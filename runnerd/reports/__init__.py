"""What runnerd tells its operator: status, what needs attention, metrics, usage and logs.

Each report is worked out here as plain data, and `cli/render/`, `web/` or an HTTP handler only
shows it. So the text, the JSON and the metrics cannot disagree.

The daemon builds its status from the planner's snapshot and last plan (`status`), in the form that
`status_types` describes. `attention` and `metrics` need nothing but such a status, so `attention`
also works on the snapshot that a stopped daemon left. `usage` and `log_search` read state_dir, and
need no daemon at all.

`runnerd status` has to start fast. So the modules that it imports (`status_types`, `problems`,
`attention` and `installed_code`) import no library, and not even `runnerd.model`.
"""
