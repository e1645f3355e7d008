"""python -m tests.simulation SEED tells one story. With FIRST COUNT, it runs many seeds."""

import sys

from tests.simulation.world import Violation, simulate


def main(first, count=None):
    failures = 0
    for seed in range(first, first + (count or 1)):
        try:
            trace = simulate(seed)
        except Violation as violation:
            trace, failures = [*violation.trace, (violation,)], failures + 1
            print(violation, file=sys.stderr)
        for step in () if count else trace:
            print(*step)
    print(f"{(count or 1) - failures} passed, {failures} failed")
    return bool(failures)


sys.exit(main(*map(int, sys.argv[1:])))
