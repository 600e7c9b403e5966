"""Shipped files that are replaced on a host, and what `setup` and Python have made of them."""

import os
import subprocess
import sys
from types import SimpleNamespace

from fleetctl.agent.transfer import Receiver, file_digest, read_chunks
from tests.driver import steps
from tests.releases import CRASH, app, release, versions

EDITS = "echo +edit >>config; echo ran >>setups"


def read(host, *names):
    return [host.path(f"/srv/app/{name}").read_text().split() for name in names]


def test_a_pool_keeps_the_edit_of_its_setup_and_is_put_back_over_it(lab, ctl):
    host = lab.add()
    release(ctl, "good")
    (ctl.folder / "config").write_text("shipped")
    ctl.write(host, encode=app(per_gpu=1, files=["app.py", "config"], setup=EDITS))
    ctl("top-up")
    ctl("stop", "--all")
    assert steps(ctl.json("top-up", "--dry-run"), "copy") == []
    ctl("top-up")
    assert read(host, "config", "setups") == [["shipped+edit"], ["ran"]]

    release(ctl, "bad", CRASH)
    assert "previous revision was put back" in ctl("restart", "--outdated", status=1).output
    assert versions(host) == {"good": 1}
    assert read(host, "config", "setups") == [["shipped+edit"], ["ran"] * 3]

    release(ctl, "good")
    host.path("/srv/app/config").unlink()
    assert len(steps(ctl.json("restart", "--all", "--dry-run"), "setup")) == 1
    ctl("restart", "--all")
    assert read(host, "config", "setups") == [["shipped+edit"], ["ran"] * 4]


def test_a_job_keeps_the_edit_of_its_setup_and_is_set_up_again_after_another_job(lab, ctl):
    host = lab.add()
    (ctl.folder / "config").write_text("a")
    shared = {"files": ["config"], "workdir": "/srv/app"}
    jobs = {"a": {"command": "cat config >>seen", "setup": EDITS, **shared}, "b": {"command": "true", **shared}}
    ctl.write(host, jobs=jobs)
    assert ctl.json("run", "a")["notes"] == []
    ctl("retry", "a", "0")
    assert read(host, "seen", "setups") == [["a+edit"] * 2, ["ran"]]
    (ctl.folder / "config").write_text("b")
    ctl("run", "b")
    (ctl.folder / "config").write_text("a")
    ctl("retry", "a", "0")
    assert read(host, "seen", "setups") == [["a+edit"] * 3, ["ran"] * 2]


def test_a_setup_may_use_up_a_shipped_file(lab, ctl):
    host = lab.add()
    (ctl.folder / "config").write_text("a")
    keys = {"files": ["config"], "workdir": "/srv/app", "setup": "mv config moved; echo ran >>setups"}
    ctl.write(host, jobs={"j": {"command": "cat moved >>seen", "shards": 2, **keys}})
    ctl("run", "j")
    assert read(host, "seen", "setups") == [["aa"], ["ran"]]


def test_python_does_not_run_the_bytecode_of_a_file_that_was_replaced_in_the_same_second(tmp_path):
    link = SimpleNamespace(pause=lambda _: None)
    receiver, module = Receiver(link, lambda *_: None), tmp_path / "settings.py"
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    for number in "1212":
        (tmp_path / "source").write_text(f"print({number})")
        data, digest = next(read_chunks(tmp_path / "source", 8)), file_digest(tmp_path / "source")
        receiver.put(str(module), {"name": module.name, "mode": 0o644, "data": data, "first": True, "digest": digest})
        command = [sys.executable, "-S", "-c", "import settings"]
        assert subprocess.check_output(command, cwd=tmp_path, env=environ, text=True) == f"{number}\n"
