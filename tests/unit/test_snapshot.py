"""Which files `submit` freezes."""

import os
from pathlib import Path

import pytest

from fleetctl.errors import UsageError
from fleetctl.inventory.job import Job
from fleetctl.inventory.job_outputs import CollectRule
from fleetctl.remote import secret_files, snapshot
from fleetctl.session.output_places import output_places
from fleetctl.store import digests
from tests.unit.test_manifest import git, write

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nmade up\n"


def taken(folder=".", private=()):
    notes = []
    return [file.name for file in snapshot.take(Path(folder), private, notes.append)], notes


def test_it_is_what_git_tracks_or_would_add(home):
    assert taken() == ([], [])
    write({home / ".gitconfig": "[core]\n\texcludesFile = ~/ignored\n", home / "ignored": "*.swp\n"})
    write({".gitignore": "*.log\n", "top.py": ""} | dict.fromkeys(["a/b.py", "a/b.swp", "a/c.log", "a/d/e.log"], ""))
    assert taken() == ([".gitignore", "a/b.py", "top.py"], [])
    listed = git("git init -q; git add -f a/d; cd a; git ls-files -co --exclude-standard").split()
    assert taken("a") == (sorted(listed), []) == (["b.py", "d/e.log"], [])
    git("git -c user.name=a -c user.email=a@b commit -qm a; git worktree add -q ../w; git config core.excludesFile own")
    write({".git/info/exclude": "token\n", "../w/own": "mine\nown\n", "../w/token": "", "../w/mine": ""})
    assert taken("../w")[0] == git("cd ../w; git ls-files -co --exclude-standard").split() == ["a/d/e.log"]


@pytest.mark.parametrize(
    ("rule", "left_out"),
    [
        (("out/", None), "out/0/a.pt out/7/a.pt"),
        (("out/{seed}", None), "out/0/a.pt"),
        (("{seed:02d}.json", None), "01.json"),
        (("*.json", None), "01.json config.json"),
        (("**/*.pt", None), "b.pt out/0/a.pt out/7/a.pt"),
        (("out/{task}/*.pt", "./kept/{job}/"), "kept/lr/a out/0/a.pt"),
        (("~/out", "{folder}/kept/{run}"), "kept/lr-12/a"),
        (("{host}", "."), "big/a"),
        (("*", None), ""),
    ],
)
def test_the_job_s_own_outputs_are_left_out_and_nothing_else(rule, left_out):
    names = [
        "01.json",
        "config.json",
        "conf/a.json",
        "b.pt",
        "big/a",
        "out/.gitkeep",
        "out/0/a.pt",
        "out/7/a.pt",
        "kept/lr/a",
        "kept/lr-12/a",
    ]
    write(dict.fromkeys([*names, ".fleetctl-0123abcd"], ""))
    rule = CollectRule(remote=rule[0], folder=rule[1] and rule[1].replace("{folder}", os.getcwd()))
    job = Job(name="lr", command="", each={"seed": ("0", "1")}, collect=(rule,), constants={"job": "lr"})
    sent = snapshot.take(Path(), (), lambda _: None, output_places(job, os.getcwd(), ["big", "small"]))
    assert [file.name for file in sent] == sorted(set(names) - set(left_out.split()))


@pytest.mark.parametrize("pattern", ["scratch/", "/scratch/*", "scratch/**", "*"])
def test_a_folder_that_is_ignored_as_a_whole_keeps_the_other_patterns(pattern):
    write({".gitignore": f"*.ckpt\n{pattern}\n"} | dict.fromkeys(["scratch/x/a.py", "scratch/x/b.ckpt"], ""))
    git("git init -q")
    for folder, name in (("scratch", "x/a.py"), ("scratch/x", "a.py")):
        names, (note,) = taken(folder)
        assert names == [name] and "as a whole" in note


def test_secrets_are_named_and_left_out_with_environments_and_caches(monkeypatch, home):
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("state"))
    secrets = dict.fromkeys([".env", "a/.env.local", "prod.env", ".netrc", ".pypirc", ".aws/config", "hosts.yaml"], "")
    secrets |= {"deploy": KEY, "both.pem": f"-----BEGIN CERTIFICATE-----\n{KEY}"}
    secrets |= {"p-12.json": '{"type": "service_account", "private_key": "made up"}'}
    code = {
        ".env.example": "",
        "ca.pem": "-----BEGIN CERTIFICATE-----",
        "env/grid.py": "",
        "secrets.py": f"K = {KEY!r}",
    }
    others = ["v/pyvenv.cfg", "v/lib/a.py", "c/conda-meta/a", "t/CACHEDIR.TAG", ".cache/a", "state/fleetctl/a"]
    write(secrets | code | dict.fromkeys([*others, home / ".netrc", home / ".kube/config"], ""))
    os.symlink(home / ".kube", "cluster")
    os.symlink(home / ".netrc", "link")
    names, (note,) = taken(private=[Path("hosts.yaml")])
    assert names == sorted(code)
    assert f": {', '.join(sorted([*secrets, 'link', 'cluster/config']))}. " in note and "`secrets`" in note


def test_too_much_is_refused_before_anything_is_read(monkeypatch):
    monkeypatch.setattr(snapshot, "hashed", pytest.fail)
    monkeypatch.setattr(snapshot, "holding_keys", pytest.fail)
    write({"a.py": "1", "data/1": "", "data/2": "", "data/3": "", "model.pt": ""})
    os.truncate("model.pt", 3 * 10**9)
    with pytest.raises(
        UsageError, match=r"(?s)at most 200 MB.* model.pt \(3.0 GB\), a.py \(1 byte\).*gitignore.*workdir"
    ):
        taken()
    monkeypatch.setattr(snapshot, "MAX_FILES", 3)
    with pytest.raises(UsageError, match="more than the 3 files that submit sends, most of them in data/"):
        taken()


def test_the_home_and_what_holds_it_are_refused(home):
    for folder in (home, home.parent, "/"):
        with pytest.raises(UsageError, match="your home folder"):
            taken(folder)


def test_an_unchanged_file_is_not_read_again(monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_S", -60)
    write({"a.py": "1", "b.py": "2"})
    before = snapshot.take(Path.cwd(), (), pytest.fail)
    write({"b.py": "33"})
    read = []
    monkeypatch.setattr("fleetctl.agent.transfer.file_digest", lambda path: read.append(path) or "new")
    monkeypatch.setattr(secret_files, "_verdict", lambda path: read.append(path) or "")
    after = snapshot.take(Path.cwd(), (), pytest.fail)
    assert after[0] == before[0] and after[1].digest == "new"
    assert read == [os.path.abspath("b.py")] * 2
