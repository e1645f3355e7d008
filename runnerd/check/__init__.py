"""`runnerd check`: finding what would go wrong before a job depends on it.

A check yields findings (`runnerd.model.findings`). Each failure names the config key to look at
and says what to do. `checkup` runs all checks at once, and shows them in sections:

- Config: `settings`
- GitHub: `credential`
- Notifications: `notifications`
- each backend: `machines`
- each pool: `pools` and `directories`

Each type of backend adds tests of its own, through `runnerd.backends.checks`.

Some things show only on a compute node. So with `--launch`, each pool also gets a *trial*: one real
allocation, launched by the daemon's own steps, in which the agent tests the node instead of
starting a runner (`trials`, `trial_allocation`, `verdicts`). `job/` is `check --job`, which follows
a real job through GitHub.
"""
