"""The controller's clock. It is passed in, so that the simulation can supply its own."""

import time
from typing import Protocol


class Clock(Protocol):
    def time(self) -> float:
        """Seconds since 1970, for what is stored or shown."""

    def monotonic(self) -> float:
        """Seconds that never go backwards, for deadlines."""


SYSTEM_CLOCK: Clock = time
