"""`clean` on real hosts: what goes, what stays, and that workers and jobs carry on afterwards."""

import asyncio
import os
import time

from fleetctl import Fleet, files
from tests.driver import acted, codes, states, task_states
from tests.lab import until
from tests.releases import CRASH, app, release, versions


def age(*folders):
    """Make every file an hour old, except the frozen ones, whose mtime is fixed already."""
    for path in (path for folder in folders for path in folder.rglob("*") if "objects" not in path.parts):
        os.utime(path, (time.time() - 3600,) * 2, follow_symlinks=False)


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


def logs(host):
    return sorted(path.name.rpartition("+")[0] or path.name for path in host.state("logs/*"))


def frozen():
    return sorted(data.decode() for data in contents(files.state_folder() / "revisions/objects").values())


def clean(ctl, *hosts, **options):
    async def run():
        async with Fleet(ctl.folder / "inventory.yaml") as fleet:
            return await fleet.clean(*hosts, older_than=0.01, **options)

    return asyncio.run(run())


def test_rebalance_and_rollback_are_right_after_a_clean(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=app(per_gpu=2, setup="echo ran >>setups", settle=0.5))
    for version, body, command in (("v1", "", ["top-up"]), ("v2", "", ["restart", "--outdated"])):
        release(ctl, version, body)
        ctl(*command)
    release(ctl, "bad", CRASH.replace("0.1", "0"))
    ctl("restart", "--outdated", status=1)
    ctl("stop", "nc-048b")
    (folder,) = (path.parent for path in host.state("logs"))
    host.run("mkdir /srv/mine; echo mine >/srv/mine/a.log")
    (folder / "logs/link.log").symlink_to("/srv/mine/a.log")
    for name in ("gone.log", "gone.log.1", "notes.txt", "nc-048a.log.1"):
        (folder / "logs" / name).write_text("x" * 100)
    for name in ("definitions/encode+0123.json", f"overwritten/contents/{'0' * 32}"):
        (folder / name).write_text("left by a killed command")
    # Another machine that shares the home has a folder beside this one.
    (neighbour := folder.with_name("other-machine") / "logs/gone.log").parent.mkdir(parents=True)
    neighbour.write_text("theirs")
    assert ctl("clean", "--quiet").output == ""
    age(folder.parent, files.state_folder())

    before = {path: data for path, data in contents(folder, files.state_folder()).items() if "locks" not in path.parts}
    foreseen = clean(ctl, dry_run=True)
    assert all(path.read_bytes() == data for path, data in before.items())
    report = ctl.json("clean", "--older-than", "1s")
    removed = {path for path in before if not path.exists()}
    assert sorted(path.name for path in removed) == [
        *("0" * 32, "encode+0123.json"),
        *("gone.log", "gone.log.1", "nc-048b.log", "nc-048b.marks"),
    ]
    assert "this log is gone" in ctl("logs", "nc-048b").stdout
    assert report["freed_bytes"] == foreseen.freed_bytes == sum(len(before[path]) for path in removed)
    assert neighbour.exists() and host.path("/srv/mine/a.log").exists() and (folder / "logs/link.log").is_symlink()

    setups = host.path("/srv/app/setups").read_text()
    host.reboot()
    report = ctl.json("rebalance")
    assert (acted(report, "start"), states(report)["nc-048b"], versions(host)) == (["nc-048a"], "stopped", {"v2": 1})
    assert host.path("/srv/app/setups").read_text() == setups
    ctl("rollback")
    assert versions(host) == {"v1": 1}

    (folder,) = (path.parent for path in host.state("logs"))
    (folder / "logs/gone.log").write_text("x")
    age(folder / "logs")
    (folder / "workers/nc-048b.json").write_text("{")
    report = clean(ctl).to_dict()
    assert (codes(report), report["hosts"][0]["freed_bytes"]) == ([("nc-048", "bad_record")], None)
    assert (folder / "logs/gone.log").exists()


def test_jobs_go_on_after_a_clean(lab, ctl):
    host = lab.add()
    scripts = {
        "done": "head -c 100000 /dev/urandom >out$1",
        "failed": "[ -e ~/go ]",
        "open": "until [ -e ~/go ]; do sleep 0.05; done",
    }
    for name, script in scripts.items():
        (ctl.folder / f"{name}.sh").write_text(script)

    def write(rows):
        keys = {"workdir": "runs/{run}", "each": {"n": rows}}
        ctl.write(
            host, jobs={name: {"command": f"sh {name}.sh {{n}}", "files": [f"{name}.sh"], **keys} for name in scripts}
        )

    write([0])
    ctl("run", "done")
    ctl("run", "failed", status=1)
    controller = ctl.start("run", "open")
    until(lambda: any("open.sh" in process.argv for process in host.processes()))
    age(*host.state("logs"), files.state_folder())
    # Another controller, which has a state folder of its own, knows nothing of these jobs.
    elsewhere = {"XDG_STATE_HOME": str(ctl.folder.parent / "other-state")}
    assert "Freed" in ctl("clean", "--older-than", "1s", env=elsewhere).stdout
    assert logs(host) == ["tasks+open.0"]
    controller.kill()
    controller.wait()
    host.run("touch ~/go")
    until(lambda: not host.keepers())
    age(*host.state("logs"), *host.state("tasks"))
    report = clean(ctl)
    assert report.ok and frozen() == [scripts["failed"], scripts["open"]]
    assert logs(host) == ["tasks+open.0"] and len(host.state("tasks/*")) == 1
    sizes = {path.split("/")[-1].split("-")[0]: size for path, size in report.hosts[0].job_folders.items()}
    assert sizes.keys() == scripts.keys() and 100_000 <= sizes["done"] < 150_000

    assert [job["state"] for job in ctl.json("jobs")["jobs"]] == ["done", "failed", "done"]
    (task,) = ctl.json("run", "open")["jobs"][0]["tasks"]
    assert (task["state"], task["attempts"]) == ("done", 1)
    assert task_states(ctl.json("retry", "failed")) == ["done"]
    write([0, 1])
    (ctl.folder / "done.sh").write_text("edited")
    assert "retry done" in ctl.json("run", "done", status=1)["errors"][0]["fix"]
    (ctl.folder / "done.sh").write_text(scripts["done"])
    assert [task["attempts"] for task in ctl.json("run", "done")["jobs"][0]["tasks"]] == [1, 1]
    assert host.run("cd ~/runs/done-*; ls").split() == ["done.sh", "out0", "out1"]
