"""What a pool's overrides mean on a host, and which are refused."""

import pytest

from fleetctl import UsageError
from fleetctl.model import Host, Snapshot
from fleetctl.plan.placement import find_placements
from fleetctl.plan.pools import Goal, plan
from tests.unit.test_inventory import load
from tests.unit.test_plan import brief, make_gpu, make_worker

HOST = Host(name="n1", tags=("eu",))


def pool_with(overrides, own="per_gpu: 1"):
    return load(f"hosts: [a]\npools:\n  p:\n    {{command: run, {own},\n     overrides: {overrides}}}\n").pools[0]


@pytest.mark.parametrize(
    ("own", "overrides", "expected"),
    [
        ("2", "[{hosts: n2, per_gpu: 5}]", {"default": 2}),
        ("2", "[{hosts: n1, per_gpu: 0}]", {"default": 0}),
        ("2", "[{hosts: ['n*'], per_gpu: {L40: 5}}]", {"default": 2, "L40": 5}),
        ("{L40: 4, default: 3}", "[{hosts: [tag:eu], per_gpu: 1}]", {"default": 1}),
        ("{L40: 4, default: 3}", "[{hosts: n1, per_gpu: {Default: 1}}]", {"L40": 4, "default": 1}),
        ("{RTX 4090: 4, L40S: 3}", "[{hosts: n1, per_gpu: {4090: 1, L40: 2}}]", {"4090": 1, "L40": 2, "L40S": 3}),
        ("{A100 80GB: 4}", "[{hosts: n1, per_gpu: {A100: 1}}]", {"A100": 1}),
        ("{A100: 4}", "[{hosts: n1, per_gpu: {A100 80GB: 1}}]", {"A100": 4, "A100 80GB": 1}),
        ("2", "[{hosts: n1, per_gpu: {L40: 5}}, {hosts: n1, per_gpu: 3}]", {"default": 3}),
        ("2", "[{hosts: n1, per_gpu: 3}, {hosts: n1, per_gpu: {L40: 5}}]", {"default": 3, "L40": 5}),
    ],
)
def test_later_counts_win(own, overrides, expected):
    here = pool_with(overrides, f"per_gpu: {own}").on(HOST)
    assert here.per_gpu == expected
    assert here.on(HOST) == here


@pytest.mark.parametrize(
    ("own", "override", "expected"),
    [
        ("per_gpu: 3", "max_per_host: 1", ["start n1a 0"]),
        ("per_gpu: 3", "max_per_host: 0", []),
        ("per_host: 3", "per_host: 1", ["start n1a"]),
        ("per_gpu: auto, vram: 1 GiB", "vram: 10 GiB", ["start n1a 0", "start n1b 0"]),
        ("per_gpu: 1", "per_gpu: auto, vram: 10 GiB", ["start n1a 0", "start n1b 0"]),
    ],
)
def test_the_planner_follows_them(own, override, expected):
    pool = pool_with(f"[{{hosts: n1, {override}}}]", own)
    assert brief(plan([pool], HOST, Snapshot(gpus=(make_gpu(),)), Goal()).moves) == expected


def test_a_revision_changes_only_with_the_variables_that_a_host_gets():
    def revision(overrides):
        return pool_with(overrides, "per_gpu: 1, env: {A: 1, B: 2}").on(HOST).revision()

    plain, changed = revision("[]"), revision("[{hosts: n1, env: {A: 3}}]")
    assert changed.startswith(f"{plain}-")
    assert revision("[{hosts: n1, per_gpu: 4, vram: 3 GiB, max_per_host: 2}]") == plain
    assert revision("[{hosts: n2, env: {A: 3}}]") == revision("[{hosts: n1, env: {A: 1}}]") == plain
    assert revision("[{hosts: n1, env: {A: 5}}, {hosts: [n2, tag:eu], env: {A: 3}}]") == changed
    assert revision("[{hosts: n1, env: {A: 4}}]") not in (plain, changed)


@pytest.mark.parametrize(
    ("own", "overrides", "said"),
    [
        ("per_gpu: 1", "[{hosts: a, per_host: 1}]", "the pool counts per_gpu, so an override cannot count per_host"),
        ("per_host: 1", "[{hosts: a, per_gpu: 1}]", "the pool counts per_host, so an override cannot count per_gpu"),
        ("per_host: 1", "[{hosts: a, vram: 3 GiB}]", "no GPU of their own"),
        ("per_gpu: 1", "[{per_gpu: 1}]", "`hosts` is missing"),
        ("per_gpu: 1", "[{hosts: a}]", "changes nothing"),
        ("per_gpu: 1", "[{hosts: a, command: x}]", "unknown key `command`"),
        ("per_gpu: 1", "{a: {per_gpu: 1}}", "expected a list"),
        ("per_gpu: 1", "[a]", "expected a mapping with `hosts`"),
        ("per_gpu: 1", "[{hosts: a, per_gpu: auto}]", "must know what a worker needs"),
        ("per_gpu: auto, vram: 3 GiB", "[{hosts: a, vram: 3}]", "would start hundreds"),
        ("per_gpu: 1", "[{hosts: a, env: {X: '{wroker}'}}]", "unknown placeholder"),
        ("per_gpu: 1", "[{hosts: a, env: {CUDA_VISIBLE_DEVICES: 0}}]", "fleetctl sets this"),
        ("per_gpu: 1, secrets: [X]", "[{hosts: a, env: {X: 1}}]", "also one of the secrets"),
    ],
)
def test_a_wrong_override_is_refused_with_its_line(own, overrides, said):
    with pytest.raises(UsageError) as caught:
        pool_with(overrides, own)
    assert said in caught.value.message and "inventory.yaml:5:" in caught.value.message and caught.value.fix


@pytest.mark.parametrize(("name", "tasks"), [("n1", 0), ("n2", 1)])
def test_a_task_leaves_room_for_the_memory_that_a_hosts_workers_will_take(name, tasks):
    pool = "{command: x, per_gpu: 1, vram: 2 GiB, overrides: [{hosts: n1, vram: 20 GiB}]}"
    loaded = load(f"hosts: [n1, n2]\npools: {{p: {pool}}}\njobs: {{j: {{command: y, vram: 10 GiB}}}}\n")
    host, snapshot = Host(name=name), Snapshot(gpus=(make_gpu(),), workers=(make_worker("a", age_s=1),))
    assert len(find_placements(loaded.jobs[0], "j", host, snapshot, loaded.vram_by_pool(host), 1).free) == tasks
