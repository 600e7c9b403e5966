"""Going back to a revision that lacked a file, after several later revisions have written it."""

import pytest

from tests.releases import CRASH, app, release, versions


@pytest.mark.parametrize("second", ["crashes", "is rolled back"])
def test_rollback_brings_back_the_program_that_was_copied_by_hand(lab, ctl, second):
    host = lab.add()
    release(ctl, "by hand")
    host.path("/srv/app/app.py").write_text((ctl.folder / "app.py").read_text())
    ctl.write(host, encode=app(per_gpu=1, files=[], settle=0.4))
    ctl("top-up")
    ctl.write(host, encode=app(per_gpu=1, settle=0.4))
    release(ctl, "1")
    ctl("restart", "--outdated")
    if second == "crashes":
        release(ctl, "2", CRASH)
        ctl.write(host, encode=app(per_gpu=1))
        ctl("restart", "--outdated", status=1)
    else:
        release(ctl, "2")
        ctl("restart", "--outdated")
        ctl("rollback")
    assert versions(host) == {"1": 1}
    ctl("clean")
    ctl("rollback")
    assert versions(host) == {"by hand": 1}


@pytest.mark.parametrize(
    "setup", [{}, {"setup": "[ ! -e plugin ] || echo ' built' >>plugin"}], ids=["as sent", "edited"]
)
def test_rollback_removes_a_file_that_one_revision_added_and_the_next_changed(lab, ctl, setup):
    host = lab.add()
    plugin = host.path("/srv/app/plugin")
    release(ctl, "same")
    ctl.write(host, encode=app(per_gpu=1, settle=0.2, **setup))
    ctl("top-up")
    ctl.write(host, encode=app(per_gpu=1, settle=0.2, files=["app.py", "plugin"], **setup))
    for content in "12":
        (ctl.folder / "plugin").write_text(content)
        ctl("restart", "--outdated")
    ctl("rollback")
    assert plugin.read_text().split()[0] == "1"
    ctl("rollback")
    assert not plugin.exists()


def test_a_file_that_a_revision_only_inherited_goes_back_to_what_that_revision_found(lab, ctl):
    host = lab.add()
    release(ctl, "same")
    for command, content in (("top-up", "1"), ("restart", None), ("restart", "2"), ("restart", "3")):
        (ctl.folder / "plugin").write_text(content or "not sent")
        ctl.write(host, encode=app(per_gpu=1, settle=0.2, files=["app.py", "plugin"] if content else ["app.py"]))
        ctl(command, *(["--outdated"] if command == "restart" else []))
    ctl("rollback")
    ctl("rollback")
    assert host.path("/srv/app/plugin").read_text() == "1"
