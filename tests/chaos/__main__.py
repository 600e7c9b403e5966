"""Faults at random on real OpenSSH hosts, while a pool is kept filled and a job runs. It needs root."""

import argparse
import sys

from tests.chaos.mutants import MUTANTS, without
from tests.chaos.run import run
from tests.chaos.site import temporary_lab


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without", choices=MUTANTS, help="take a safeguard out of the product")
    parser.add_argument("--trace", action="store_true", help="also print each fault and each start of a task")
    options = parser.parse_args()
    with temporary_lab() as (lab, folder):
        env = without(options.without, folder) if options.without else {}
        result = run(lab, folder, options.seed, options.faults, env)
    for moment, words in result.trace if options.trace else ():
        print(f"{moment - result.trace[0][0]:7.2f} {words}")
    for words, times in result.gave_up.most_common():
        print(f"started again {times} times after {words}")
    for name, found in result.found.items():
        print(f"{name}:", *sorted(map(str, found)))
    print(f"seed {options.seed}: {dict(sorted(result.made.items()))}\n{result.counts}")
    return any(result.counts.values())


if __name__ == "__main__":
    sys.exit(main())
