"""An event loop whose clock jumps to the next timer."""

import asyncio
import contextvars
import heapq
import select

EPOCH = 1_800_000_000


class Loop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 1000.0
        self._selector = self
        self._suspensions = []
        self._readers = {}
        self.may_be_readable = False
        """Set this before writing to a real descriptor. Asking the real kernel at every turn would be slow."""

    def time(self):
        return self.now

    def call_later(self, delay, callback, *arguments, context=None):
        """A delay that rounding would swallow still moves the clock, as it would a real one."""
        return self.call_at(self.now + (delay and max(delay, 1e-6)), callback, *arguments, context=context)

    def select(self, timeout):
        assert timeout is not None, "everything waits, and for no timer"
        if self.may_be_readable and self._readers:
            self.may_be_readable = False
            for descriptor in select.select(self._readers, [], [], 0)[0]:
                self.call_soon(self._read, descriptor, context=self._readers[descriptor][1])
                timeout = 0
        for suspension in self._suspensions:
            suspension()
        self.now += timeout

    def add_reader(self, descriptor, callback):
        self._readers[descriptor], self.may_be_readable = (callback, contextvars.copy_context()), True

    def remove_reader(self, descriptor):
        self._readers.pop(descriptor, None)

    def _read(self, descriptor):
        if descriptor in self._readers:
            self._readers[descriptor][0]()

    def suspend(self, is_affected, seconds):
        """Run none of some callbacks for a while. Their timers stand still, as those of a sleeping laptop do."""
        held, shifted = [], False

        def hold_back():
            nonlocal shifted
            if not shifted:
                shifted = True
                for timer in filter(is_affected, self._scheduled):
                    timer._when += seconds
                heapq.heapify(self._scheduled)
            for handle in list(filter(is_affected, self._ready)):
                self._ready.remove(handle)
                held.append(handle)

        def resume():
            self._suspensions.remove(hold_back)
            self._ready.extend(held)

        self._suspensions.append(hold_back)
        self.call_later(seconds, resume, context=contextvars.Context())

    def run_in_executor(self, _, function, *arguments):
        """A thread would take real time, in which this clock would run on."""
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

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
