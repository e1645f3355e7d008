"""Pools that may hold no hardware for now. Their running jobs go on."""

from collections import Counter

from runnerd.planner.snapshot import Draft
from runnerd.text import span


def close_pools(draft: Draft) -> None:
    snapshot = draft.snapshot
    budgets = {name: pool.budget for name, pool in snapshot.config.pools.items() if pool.budget}
    spent = {name: snapshot.spent.get(name, 0.0) for name in budgets}
    burning: Counter[str] = Counter()
    for allocation in snapshot.allocations.values() if budgets else ():
        if (budget := budgets.get(allocation.pool)) and (since := allocation.held_since):
            spent[allocation.pool] += allocation.gpus * min(draft.now - since, budget.period)
            burning[allocation.pool] += allocation.gpus

    for name, budget in budgets.items():
        draft.plan.gpu_hours[name] = spent[name] / 3600
        left = budget.gpu_hours * 3600 - spent[name]
        if left <= 0:
            draft.plan.closed[name] = (
                f"pool {name} has spent its budget of {budget.gpu_hours:g} GPU-hours "
                f"in {span(budget.period)}"
            )
        elif burning[name]:
            draft.has_come(draft.now + max(left / burning[name], 1))
