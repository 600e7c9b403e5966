"""An event loop whose clock jumps to the next timer."""

import asyncio

EPOCH = 1_800_000_000


class Loop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 1000.0
        self._selector = self

    def time(self):
        return self.now

    def select(self, timeout):
        assert timeout is not None, "everything waits, and for no timer"
        self.now += timeout

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class Time:
    """The controllers' clock, and the hosts' stand-in for the module `time`."""

    CLOCK_BOOTTIME = 7
    loop = None

    @classmethod
    def monotonic(cls):
        return cls.loop.now

    @classmethod
    def time(cls):
        return EPOCH + cls.loop.now

    @classmethod
    def clock_gettime(cls, _):
        return cls.loop.now

    @classmethod
    def strftime(cls, _):
        return f"{cls.loop.now:.3f}"
