"""Which hosts a running job keeps, given a series of listings that are 30 s apart."""

import pytest
from msgspec.structs import replace

from fleetctl.jobs.roster import Roster, Verdict
from fleetctl.model import Host, Rental, Route
from fleetctl.report import Problem
from fleetctl.sources import Listing

OURS = Host(name="a", routes=(Route("one"),), rental=Rental("vast", "1"), source="vast")
OTHER = Host(name="b", routes=(Route("two"),), rental=Rental("vast", "2"), source="vast")
KEEP, RETIRE, DROP = Verdict


def listing(*hosts, excluded=(), failed=False):
    problems = (Problem("source", "it failed"),) * failed
    return Listing(hosts=hosts, excluded=excluded, problems=problems, failures={}, clashes=frozenset())


WHOLE, PARTIAL, EMPTY, FAILED = listing(OURS, OTHER), listing(OTHER), listing(), listing(failed=True)
# The verdicts are for a host that answers and has tasks, one that answers and has none, and one that is silent.
CASES = {
    "listed": ([WHOLE], (KEEP, KEEP, KEEP), False),
    "one empty listing": ([EMPTY], (KEEP, KEEP, KEEP), False),
    "missing for a minute": ([PARTIAL] * 3, (KEEP, KEEP, KEEP), False),
    "missing for longer": ([PARTIAL] * 4, (RETIRE, DROP, DROP), True),
    "empty for longer": ([EMPTY] * 4, (KEEP, KEEP, DROP), True),
    "seen once in between": ([PARTIAL] * 3 + [WHOLE] + [PARTIAL] * 3, (KEEP, KEEP, KEEP), False),
    "failed listings count for nothing": ([PARTIAL] + [FAILED] * 9, (KEEP, KEEP, KEEP), False),
    "nor does the time that they take": ([PARTIAL] * 3 + [FAILED] * 9, (KEEP, KEEP, KEEP), False),
    "provisioning": ([listing(replace(OURS, skipped="provisioning", routes=()))] * 9, (KEEP, KEEP, DROP), False),
    "a new address": ([listing(replace(OURS, routes=(Route("three"),)))], (KEEP, KEEP, DROP), False),
    "renamed": ([listing(replace(OURS, name="c"))], (DROP, DROP, DROP), False),
    "its label no longer matches": ([listing(excluded=(OURS,))], (RETIRE, DROP, DROP), False),
    "another rental has its name": ([listing(replace(OTHER, name="a"))], (RETIRE, DROP, DROP), False),
}  # fmt: skip


@pytest.mark.parametrize(("listings", "verdicts", "gone"), CASES.values(), ids=CASES)
def test_verdicts(listings, verdicts, gone):
    roster = Roster(WHOLE)
    for number, listed in enumerate(listings):
        roster.update(listed, [OURS.instance], 30.0 * number)
    assert tuple(roster.judge(OURS, *facts) for facts in ((True, True), (True, False), (False, True))) == verdicts
    assert roster.is_gone(OURS.instance) is gone
