"""The rate of a set of workers over one window, from repeated readings of their counters. No I/O here."""

from collections.abc import Iterable

from fleetctl.model import ObservedWorker

ENOUGH_STEPS = 10


class _Counter:
    """A counter moves in steps, so work is timed from one step to another, and not between two readings."""

    def __init__(self, value: float | None) -> None:
        self.value = value
        self.first_step_at: float | None = None
        self.last_step_at = 0.0
        self.units = 0.0
        self.steps = 0
        self._rising_s = 0.0
        self._falls_s: list[float] = []
        """How long each step took in which the counter fell."""

    def read(self, value: float | None, at: float) -> None:
        if value is None or value == self.value:
            return
        if self.first_step_at is None:
            self.first_step_at = at
        elif self.value is not None and value > self.value:
            self.units += value - self.value
            self._rising_s += at - self.last_step_at
            self.steps += 1
        else:
            self._falls_s.append(at - self.last_step_at)
        self.value, self.last_step_at = value, at

    def per_second(self, now: float) -> float:
        assert self.first_step_at is not None
        span_s = self.last_step_at - self.first_step_at
        # A worker that is long overdue with its next step has stalled, and that time counts.
        overdue = now - self.last_step_at > 3 * span_s / self.steps
        # A counter that falls was reset, or went back to a checkpoint, and neither value says what was done between
        # them. So that counts as work at the usual pace, for at most the time of a usual step.
        rising_s = max(1e-3, self._rising_s)
        falling_s = sum(min(seconds, rising_s / self.steps) for seconds in self._falls_s)
        return self.units * (1 + falling_s / rising_s) / max(1e-3, now - self.first_step_at if overdue else span_s)


class Meter:
    def __init__(self, workers: Iterable[ObservedWorker]) -> None:
        self._counters = {worker.name: _Counter(worker.count) for worker in workers}

    def read(self, workers: Iterable[ObservedWorker], now: float) -> None:
        for worker in workers:
            self._counters[worker.name].read(worker.count, worker.counted_at or now)

    @property
    def all_have_moved(self) -> bool:
        """Each counter has risen since its first step, so its worker has loaded and is working."""
        return all(counter.steps for counter in self._counters.values())

    def has_enough(self, slots: int) -> bool:
        steps = sum(counter.steps for counter in self._counters.values())
        return self.all_have_moved and steps >= ENOUGH_STEPS * slots

    def per_hour(self, now: float) -> float:
        return 3600 * sum(counter.per_second(now) for counter in self._counters.values() if counter.steps)
