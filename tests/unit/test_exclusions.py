"""`!` in lists of selectors."""

import pytest

from fleetctl import UsageError
from fleetctl.inventory.selectors import selects
from fleetctl.model import Host, ObservedWorker, Snapshot
from fleetctl.plan.pools import Goal
from fleetctl.session.selection import Selection
from tests.unit.test_inventory import load
from tests.unit.test_plan import brief, make_worker, moves

HOSTS = [Host(name="n1", tags=("eu",)), Host(name="n2", tags=("eu", "slow")), Host(name="n3")]


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [("!n2", "n1 n3"), ("!tag:eu", "n3"), ("!tag:slow tag:eu", "n1"), ("n2 !n2", ""), ("!n[12] !n3", ""), ("", "")],
)
def test_a_list_in_the_inventory(selectors, expected):
    assert [host.name for host in HOSTS if selects(tuple(selectors.split()), host)] == expected.split()


def select(selectors):
    selection, names = Selection(selectors.split()), []
    for host in selection.choose(HOSTS, []):
        workers = (ObservedWorker(name=host.name + letter, state="running", pool="p") for letter in "ab")
        snapshot = Snapshot(gpus=(), workers=tuple(workers))
        selection.note(snapshot)
        names += [worker.name for worker in selection.workers(host, snapshot)]
    error = selection.mismatch()
    return f"{error.message}; {error.fix}" if error else " ".join(names)


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        ("!tag:eu", "n3a n3b"),
        ("!n2 tag:eu", "n1a n1b"),
        ("n1 !n1b", "n1a"),
        ("!n?a", "n1b n2b n3b"),
        ("n1b n2b !n2", "n1b"),
        ("n?b !tag:slow", "n1b n3b"),
        ("!n2 !n2a !n3", "n1a n1b"),
        ("n1 !n1", "the exclusions leave no host; take one out, or select more"),
        ("!tag:slwo", "no host matches the exclusion !tag:slwo; did you mean !tag:slow?"),
        ("!n22", "no host or worker matches the exclusion !n22; did you mean !n2?"),
    ],
)
def test_a_command_line(selectors, expected):
    assert select(selectors) == expected


def test_an_excluded_worker_counts_but_is_neither_replaced_nor_stopped():
    spared = "n1b".__eq__
    assert brief(moves([make_worker("a", "lost"), make_worker("b", "lost")], goal=Goal(spared=spared))) == [
        "start n1a 0"
    ]
    assert moves(map(make_worker, "ab"), per_gpu=1, goal=Goal(rebalance=True, spared=spared)) == []


def inventory_with(keys, more=""):
    return load(
        f"hosts: [{{name: gpu1, tags: prod}}, gpu2]\n{more}pools:\n  p:\n    command: x\n    per_gpu: 1\n    {keys}\n"
    )


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        *((f"hosts:{text}", "begins with ! in quotes") for text in (" !gpu1", " [!gpu1]", " [gpu2, !gpu1]", " [!gpu1, gpu2]", " [!tag:prod]", " [! gpu1]", "\n    - !tag:prod", " [!gpu*]")),
        ("hosts: ['!gpu11']", 'did you mean "!gpu1"?'),
        ("hosts: ['!prod']", 'did you mean "!tag:prod"?'),
        ("hosts: ['!tag:prdo']", 'did you mean "!tag:prod"?'),
        ("overrides: [{hosts: '!other', per_gpu: 2}]", "take it out"),
    ],
)  # fmt: skip
def test_an_unquoted_or_mistyped_exclusion_is_refused(keys, fix):
    with pytest.raises(UsageError) as caught:
        inventory_with(keys)
    assert fix in caught.value.fix


@pytest.mark.parametrize(
    ("keys", "more"), [("hosts: '!tag:repair'", ""), ("hosts: '!gpu11'", "sources: {type: vast}\n")]
)
def test_an_exclusion_may_wait_for_its_hosts(keys, more):
    loaded = inventory_with(keys, more)
    assert all(map(loaded.pools[0].runs_on, loaded.hosts))
