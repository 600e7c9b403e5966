"""How many logins are under way at once.

Hosts may share a bottleneck: this machine's core, a jump host or a thin line. More logins at once then only make each
slower. So a login keeps its turn until its agent has answered, and the number of turns follows how long that takes.
A host that says nothing loads no bottleneck, so it soon loses its turn, and goes on trying without one.
"""

import asyncio
import collections
import contextlib
import contextvars

FIRST_TURNS = 64
_FEWEST_TURNS, _MOST_TURNS = 24, 256
_LEAST_PATIENCE_S = 1.0
_CHECK_S = 0.1
_CURRENT = contextvars.ContextVar["Turn | None"]("turn", default=None)


def _now() -> float:
    return asyncio.get_running_loop().time()


class Turn:
    def __init__(self, pace: "Pace", timeout_s: float) -> None:
        self._pace = pace
        self.timeout_s = timeout_s
        self.began_at = _now()
        self.heard_at: float | None = None
        self._ended = False

    def heard(self) -> None:
        if self.heard_at is None:
            self._pace.greetings_s.append(_now() - self.began_at)
        self.heard_at = _now()

    def end(self, answered: bool) -> None:
        if not self._ended:
            self._ended = True
            self._pace.take_back(self, answered)

    def has_lapsed(self, now: float, patience_s: float) -> bool:
        if self.heard_at is None:
            return now - self.began_at >= patience_s
        return now - self.heard_at >= max(self.timeout_s / 3, patience_s) or now - self.began_at >= 2 * self.timeout_s

    def context(self) -> contextvars.Context:
        """For the task that logs in, whose SSH backend then calls `current`."""
        context = contextvars.copy_context()
        context.run(_CURRENT.set, self)
        return context


def current() -> Turn | None:
    return _CURRENT.get()


class Pace:
    def __init__(self) -> None:
        self._turns = set[Turn]()
        self._most = FIRST_TURNS
        self.greetings_s = collections.deque[float](maxlen=16)
        """How long the latest hosts took to say anything."""
        self._line = asyncio.Lock()
        self._freed = asyncio.Event()

    async def take(self, timeout_s: float) -> Turn:
        async with self._line:
            while len(self._turns) >= self._most and not self._drop_lapsed_turns():
                self._freed.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_CHECK_S):
                        await self._freed.wait()
            self._turns.add(turn := Turn(self, timeout_s))
        return turn

    def _drop_lapsed_turns(self) -> bool:
        """Says whether that has made room."""
        now, patience_s = _now(), max(_LEAST_PATIENCE_S, 3 * self._usual_greeting_s())
        self._turns = {turn for turn in self._turns if not turn.has_lapsed(now, patience_s)}
        return len(self._turns) < self._most

    def _usual_greeting_s(self) -> float:
        return sorted(self.greetings_s)[len(self.greetings_s) // 2] if self.greetings_s else 0

    def take_back(self, turn: Turn, answered: bool) -> None:
        self._turns.discard(turn)
        self._freed.set()
        if answered:
            took_s = _now() - turn.began_at
            change = (took_s < turn.timeout_s / 8) - (took_s > turn.timeout_s / 4)
            self._most = min(_MOST_TURNS, max(_FEWEST_TURNS, self._most + change))
