"""A line for each check, and the summary."""

import platform
from collections import Counter

import fleetctl


class Failure(Exception):
    """What was expected is not so."""


class Unmeasurable(Exception):
    """The driver does not give the figure."""


class Verdicts:
    def __init__(self):
        self.subject = "this machine"
        self._counts = Counter()

    def _say(self, word, name, detail):
        self._counts[word] += 1
        print(f"{word:<4}  {name}: {detail}", flush=True)

    def fail(self, name, detail):
        self._say("FAIL", name, detail)

    def skip(self, name, detail):
        self._say("skip", name, detail)

    def check(self, name, function, *arguments):
        """The function returns what it found, or raises. The result is whether it passed."""
        try:
            self._say("ok", name, function(*arguments))
        except Unmeasurable as reason:
            self._say("n/a", name, f"cannot be measured: {reason}")
        except Failure as failure:
            self.fail(name, failure)
        else:
            return True
        return False

    def conclude(self):
        counts = self._counts
        print(
            f"\nfleetctl {fleetctl.__version__} on {self.subject}, Python {platform.python_version()}: "
            f"{counts['ok']} passed, {counts['FAIL']} failed, {counts['n/a']} not measurable."
        )
        return int(counts["FAIL"] > 0)
