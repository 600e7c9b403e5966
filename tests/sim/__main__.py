"""Run the simulation for many seeds. It prints each seed that breaks a promise."""

import argparse
import collections
import functools
import gc
import multiprocessing
import os
import sys
import tempfile

from tests import safeguards


def _seeds(text):
    first, _, last = text.partition("..")
    return range(int(first), int(last or first) + 1)


def main():
    parser = argparse.ArgumentParser("scripts/simulate", description=__doc__)
    parser.add_argument(
        "seeds", nargs="*", type=_seeds, default=[range(100_000)], help="7, or 0..299; default: 100,000"
    )
    parser.add_argument("--without", choices=safeguards.SAFEGUARDS, help="take a safeguard out of the product")
    parser.add_argument("--plain", action="store_true", help="leave out files, setups, outputs, releases and outages")
    parser.add_argument(
        "--outages", choices=("none", "some", "only"), default="some", help="`only` runs a sweep and no other fault"
    )
    parser.add_argument(
        "--rentals",
        choices=("none", "some", "only"),
        help="seeds with a provider; default: some, or none with --plain or --outages",
    )
    parser.add_argument(
        "--queue",
        choices=("none", "some", "only"),
        help="seeds with several jobs at once; default: some, or none with --plain, --outages or --rentals",
    )
    parser.add_argument("--until", metavar="PROMISE", help="stop at the first seed that breaks this promise")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if options.without:
        safeguards.take_out(options.without)
    from tests.sim.seed import outcome, simulate  # This imports the product, so the safeguard must be out by now.

    seeds = [seed for span in options.seeds for seed in span]
    kind = {"without": options.without, "plain": options.plain, "outages": options.outages}
    is_narrowed = options.plain or options.outages != "some"
    kind["rented"] = options.rentals or ("none" if is_narrowed or options.queue == "only" else "some")
    kind["queued"] = options.queue or ("none" if is_narrowed or options.rentals else "some")
    gc.freeze()
    gc.set_threshold(50_000)
    for seed in seeds if options.trace else ():
        world = simulate(seed, **kind)
        for at, text in world.trace:
            print(f"{at - 1000:9.3f}  {text.replace(str(world.folder), '~')}")
    seen, broken = collections.Counter(), collections.Counter()
    one = functools.partial(outcome, **kind)
    tried = 0
    with multiprocessing.get_context("fork").Pool(options.processes) as pool:
        for seed, first, counts in pool.imap(one, seeds, chunksize=1 if options.until else 10):
            seen, tried = seen + counts, tried + 1
            for promise, how in first:
                broken[promise] += 1
                print(f"seed {seed} breaks `{promise}`: {how}", flush=True)
            if options.until in broken:
                break
    print(", ".join(f"{number:,} {what}" for what, number in sorted(seen.items())))
    print(f"{tried:,} seeds, {broken.total():,} broke a promise {dict(broken) or ''}")
    return bool(broken)


if __name__ == "__main__":
    # The order of a set of names follows their hashes, and a seed must replay.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    # `--until` ends processes in the middle of a seed, so their folders lie in one that this process removes.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="fleetctl-sim-", dir=memory) as tempfile.tempdir:
        sys.exit(main())
