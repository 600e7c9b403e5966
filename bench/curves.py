"""`tune`'s search on seeded, simulated curves, beside two baselines.

The curves come from other formulas than the search's own grid. A GPU has memory for 6 to 16 workers. Every window has
2 to 10 % noise, and a new worker is up to 15 % slower in its first one.
"""

import math
import random
import statistics
from typing import NamedTuple

from fleetctl.plan.curve import Window
from fleetctl.plan.search import TOLERANCE, Search, choose, next_count


def _saturating(chance, limit):
    share = chance.uniform(0.25, 0.7)  # Of the GPU, that one worker keeps busy.
    if chance.random() < 0.5:
        return [1 - (1 - share) ** count for count in range(1, limit + 1)]
    return [min(1, 0.7 * share * count) for count in range(1, limit + 1)]


def _peak(chance, limit):
    """Gunther's universal scalability law, or a straight rise and a steady fall."""
    top, serial, fall = chance.uniform(2, 0.7 * limit), chance.uniform(0, 0.3), chance.uniform(0.03, 0.12)
    if chance.random() < 0.5:
        return [n / (1 + serial * (n - 1) + (1 - serial) / top**2 * n * (n - 1)) for n in range(1, limit + 1)]
    return [min(n, top) * (1 - fall) ** max(0, n - top) for n in range(1, limit + 1)]


def _crash(chance, limit):
    most = chance.randint(1, limit - 1)
    return chance.choice((_saturating, _rising))(chance, limit)[:most] + [0] * (limit - most)


def _flat(chance, limit):
    """One or two workers use up the CPU, and more only get in each other's way."""
    enough, loss = chance.choice((1, 1, 1.5, 2)), chance.uniform(0, 0.015)
    return [min(n, enough) * (1 - loss) ** (n - 1) for n in range(1, limit + 1)]


def _rising(chance, limit):
    power = chance.uniform(0.5, 1)
    return [n**power for n in range(1, limit + 1)]


FAMILIES = {"saturating": _saturating, "peak": _peak, "crash": _crash, "flat": _flat, "rising": _rising}


class Gpu:
    def __init__(self, seed):
        self._chance = chance = random.Random(seed)
        self.family = list(FAMILIES)[seed % len(FAMILIES)]
        self.limit = chance.randint(6, 16)
        self.rates = FAMILIES[self.family](chance, self.limit)
        self.before = self._running = min(chance.randint(1, 4), sum(map(bool, self.rates)))
        self._noise, self._warm_up = chance.uniform(0.02, 0.1), chance.uniform(0, 0.15)
        self.windows = 0

    def measure(self, count):
        """A window, or None for a crash, which costs a window too."""
        self.windows += 1
        if not self.rates[count - 1]:
            return None
        new_share, self._running = max(0, count - self._running) / count, count
        noise = math.exp(self._chance.gauss(0, self._noise))
        return Window(count, 1000 * self.rates[count - 1] * (1 - self._warm_up * new_share) * noise, new_share)


def tune(gpu):
    windows, failed = [], []
    while count := next_count(search := Search(gpu.before, gpu.limit, windows, failed)):
        windows.append(window) if (window := gpu.measure(count)) else failed.append(count)
    return choose(search).best


def fill_the_memory(gpu):
    return gpu.limit


def try_every_count(gpu):
    """Two windows at each count, up to the first crash."""
    rates = {}
    for count in range(1, gpu.limit + 1):
        if not (first := gpu.measure(count)):
            break
        rates[count] = first.rate + gpu.measure(count).rate
    return min(count for count, rate in rates.items() if rate >= (1 - TOLERANCE) * max(rates.values()))


class Score(NamedTuple):
    within_5: float
    within_10: float
    by_family: dict
    windows: float
    workers: float
    """As a multiple of the fewest that come within 2 % of the best rate."""
    crashes: int


def score(method, seeds):
    shares, windows, workers = {family: [] for family in FAMILIES}, [], []
    for gpu in map(Gpu, seeds):
        count, best = method(gpu), max(gpu.rates)
        shares[gpu.family].append(gpu.rates[count - 1] / best)
        windows.append(gpu.windows)
        workers.append(count / next(n for n, rate in enumerate(gpu.rates, 1) if rate >= (1 - TOLERANCE) * best))
    every = [share for found in shares.values() for share in found]

    def within(loss, found):
        return statistics.fmean(share >= 1 - loss for share in found)

    by_family = {family: within(0.05, found) for family, found in shares.items()}
    means = map(statistics.fmean, (windows, workers))
    return Score(within(0.05, every), within(0.1, every), by_family, *means, every.count(0))


def compare(seeds=range(2000)):
    print(f"\n{len(seeds):,} curves\n")
    columns = ("Method", "Within 5 %", *FAMILIES, "Within 10 %", "Windows", "Workers / needed", "Crashing choices")
    print(f"| {' | '.join(columns)} |")
    print("| --- " * len(columns) + "|")
    for method in (tune, try_every_count, fill_the_memory):
        found = score(method, seeds)
        shares = (f"{share * 100:.1f} %" for share in (found.within_5, *found.by_family.values(), found.within_10))
        name = method.__name__.replace("_", " ")
        print(f"| {name} | {' | '.join(shares)} | {found.windows:.1f} | {found.workers:.2f} | {found.crashes} |")
