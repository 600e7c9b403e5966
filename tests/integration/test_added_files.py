"""Going back to a revision that does not ship a file which other revisions have written."""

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


def roll_out(ctl, host, version, *files, command=("restart", "--outdated"), crashes=False, **keys):
    release(ctl, version, CRASH if crashes else "")
    ctl.write(host, encode=app(per_gpu=1, settle=0.8 if crashes else 0.2, files=["app.py", *files], **keys))
    ctl(*command, status=int(crashes))


def test_a_failed_rollout_leaves_a_file_that_was_sent_many_revisions_ago(lab, ctl):
    host = lab.add()
    (ctl.folder / "weights").write_text("sent once")
    roll_out(ctl, host, "1", "weights", command=["top-up"])
    for version in "2345":
        roll_out(ctl, host, version)
    roll_out(ctl, host, "bad", crashes=True)
    assert host.path("/srv/app/weights").read_text() == "sent once"
    (ctl.folder / "weights").write_text("changed")
    roll_out(ctl, host, "also bad", "weights", crashes=True)
    ctl("rollback")
    assert versions(host) == {"4": 1} and host.path("/srv/app/weights").read_text() == "sent once"


def test_a_failed_rollout_leaves_a_file_that_came_with_a_bad_revision_and_served_a_good_one(lab, ctl):
    host = lab.add()
    (ctl.folder / "weights").write_text("sent once")
    roll_out(ctl, host, "1", command=["top-up"])
    roll_out(ctl, host, "bad", "weights", command=["restart", "--outdated", "--no-rollback"], crashes=True)
    roll_out(ctl, host, "2", "weights")
    roll_out(ctl, host, "3")
    roll_out(ctl, host, "also bad", crashes=True)
    assert versions(host) == {"3": 1} and host.path("/srv/app/weights").read_text() == "sent once"


def test_a_persons_file_is_not_taken_for_fleetctls_because_a_setup_changed_its_mode(lab, ctl):
    host = lab.add()
    config, setup = host.path("/srv/app/config"), "chmod -R go-w ."
    (ctl.folder / "config").write_text("shipped")
    roll_out(ctl, host, "0", command=["top-up"])
    roll_out(ctl, host, "1")
    roll_out(ctl, host, "bad", "config", crashes=True)
    assert not config.exists()
    config.write_text("by hand")
    roll_out(ctl, host, "1", command=["restart", "--all"], setup=setup)
    roll_out(ctl, host, "also bad", "config", crashes=True, setup=setup)
    assert config.read_text() == "by hand"
    ctl("rollback")
    assert versions(host) == {"0": 1} and config.read_text() == "by hand"


def test_failed_rollouts_do_not_make_the_host_forget_that_a_file_was_added(lab, ctl):
    host = lab.add()
    roll_out(ctl, host, "0", command=["top-up"])
    for content in range(6):
        (ctl.folder / "plugin").write_text(str(content))
        roll_out(ctl, host, str(content + 1), "plugin", crashes=content > 0)
    assert host.path("/srv/app/plugin").read_text() == "0"
    ctl("rollback")
    assert versions(host) == {"0": 1} and not host.path("/srv/app/plugin").exists()


def test_a_file_stays_beside_a_revision_that_was_rolled_out_again_after_it_came(lab, ctl):
    host = lab.add()
    (ctl.folder / "weights").write_text("1")
    roll_out(ctl, host, "old", command=["top-up"])
    roll_out(ctl, host, "new", "weights")
    roll_out(ctl, host, "old")
    (ctl.folder / "weights").write_text("2")
    for version, files in (("3", []), ("4", []), ("5", ["weights"])):
        roll_out(ctl, host, version, *files)
        ctl("rollback")
    assert versions(host) == {"old": 1} and host.path("/srv/app/weights").read_text() == "1"


def test_a_file_that_a_failing_setup_edited_does_not_come_back(lab, ctl):
    host = lab.add()
    roll_out(ctl, host, "0", command=["top-up"])
    (ctl.folder / "plugin").write_text("bad")
    debugging = ["restart", "--outdated", "--no-rollback"]
    roll_out(ctl, host, "1", "plugin", command=debugging, crashes=True, setup="echo built >>plugin; false")
    (ctl.folder / "plugin").write_text("corrected")
    roll_out(ctl, host, "2", "plugin")
    ctl("rollback")
    assert versions(host) == {"0": 1} and not host.path("/srv/app/plugin").exists()


def test_switching_between_two_revisions_does_not_make_the_host_forget_that_a_file_was_added(lab, ctl):
    host = lab.add()
    roll_out(ctl, host, "0", command=["top-up"])
    for version in "ababab":
        (ctl.folder / "plugin").write_text(version)
        roll_out(ctl, host, version, "plugin")
    ctl("rollback")
    assert host.path("/srv/app/plugin").read_text() == "a"
    ctl("rollback")
    assert versions(host) == {"0": 1} and not host.path("/srv/app/plugin").exists()


def test_an_added_file_stays_while_another_pools_good_revision_ships_it(lab, ctl):
    host = lab.add()
    release(ctl, "1")
    release(ctl, "1", name="other.py")
    for name in ("shared", "own"):
        (ctl.folder / name).write_text(name)
    keys = {"per_gpu": 1, "settle": 0.2}
    ctl.write(host, pools={"encode": app(**keys), "other": app("other.py", **keys)})
    ctl("top-up")
    encode = app(files=["app.py", "shared", "own"], **keys)
    for files in (["other.py"], ["other.py", "shared"]):
        ctl.write(host, pools={"encode": encode, "other": app("other.py", files=files, **keys)})
        ctl("restart", "--outdated")
    ctl("rollback", "--pool", "encode")
    assert host.path("/srv/app/shared").exists() and not host.path("/srv/app/own").exists()
