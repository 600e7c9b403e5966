"""Writing counts into an inventory. In the tables, «old→new» marks each change, and all other text must stay."""

import codecs
import json
import random
import re
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from fleetctl import FleetError, inventory
from fleetctl.inventory.editing import Count, with_counts
from fleetctl.model import Host

OWN, SOME = Count("RTX 4090", None, 4), Count("RTX 4090", ("a", "b"), 4)
ENTRY = "{hosts: [a, b], per_gpu: {RTX 4090: 4}}"
HEAD = "# Größe 🚀\nhosts: [a, b, c]\npools:\n"
P = "  p:\n    command: run\n"


def sides(marked):
    return [re.sub(r"«(.*?)→(.*?)»", side, marked, flags=re.DOTALL) for side in (r"\1", r"\2")]


CASES = {
    "a number stays the default": (P + "    per_gpu: «2→{RTX 4090: 4, default: 2}»   # why\n", [OWN]),
    "so does auto": (P + "    per_gpu: «'auto'→{RTX 4090: 4, default: 'auto'}»\n    vram: 3 GiB\n", [OWN]),
    "an equal number is no change": (P + "    per_gpu: 4\n", [OWN]),
    "another spelling of the key": (P + "    per_gpu: { '4090' :  «2→4» , default: 2 }\n", [OWN]),
    "quotes stay": (P + '    per_gpu: {RTX 4090: "«2→4»"}\n', [OWN]),
    "an empty mapping": (P + "    per_gpu: {«→RTX 4090: 4»}\n", [OWN]),
    "a new key in a block": (P + "    per_gpu:\n       default: 2  # rest«→\n       RTX 4090: 4»\n\n    # next\n    port: 1", [OWN]),
    "no final line end": (P + "    per_gpu:\n      L40: 2«→\n      RTX 4090: 4»", [OWN]),
    "brackets over lines": (P + "    per_gpu: {\n      L40: 2«→,»  # slow«→\n      RTX 4090: 4»\n    }\n", [OWN]),
    "a trailing comma": (P + "    per_gpu: {\n      L40: 2,«→\n      RTX 4090: 4,»\n    }\n", [OWN]),
    "a shorter key": (P + "    per_gpu: {A100: 2«→, A100-SXM4-80GB: 5»}\n", [Count("A100-SXM4-80GB", None, 5)]),
    "a key that would win": (P + "    per_gpu: {H100 80GB: 2«→, H100 PCIe: 5, H100 PCIe 80GB: 5»}\n", [Count("H100 PCIe", None, 5)]),
    "per_host": (P + "    per_host: «1→3»«→\n    overrides:\n      - {hosts: [a], per_host: 0}»\n", [Count(None, None, 3), Count(None, ("a",), 0)]),
    "the first override": (P + f"    per_gpu: 2 # x«→\n    overrides:\n      - {ENTRY}»\n    setup: |+\n      make\n\n", [SOME]),
    "empty overrides": (P + f"    per_gpu: 2\n    overrides:«→ [{ENTRY}]»  # none yet\n", [SOME]),
    "the same hosts in another order": (P + "    per_gpu: 2\n    overrides:\n    - hosts: [b, a]\n      env: {A: 1}«→\n      per_gpu: {RTX 4090: 4}»\n", [SOME]),
    "a new entry looks like the last": (P + "    per_gpu: 2\n    overrides:\n    -   hosts: a\n        vram: 1G«→\n    -   hosts: [a, b]\n        per_gpu: {RTX 4090: 4}»\n", [SOME]),
    "an entry's number must stay": (P + f"    per_gpu: {{L40: 1}}\n    overrides: [{{hosts: [a, b], per_gpu: 2}}«→, {ENTRY}»]\n", [SOME]),
    "a later entry would win": (P + f"    per_gpu: 1\n    overrides:\n      - {ENTRY}\n      - {{hosts: tag:eu, per_gpu: 2}}«→\n      - {ENTRY}»\n", [SOME]),
    "names that look like other things": (P + '    per_gpu: 1\n    overrides: [«→{hosts: ["no", "010"], per_gpu: {L4: 2}}»]\n', [Count("L4", ("no", "010"), 2)]),
    "an alias": ("  q: {command: x, per_gpu: &n {L40: 1}}\n" + P + "    per_gpu: «*n→{L40: 1, RTX 4090: 4}»\n", [OWN]),
    "a merged key": ("  q: &q {command: x, per_gpu: 2}\n  p:\n    <<: *q«→\n    per_gpu: {RTX 4090: 4, default: 2}»\n", [OWN]),
    "a pool that is an alias": ("  q: &q {command: x, per_host: 2}\n  p: «*q→{<<: *q, per_host: 3}»\n", [Count(None, None, 3)]),
    "an anchored number": (P + "    per_gpu: «&n 2→{RTX 4090: 4, default: &n 2}»\n  q: {command: x, per_gpu: *n}\n", [OWN]),
    "an anchored mapping": (P + "    per_gpu: &n {RTX 4090: «2→4»}\n  q: {command: x, per_gpu: «*n→{RTX 4090: 2}»}\n", [OWN]),
    "an anchor within the mapping": (P + "    per_gpu: {RTX 4090: &n «2→4», L40: «*n→2»}\n", [OWN]),
    "a pool that others merge": (
        f"  p: &p\n    command: run\n    per_gpu: {{RTX 4090: «2→4»}}«→\n    overrides:\n      - {ENTRY}»\n"
        "  q:\n    <<: *p«→\n    per_gpu: {RTX 4090: 2}\n    overrides: []»\n", [OWN, SOME]),
}  # fmt: skip


@pytest.mark.parametrize(("marked", "counts"), CASES.values(), ids=CASES.keys())
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_only_the_counts_change(marked, counts, newline):
    before, after = (text.replace("\n", newline).encode() for text in sides(HEAD + marked))
    assert with_counts(before, "p", counts) == after
    assert with_counts(after, "p", counts) == after


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("frame", ["{}", "\ufeff{}", "\ufeff```yaml\r\n{}```\r\n", "---\n{}...\n"])
def test_the_encoding_and_the_frame_stay(encoding, frame):
    before, after = sides(frame.format(HEAD + P + "    per_gpu: {RTX 4090: «2→4»}\n"))
    assert with_counts(before.encode(encoding), "p", [OWN]) == after.encode(encoding)


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_json_stays_json(indent):
    pool = {"command": "run", "per_gpu": {"RTX 4090": "auto"}, "vram": "3 GiB"}
    before = json.dumps({"hosts": ["a"], "pools": {"p": pool}}, indent=indent)
    after = with_counts(codecs.BOM_UTF8 + before.encode(), "p", [OWN, SOME, Count("L40", None, 1)])
    entry = {"hosts": ["a", "b"], "per_gpu": {"RTX 4090": 4}}
    assert json.loads(after)["pools"]["p"] == pool | {"per_gpu": {"RTX 4090": 4, "L40": 1}, "overrides": [entry]}


@pytest.mark.parametrize(
    ("text", "count", "lines"),
    [
        (P + "    per_gpu: &n {L40: 1}\n  q: {command: x, per_gpu: {<<: *n}}\n", OWN, "per_gpu: {L40: 1, RTX 4090: 4}"),
        (P + "    per_host: >-\n      2\n", Count(None, None, 3), "per_host: 3"),
        (P + "    per_gpu: {GH200 96GB: 1}\n", Count("GH200 480GB", None, 3), "GH200 480GB: 3"),
    ],
)
def test_what_cannot_be_done_safely_is_left_to_the_person(text, count, lines):
    with pytest.raises(FleetError) as caught:
        with_counts((HEAD + text).encode(), "p", [count])
    assert lines in caught.value.fix


@pytest.mark.parametrize(
    ("pool", "count", "said"),
    [
        ("q", OWN, "no pool q"),
        ("p", Count(None, None, 1), "counts per_gpu"),
        ("p", Count("L4", None, 1001), "no count"),
        ("p", Count("L4", ("a*",), 1), "by name"),
        ("p", Count("L4", (), 1), "by name"),
    ],
)
def test_a_wrong_request_is_refused(pool, count, said):
    with pytest.raises(FleetError, match=said):
        with_counts((HEAD + P + "    per_gpu: 1\n").encode(), pool, [count])


MODELS = {
    "RTX 4090": 24,
    "RTX 3090": 24,
    "A100-SXM4-80GB": 80,
    "A100-PCIE-40GB": 40,
    "H100 PCIe": 80,
    "H100 80GB HBM3": 80,
}
HOSTS = [Host(name="a", tags=("eu",)), Host(name="b"), Host(name="c", tags=("eu",))]


def random_inventory(rng):
    def targets():
        keys = rng.sample(["4090", "RTX 3090", "A100", "A100 80GB", "H100 80GB", "default"], rng.randint(0, 3))
        return rng.choice([rng.randint(0, 5), "auto", *[{key: rng.randint(0, 5) for key in keys}] * 2])

    def entry():
        hosts = rng.choice([["a"], ["b", "a"], ["c"], ["tag:eu"], ["!a"]])
        return {"hosts": hosts, **rng.choice([{"per_gpu": targets()}, {"env": {"A": "no"}}])}

    # The dumper writes an object that appears twice as an anchor and an alias.
    shared = {"per_gpu": targets(), "overrides": [entry() for _ in range(rng.randint(0, 3))]}
    pools = {}
    for name in rng.sample("pqr", 3):
        keys = {"command": "one\ntwo\n", "vram": "3 GiB", "per_gpu": targets()}
        keys |= {key: value for key, value in shared.items() if rng.random() < 0.6}
        pools[name] = dict(rng.sample(list(keys.items()), len(keys)))
    style = rng.choice([False, False, None, True])
    document = {"hosts": ["a", "b", "c"], "pools": pools}
    text = yaml.safe_dump(document, default_flow_style=style, indent=rng.randint(2, 5), sort_keys=False, width=999)
    lines = enumerate(text.splitlines())
    commented = (f"{line}  # note {n}." if line.endswith((":", "}", "GiB")) else line for n, line in lines)
    return rng.choice(["\n", "\r\n"]).join(commented).encode()


def loaded(content):
    Path("inventory.yaml").write_bytes(content)
    return {pool.name: pool for pool in inventory.load("inventory.yaml").pools}


def target(pool, model):
    return pool.per_gpu.get(pool.key_for(model, MODELS[model] * 1024))


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_random_inventories_gain_exactly_the_counts(first):
    for seed in range(first, first + 100):
        rng = random.Random(seed)
        before, groups = random_inventory(rng), [None, ("a",), ("a", "b"), ("c",)]
        counts = [Count(model, rng.choice(groups), rng.randint(0, 9)) for model in rng.sample(list(MODELS), 3)]
        after = with_counts(before, "p", counts)
        old, new = loaded(before), loaded(after)
        assert with_counts(after, "p", counts) == after, seed
        assert re.findall(rb"# note \d+\.", after) == re.findall(rb"# note \d+\.", before), seed
        assert (new["q"], new["r"]) == (old["q"], old["r"]), seed
        by_model = {count.model: count for count in counts}
        for model in MODELS:
            count = by_model.get(model)
            is_own = count is not None and count.hosts is None
            assert target(new["p"], model) == (count.count if is_own else target(old["p"], model)), seed
            for host in () if is_own else HOSTS:
                was, now = old["p"].on(host), new["p"].on(host)
                assert target(now, model) == (
                    count.count if count and host.name in count.hosts else target(was, model)
                ), seed
                assert replace(now, per_gpu=None) == replace(was, per_gpu=None), seed
