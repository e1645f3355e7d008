"""python -m benchmarks [NAME ...]. It fails only if a benchmark could not run."""

import argparse
import asyncio
import sys
import traceback

import pytest

from benchmarks import (
    api,
    backfill,
    burst,
    caches,
    chain,
    container_step,
    dashboard,
    footprint,
    planner,
    polling,
    request,
    soak,
    start,
    status,
    table,
    tunnel,
    webhooks,
)

BENCHMARKS = {
    "polling": polling.measure_one,
    "polled-chain": polling.measure_chain,
    "organisation": polling.measure_organisation,
    "request": request.measure,
    "local": start.measure_local,
    "slurm": start.measure_slurm,
    "backfill": backfill.measure,
    "caches": caches.measure,
    "chain": chain.measure,
    "burst": burst.measure,
    "step": container_step.measure,
    "api": api.measure,
    "planner": planner.measure,
    "sizes": planner.measure_sizes,
    "webhooks": webhooks.measure,
    "idle": footprint.measure_idle,
    "agent": footprint.measure_agent,
    "tunnel": tunnel.measure,
    "status": status.measure,
    "dashboard": dashboard.measure,
    "soak": soak.measure,
}


def chosen():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"there is no {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    return names or list(BENCHMARKS)


def main():
    rows, failed = [], []
    for name in chosen():
        print(f"measuring {name}", file=sys.stderr)
        try:
            rows += asyncio.run(BENCHMARKS[name]())
        # The testbed reports a missing part in pytest's way.
        except (Exception, pytest.skip.Exception, pytest.fail.Exception):
            traceback.print_exc()
            failed.append(name)
    print(table.render(rows))
    return f"could not run: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
