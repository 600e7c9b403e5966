"""A rollout that fails, over workers that release 0.1.0 started and whose definition nobody has stored."""

from tests.driver import codes
from tests.releases import CRASH, app, release, versions


def test_their_files_are_put_back_and_their_command_cannot_be(lab, ctl, old):
    hosts = lab.add_many(["nc-001", "nc-002", "nc-003"])
    release(ctl, "good")
    ctl.write(*hosts, encode=app())
    old("top-up")
    release(ctl, "bad", CRASH)
    ctl("restart", "--outdated", "nc-001", status=1)
    hosts[1].reboot()
    ctl("rebalance")
    assert versions(*hosts) == {"good": 6}

    ctl.write(hosts[2], encode=app(command="python3 app.py --changed"))
    report = ctl.json("restart", "--outdated", status=1)
    assert ("nc-003", "no_good_revision") in codes(report)
    assert "did not store their command" in report["errors"][-1]["message"]
    assert "'good'" in hosts[2].path("/srv/app/app.py").read_text()
