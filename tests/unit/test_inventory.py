import textwrap
from pathlib import Path

import pytest

from fleetctl import UsageError, inventory
from fleetctl.inventory.gpu_names import best_key
from fleetctl.inventory.values import parse_duration_s, parse_size_mib
from fleetctl.model import Route
from tests.driver import ROOT

POOL = "hosts: [a]\npools:\n  p:\n    command: run {worker}\n    per_gpu: 1\n"


def load(text, name="inventory.yaml"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))
    return inventory.load(name)


@pytest.mark.parametrize("path", [ROOT / "inventory.example.yaml", *sorted(ROOT.glob("examples/*.yaml"))], ids=str)
def test_every_example_loads(path):
    loaded = inventory.load(path)
    assert loaded.hosts or loaded.sources


@pytest.mark.parametrize(
    ("entry", "name", "user", "route"),
    [
        ("gpu1", "gpu1", None, Route("gpu1")),
        ("ubuntu@203.0.113.7:2222", "203.0.113.7-2222", "ubuntu", Route("203.0.113.7", 2222)),
        ("box:22", "box", None, Route("box", 22)),
        (
            "ssh -p 40022 root@203.0.113.10 -L 8080:localhost:8080",
            "203.0.113.10-40022",
            "root",
            Route("203.0.113.10", 40022),
        ),
        ("ssh -A box -p1234 -l me -o StrictHostKeyChecking=no", "box-1234", "me", Route("box", 1234)),
        ("ssh -o Port=23 -oUser=me box nvidia-smi -l 1", "box-23", "me", Route("box", 23)),
        ("ssh://root@ssh5.example.com:1234", "ssh5.example.com-1234", "root", Route("ssh5.example.com", 1234)),
        ("'[2001:db8::4]:2222'", "2001-db8-4-2222", None, Route("2001:db8::4", 2222)),
        ("2001:db8::4", "2001-db8-4", None, Route("2001:db8::4")),
        ("{name: nc 048, address: 203.0.113.9, port: 23, user: me}", "nc-048", "me", Route("203.0.113.9", 23)),
        ("{address: me@box, port: 23}", "box-23", "me", Route("box", 23)),
        ("{name: box, tags: eu}", "box", None, Route("box")),
        ("no", "no", None, Route("no")),
        ("0123", "0123", None, Route("0123")),
        ("22:22", "22", None, Route("22", 22)),
    ],
)
def test_host_spellings(entry, name, user, route):
    (host,) = load(f"hosts:\n  - {entry}\n").hosts
    assert (host.name, host.login.user, host.routes) == (name, user, (route,))


def test_ranges_keep_their_padding_and_include_both_ends():
    hosts = load("hosts:\n  - gpu[08-10]\n  - me@r[1-2]n[1,3]:23\n").hosts
    assert [host.name for host in hosts] == ["gpu08", "gpu09", "gpu10", "r1n1-23", "r1n3-23", "r2n1-23", "r2n3-23"]


def test_paths_are_relative_to_the_file(home):
    loaded = load("ssh: {key: keys/k, known_hosts: ~/known}\nhosts:\n  - ssh -i other box\n", "sub/fleet.yaml")
    assert (loaded.ssh.key, loaded.ssh.known_hosts) == (str(Path.cwd() / "sub/keys/k"), str(home / "known"))
    assert loaded.hosts[0].login.key == str(Path.cwd() / "sub/other")


def test_the_inventory_is_looked_for_in_order(home, monkeypatch):
    with pytest.raises(UsageError, match="fleetctl init"):
        inventory.load()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    load("hosts: [config]", str(home / "config/fleetctl/inventory.yaml"))
    assert inventory.load().hosts[0].name == "config"
    load("hosts: [here]")
    assert inventory.load().hosts[0].name == "here"
    load("hosts: [variable]", "other.yaml")
    monkeypatch.setenv("FLEETCTL_INVENTORY", "other.yaml")
    assert inventory.load().hosts[0].name == "variable"
    assert inventory.load("inventory.yaml").hosts[0].name == "here"


def test_values_keep_their_spelling():
    env = {"A": "no", "B": "0123", "C": "22:22", "D": "1.10", "E": "2026-01-02", "F": "1e-4"}
    text = POOL + "    env:\n" + "".join(f"      {name}: {value}\n" for name, value in env.items())
    assert load(text).pools[0].env == env


def test_a_webhook_keeps_its_final_slash():
    assert load(POOL + "notify: {webhook: 'https://example.com/hook/'}\n").notify.webhook.url.endswith("/hook/")


def test_merge_keys_are_no_duplicates():
    pools = load("hosts: [a]\npools:\n  p: &p {command: x, per_gpu: 1}\n  q: {<<: *p, per_gpu: {4090: 2}}\n").pools
    assert (pools[1].command, pools[1].per_gpu) == ("x", {"4090": 2})


def test_the_digests_that_hosts_have_stored_stay_the_same():
    pool = load(POOL + "    workdir: /app\n    env: {A: b}\n    secrets: [S]\n").pools[0]
    assert (pool.recipe, pool.revision()) == ("260d02ca0f04cd3a", "8390dc56c4377a4d")


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 1, "names no hosts"),
        ("- a\n", 1, "expected a mapping"),
        ("hosts: [a]\nhosts: [b]\n", 2, "already on line 1"),
        ("hosts: [a]\npool: {}\n", 2, "did you mean `pools`"),
        ("hosts:\n\t- a\n", 2, "replace the tabs"),
        ("hosts: [gpu[01-08]]\n", 1, "in quotes"),
        ("hosts:\n  - a\n  - b:99999\n", 3, "not a port"),
        ("hosts:\n  - -oProxyCommand=x\n", 2, "not a host"),
        ("hosts:\n  - me:password@box\n", 2, "without a password"),
        ("hosts:\n  - gpu[9-1]\n", 2, "low to high"),
        ("hosts:\n  - {address: 'n[1-2]', name: x}\n", 2, "one name cannot serve 2"),
        ("hosts:\n  - {address: a, gpus: 2}\n", 2, "brackets"),
        ("hosts: [a]\nssh:\n  host_keys: none\n", 3, "accept-new, strict"),
        ("hosts: [a]\n---\nhosts: [b]\n", 3, "second YAML document"),
        ("sources:\n  - type: vast\n    label: *neucodec\n", 3, "in quotes"),
        ("sources:\n  - type: vast\n    label: *neucodec*\n", 3, "in quotes"),
        ("sources:\n  - {type: vsat}\n", 2, "did you mean `vast`"),
        ("sources:\n  - {type: file}\n", 2, "`path` is missing"),
        ("sources:\n  - {type: vast, name_from: '('}\n", 2, "not a regular expression"),
        ("hosts: [a]\nsecret_stores: [{command: pass show}]\n", 2, "{name}"),
        (POOL.replace("per_gpu: 1", "per_gpu: yes"), 5, "whole number"),
        (POOL.replace("per_gpu: 1", "per_gpu: -1"), 5, "whole number"),
        (POOL.replace("per_gpu: 1", "per_gpu: auto"), 5, "vram"),
        (POOL.replace("per_gpu: 1", "per_gpu: {RTX 4090: 1, '4090': 2}"), 5, "same GPU"),
        (POOL.replace("per_gpu: 1", "per_gpu: {RTX 4090:4}"), 5, "space after the colon"),
        (POOL.replace("per_gpu: 1", "workdir: /"), 3, "how many workers"),
        (POOL.replace("{worker}", "{wroker}"), 4, "did you mean {worker}"),
        (POOL.replace("run {worker}", "{worker}"), 4, "in quotes"),
        (POOL + "    per_host: 1\n", 6, "not both"),
        (POOL.replace("per_gpu: 1", "per_gpu: auto") + "    vram: 3\n", 6, "3 GiB"),
        (POOL + "    secrets: [A=pasted]\n", 6, "found 'A=...'"),
        (POOL + "    progress: 'done \\d+'\n", 6, "no group"),
        (POOL + "notify: {webhook: {}}\n", 6, "ALERT_URL"),
        (POOL + "    vram: lots\n", 6, "3 GiB"),
        (POOL + "    settle: soon\n", 6, "30s"),
        (POOL + "    restart: onfailure\n", 6, "did you mean `on-failure`"),
        (POOL + "    secrets: [MY-TOKEN]\n", 6, "variable's name"),
        (POOL + "    env:\n      CUDA_VISIBLE_DEVICES: 0\n", 7, "fleetctl sets this"),
        (POOL + "    secrets: [A]\n    env:\n      A: b\n", 8, "also one of the secrets"),
    ],
)
def test_mistakes_come_with_file_and_line(text, line, words):
    with pytest.raises(UsageError) as raised:
        load(text)
    assert raised.value.message.startswith(f"inventory.yaml:{line}: ")
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("text", "mib"),
    [("3 GiB", 3072), ("3GB", 3072), ("3g", 3072), ("2.5 gb", 2560), ("2000", 2000), ("2000MB", 2000), ("2.500", None), ("3,5 GB", None), ("3 KB", None)],
)  # fmt: skip
def test_sizes(text, mib):
    assert parse_size_mib(text) == mib


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("15", 15), ("0.5s", 0.5), ("10 min", 600), ("1h30m", 5400), ("250ms", 0.25), ("1:30", None), ("1h30", None)],
)
def test_durations(text, seconds):
    assert parse_duration_s(text) == seconds


@pytest.mark.parametrize(
    ("gpu", "keys", "winner"),
    [
        ("NVIDIA GeForce RTX 4090", ["rtx4090"], "rtx4090"),
        ("NVIDIA GeForce RTX 4090", ["4090"], "4090"),
        ("NVIDIA GeForce RTX 4090 D", ["RTX 4090", "RTX 4090D"], "RTX 4090D"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", ["RTX 4090"], None),
        ("NVIDIA GeForce RTX 3090 Ti", ["RTX 3090"], None),
        ("NVIDIA L40S", ["L40", "L4"], None),
        ("NVIDIA L40", ["L40S", "l40"], "l40"),
        ("NVIDIA A10G", ["A10", "A100", "A10g"], "A10g"),
        ("NVIDIA A10", ["A10 (24 GB PCIe)"], "A10 (24 GB PCIe)"),
        ("NVIDIA RTX A1000", ["A100", "A10"], None),
        ("NVIDIA RTX A6000", ["RTX 6000", "A6000 (48 GB)"], "A6000 (48 GB)"),
        ("NVIDIA RTX 6000 Ada Generation", ["RTX 6000", "RTX 6000Ada"], "RTX 6000Ada"),
        ("Quadro RTX 6000", ["RTX A6000", "Q RTX 6000"], "Q RTX 6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", ["RTX PRO 6000 WS", "RTX PRO 6000 S"], "RTX PRO 6000 S"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", ["RTX PRO 6000 WK", "RTX PRO 6000 MaxQ"], "RTX PRO 6000 MaxQ"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb", ["RTX PRO 6000 S"], None),
        ("NVIDIA A100-SXM4-80GB", ["A100", "A100 PCIE"], "A100"),
        ("NVIDIA A100-SXM4-80GB", ["A100", "A100 SXM", "A100 40GB"], "A100 SXM"),
        ("NVIDIA A100 80GB PCIe", ["A100 PCIE", "A100 (80 GB PCIe)", "A100 80GB"], "A100 (80 GB PCIe)"),
        ("NVIDIA H100 80GB HBM3", ["H100", "H100 PCIE", "H100 SXM"], "H100 SXM"),
        ("NVIDIA H100 NVL", ["H100", "H100 SXM"], "H100"),
        ("NVIDIA GH200 480GB", ["H200"], None),
        ("NVIDIA GH200 480GB", ["H200", "GH200", "GH200 120GB"], "GH200"),
        ("NVIDIA GH200 480GB", ["GH200", "gh200-480gb"], "gh200-480gb"),
        ("NVIDIA GH200 120GB", ["GH200 (96 GB)"], "GH200 (96 GB)"),
        ("NVIDIA GH200 144G HBM3e", ["GH200 480GB", "GH200 SXM"], "GH200 SXM"),
        ("NVIDIA H200 NVL", ["H200"], None),
        ("NVIDIA H200", ["H200 SXM"], "H200 SXM"),
        ("Tesla V100-SXM2-32GB", ["Tesla V100 (16 GB)", "V100"], "V100"),
        ("Tesla T4", ["T400", "t4"], "t4"),
    ],
)  # fmt: skip
def test_gpu_names_match_whole_and_the_most_specific_wins(gpu, keys, winner):
    assert best_key(keys, gpu) == winner
    assert best_key(reversed(keys), gpu) == winner
