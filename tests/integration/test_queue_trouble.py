"""The queue when something around it changes or fails: secrets, the inventory, a host, the job store."""

import contextlib
import sqlite3

from fleetctl import files
from tests.driver import codes, job_of, kill_schedulers, task_states
from tests.integration.test_queue import GATED, by_name, starts
from tests.lab import RTX_4090, until
from tests.lab.provider import KEY, vast_row

WITH_TOKEN = {"queue": {"defaults": {"secrets": ["TOKEN"]}}, "secret_stores": ["env"]}


def waiting_for(ctl, name):
    return " ".join(job_of(ctl.json("jobs", name))["waiting_for"])


def test_a_missing_secret_loses_nothing_and_retry_brings_a_corrected_one(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 2)
    ctl.write(host, **WITH_TOKEN)
    bad, good = ({"TOKEN": f"FAKE-SECRET-{word}"} for word in ("bad", "good"))
    line = f'if [ {{n}} = 0 ]; then test "${{TOKEN#*-*-}}" = good; else {GATED}; fi && mkdir -p out && touch out/{{n}}'
    ctl("submit", "--name", "lr", "--each", "n=0..1", "--collect", "out", "--", line, env=bad)
    ctl("submit", "--name", "eval", "--after", "lr", "--", "true", env=good)
    until(lambda: task_states(ctl.json("jobs", "lr")) == ["failed", "running"])
    ctl("retry", "lr", env=good)
    until(lambda: task_states(ctl.json("jobs", "lr")) == ["done", "running"])
    ctl("handoff", env=good)
    host.run("touch /tmp/go")
    assert codes(ctl.json("wait", status=1)) == [(None, "secret_missing")]
    assert (ctl.folder / "out/1").exists() and "TOKEN was not found" in waiting_for(ctl, "eval")
    assert set(by_name(ctl.json("wait", env=good))) == {"eval"}


def test_a_cancel_on_a_silent_host_stands(lab, ctl):
    host = lab.add()
    ctl.write(host)
    ctl("submit", "--name", "a", "--", GATED)
    ctl("submit", "--name", "b", "--after", "a", "--", "true")
    until(lambda: starts(host))
    host.halt()
    ctl("cancel", "a", status=1)
    assert "because a was cancelled" in ctl("wait", "b", status=1).stderr
    host.boot()
    host.run("rm -f /tmp/starts; touch /tmp/go")
    assert (None, "cancelled") in codes(ctl.json("wait", "a", status=1)) and not starts(host)


def test_wait_with_no_name_misses_no_failure_and_no_unfinished_job(lab, ctl):
    host = lab.add()
    ctl.write(host, jobs={"j": {"command": f"{GATED}; false", "shards": 2}})
    ctl("submit", "--name", "early", "--", "false")
    until(lambda: not job_of(ctl.json("jobs"))["queued"])
    assert codes(ctl.json("wait", status=1)) == [("nc-048", "task_failed")]
    assert "No job" in ctl("wait").stdout
    run = ctl.start("run", "j")
    until(lambda: starts(host))
    run.kill()
    run.wait()
    assert "j is unfinished" in ctl("wait", status=1).stderr
    host.run("touch /tmp/go")
    assert task_states(ctl.json("wait", "j", status=1)) == ["failed"] * 2
    ctl("jobs", "--forget", "j")
    assert task_states(ctl.json("run", "j", status=1)) == ["failed"] * 2


def test_edits_to_the_inventory_drop_no_job_that_was_accepted(lab, ctl):
    a, b = lab.add("a", gpus=[RTX_4090] * 2), lab.add("b")
    ctl.write(a, b, jobs={"x": {"command": GATED, "shards": 3, "hosts": ["a"]}})
    ctl("run", "x", "--detach")
    ctl("submit", "--name", "large", "--gpu-count", "2", "--", "true")
    ctl("submit", "--name", "on-b", "--hosts", "b", "--after", "x", "--", "true")
    ctl.write(a, queue={"max_gpus": 1})
    a.run("touch /tmp/go")
    until(lambda: "max_gpus" in waiting_for(ctl, "large") and "no host" in waiting_for(ctl, "on-b"))
    ctl.write(a, b)
    assert len(ctl.json("wait")["jobs"]) == 3 and len(starts(a)) == 3


def test_the_scheduler_gets_the_key_of_a_source_that_is_added(lab, ctl, provider):
    own, rental = lab.add_many(["own", "nc-049"])
    ctl.write(own, secret_stores=["env"])
    ctl("submit", "--", GATED)
    until(lambda: starts(own))
    provider.rent_vast([vast_row(rental)], lambda row: None)
    ctl.write(own, secret_stores=["env"], sources=[{"type": "vast", "url": provider.url, "name_from": r"nc-\d+"}])
    ctl.env["VAST_API_KEY"] = KEY
    ctl("submit", "--name", "j", "--hosts", "nc-049", "--", "true")
    ctl("wait", "j", "--timeout", "60")


def test_one_jobs_trouble_costs_the_others_nothing(lab, ctl):
    host = lab.add()
    marked = {"workdir": "/srv/app", "after": ["gate"]}
    jobs = {"stale": {"command": "true", "markers": "m", **marked}}
    ctl.write(host, jobs=jobs | {"late": {"command": "mkdir -p n.complete/x", "markers": "n", **marked}})
    ctl("submit", "--name", "gate", "--", GATED)
    for name in ("stale", "late"):
        ctl("run", name, "--detach")
    for name, options in (("damaged", []), ("b", ["--after", "damaged"]), ("other", [])):
        ctl("submit", "--name", name, *options, "--", "true")
    kill_schedulers(files.state_folder())
    with contextlib.closing(sqlite3.connect(files.state_folder() / "jobs.sqlite")) as database, database:
        owner = "SELECT owner FROM jobs WHERE json_extract(CAST(body AS TEXT), '$.label') = 'damaged'"
        database.execute(f"UPDATE tasks SET body = x'00' WHERE owner = ({owner})")
    host.run("mkdir -p /srv/app/m.complete/x; touch /tmp/go")
    ctl("wait", "other")
    assert "Is a directory" in ctl("wait", "stale", status=1).stderr
    assert "marker was not written" in ctl("wait", "late", status=1).stderr


def test_a_job_reads_the_folder_of_the_run_that_it_came_after(lab, ctl):
    host = lab.add()
    ctl.write(host)
    ctl("submit", "--name", "lr", "--", f"echo broken >model; {GATED}; exit 1")
    ctl("submit", "--name", "eval", "--after", "lr", "--", 'grep good "$FLEETCTL_AFTER_FOLDER/model"')
    until(lambda: starts(host))
    for number in range(3):
        ctl("submit", "--name", f"high-{number}", "--priority", "5", "--", GATED)
    ctl("cancel", "high-*", "lr")
    ctl("wait", "eval", status=1)
    assert starts(host) == ["lr.0"]
    ctl("jobs", "--forget", "lr")
    slips = ["--collect", "modle", "--metric", "loss=typo"]
    ctl("submit", "--name", "lr", "--each", "n=0..1", *slips, "--", f"echo good >model; {GATED}")
    ctl("handoff")
    assert "takes back" in ctl("retry", "eval").stderr
    host.run("touch /tmp/go")
    waited = ctl("wait", "lr", "eval", status=1)
    assert "run lr --collect" in waited.stderr and "matched the metric loss" in waited.stdout
    ctl("run", "lr", "--collect", "model")
    assert (ctl.folder / "model").read_text() == "good\n"
    (ctl.folder / ".git").mkdir()
    (ctl.folder / "sub").mkdir()
    ctl.folder /= "sub"
    ctl("retry", "eval")
    ctl("wait", "eval")
