"""files, setup and restart."""

import subprocess

from tests.driver import acted, codes, pool, states, steps
from tests.lab import RIG, until


def pids(*hosts):
    return {worker.option("--worker-id"): worker.pid for host in hosts for worker in host.workers()}


def outdated(report):
    return [worker["name"] for host in report["hosts"] for worker in host["workers"] if worker["outdated"]]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_bare_host_gets_its_files_and_setup_and_later_only_what_differs(lab, ctl):
    host = lab.add()
    ignored = {"src/a.log": "", "src/.git/HEAD": "", "src/build/x": "", "src/__pycache__/a.pyc": "", "src/sub/no": ""}
    kept = {
        "worker.py": (RIG / "worker.py").read_text(),
        "src/a b.py": "1",
        "src/keep.log": "",
        "src/big": "x" * 3_000_000,
    }
    rules = {".gitignore": "*.log\n!keep.log\nbuild/\n", "src/sub/.gitignore": "no\n"}
    write(ctl.folder, ignored | kept | rules | {"src/run.sh": "echo set up >>setups"})
    (ctl.folder / "src/run.sh").chmod(0o755)
    ctl.write(host, encode=pool(workdir="/srv/new", files=["worker.py", "src/"], setup="src/run.sh"))
    assert [step["action"] for step in ctl.json("rebalance", "--dry-run")["hosts"][0]["steps"]] == [
        "copy",
        "setup",
        "start",
        "start",
    ]
    there = host.path("/srv/new")
    assert not there.exists()
    assert acted(ctl.json("rebalance"), "start") == ["nc-048a", "nc-048b"]

    def inodes():
        return {str(path.relative_to(there)): path.stat().st_ino for path in there.rglob("*") if path.is_file()}

    before = inodes()
    assert before.keys() == {*kept, "src/run.sh", "src/sub/.gitignore", "setups"}
    assert all((there / name).read_text() == text for name, text in kept.items())
    ctl("restart", "nc-048a")
    assert (inodes(), (there / "setups").read_text()) == (before, "set up\n")

    write(ctl.folder, {"src/a b.py": "2", "src/a.log": "noise"})
    # Running workers keep their files until someone rolls the change out.
    assert outdated(ctl.json("rebalance")) == ["nc-048a", "nc-048b"]
    assert "outdated" in ctl("ps").stdout and inodes() == before
    report = ctl.json("restart", "--outdated")
    assert (outdated(report), [step["reason"] for step in steps(report, "copy")]) == ([], ["1 file: src/a b.py"])
    assert [name for name, inode in inodes().items() if before.get(name) != inode] == ["src/a b.py"]
    assert (there / "setups").read_text() == "set up\n" * 2
    assert ctl.json("restart", "--outdated")["hosts"][0]["steps"] == []


def test_a_failed_setup_shows_its_output_and_holds_only_that_host(lab, ctl):
    good, bad = lab.add_many(["nc-001", "nc-002"])
    ctl.env["TOKEN"] = "FAKE-SECRET"
    good.path("/srv/app/wheel").touch()
    setup = 'echo "fetching with $TOKEN"\nls wheel\necho . >venv'
    ctl.write(good, bad, encode=pool(setup=setup, activate="cat venv", secrets=["TOKEN"]))
    said = ctl("rebalance", status=1).stderr
    assert "the setup of encode exited with status 2" in said and "cannot access 'wheel'" in said
    assert "fetching with ***" in said
    assert (len(good.workers()), bad.workers()) == (2, [])
    bad.path("/srv/app/wheel").touch()
    assert acted(ctl.json("rebalance"), "start") == ["nc-002a", "nc-002b"]


def test_a_setup_runs_once_though_controllers_overlap_and_die(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(setup="echo run >>setups; until [ -e go ]; do sleep 0.05; done"))
    first = ctl.start("top-up")
    until(host.path("/srv/app/setups").exists)
    first.kill()
    until(lambda: not host.agents())
    others = [ctl.start("top-up") for _ in range(2)]
    until(lambda: len(host.agents()) == 2)
    assert host.workers() == []
    host.path("/srv/app/go").touch()
    assert [run.wait() for run in others] == [0, 0]
    assert (len(host.workers()), host.path("/srv/app/setups").read_text()) == (2, "run\n")


def test_a_rollout_of_a_broken_command_halts_at_its_canary_and_puts_it_back(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002", "nc-003"])
    ctl.write(*hosts, encode=pool())
    ctl("top-up")
    before = pids(*hosts)
    ctl.write(*hosts, encode=pool(command="python3 wroker.py", settle=2))
    assert len(acted(ctl.json("restart", "--outdated", "--dry-run"), "stop")) == 6
    assert pids(*hosts) == before
    report = ctl.json("restart", "--outdated", status=1)
    assert codes(report) == [(None, "halted"), ("nc-001", "start_failed")]
    assert "left 5 workers" in report["errors"][0]["message"]
    after = pids(*hosts)
    assert [name for name in before if after[name] != before[name]] == ["nc-001a"]
    ctl.write(*hosts, encode=pool("--fixed 1"))
    assert "Restarted 6 workers" in ctl("restart", "--outdated").stdout
    assert [worker.option("--fixed") for host in hosts for worker in host.workers()] == ["1"] * 6


def test_batches_wait_for_the_ready_line(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002"])
    ctl.write(*hosts, encode=pool(per_gpu=3))
    ctl("top-up")
    command = "touch {worker}.new; until [ -e {worker}.go ]; do sleep 0.05; done; echo listening on 1; sleep 1000"
    ctl.write(*hosts, encode=pool(per_gpu=3, command=command, ready="listening on|pid", settle=0))
    rollout = ctl.start("restart", "--all", "--batch", "3")
    begun = []
    for batch in (["nc-001a"], ["nc-001b", "nc-002a", "nc-002b"], ["nc-001c", "nc-002c"]):
        begun = sorted(begun + batch)
        until(
            lambda begun=begun: (
                sorted(path.stem for host in hosts for path in host.path("/srv/app").glob("*.new")) == begun
            )
        )
        assert len(outdated(ctl.json("ps"))) == 6 - len(begun)
        for name in batch:
            hosts[int(name[5]) - 1].path(f"/srv/app/{name}.go").touch()
    assert rollout.wait() == 0


def test_a_controller_killed_in_a_rollout_is_made_good_by_the_next_rebalance(lab, ctl):
    host = lab.add()
    slow = "trap 'touch ending; until [ -e go ]; do sleep 0.05; done; exit' TERM; while :; do sleep 1; done"
    ctl.write(host, encode=pool(command=slow))
    ctl("top-up")
    ctl.write(host, encode=pool())
    rollout = ctl.start("restart", "--outdated")
    until(host.path("/srv/app/ending").exists)
    rollout.kill()
    host.path("/srv/app/go").touch()
    report = ctl.json("rebalance")
    assert (acted(report, "start"), outdated(report)) == (["nc-048a"], ["nc-048b"])
    assert set(states(report).values()) == {"running"}


def test_nothing_is_stopped_that_could_not_be_replaced(lab, ctl):
    host = lab.add()
    host.by_hand("python3 worker.py --worker-id nc-048")
    until(host.workers)
    ctl.write(host, encode=pool("--vram 8000", per_gpu=3, vram=8000))
    ctl("top-up")
    before = pids(host)
    for keys, code in (
        ({"secrets": ["MISSING"]}, "secret_missing"),
        ({"setup": "false"}, "setup_failed"),
        ({"files": ["gone"]}, "files"),
        ({"vram": 20000}, "no_room"),
    ):
        ctl.write(host, encode=pool("--vram 8000", per_gpu=3, **keys))
        assert codes(ctl.json("restart", "nc-048b", status=1)) == [("nc-048", code)]
    ctl.write(host, encode=pool("--vram 8000", per_gpu=3, vram=8000))
    ctl("drain", "nc-048")
    assert "drained" in ctl("restart", "--all").stdout
    assert pids(host) == before
    ctl("undrain", "nc-048")
    assert acted(ctl.json("restart", "--all"), "start") == ["nc-048b", "nc-048c"]
    assert pids(host)["nc-048"] == before["nc-048"]
    ctl("restart", "nc-048a")
    assert sorted(pids(host)) == ["nc-048a", "nc-048b", "nc-048c"]


def test_what_is_sent_is_what_git_would_not_ignore(lab, ctl):
    host = lab.add()
    names = [
        "a",
        "top.txt",
        "d/top.txt",
        "d/e/x.tmp",
        "d/e/y.tmp",
        "doc/x/y/z.pdf",
        "out/keep",
        "d/out",
        "#x",
        "d/sp ace",
    ]
    rules = {".gitignore": "/top.txt\n*.tmp\ndoc/**/*.pdf\nout/\n!out/keep\n\\#x\n", "d/e/.gitignore": "!y.tmp\r\n"}
    write(ctl.folder / "repo", dict.fromkeys(names, "x") | rules)
    subprocess.run(["git", "init", "-q", ctl.folder / "repo"], check=True)
    listed = subprocess.check_output(
        ["git", "ls-files", "-oz", "--exclude-standard"], cwd=ctl.folder / "repo", text=True
    )
    ctl.write(host)
    assert sorted(ctl.json("push", "repo", "/srv/copy")["results"][0]["files"]) == sorted(listed.split("\0")[:-1])


def test_a_folder_leaves_the_ssh_key_behind_and_takes_a_name_that_is_no_text(lab, ctl):
    host = lab.add()
    (ctl.folder / "key").write_bytes(lab.key.read_bytes())
    (ctl.folder / "caf\udce9.txt").touch()
    ctl.write(host, ssh={"key": "key"}, encode=pool(files=["."]))
    assert [step["reason"] for step in steps(ctl.json("top-up"), "copy")] == ["1 file: caf?.txt"]
    assert sorted(path.name for path in host.path("/srv/app").iterdir()) == ["caf\udce9.txt", "worker.py"]
