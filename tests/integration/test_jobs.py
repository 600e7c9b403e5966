"""Jobs under faults, edits and other controllers."""

import json
import random
import time

import pytest

from tests.driver import SHORT_TIMEOUT_S, acted, codes, job_of, pool, task_states
from tests.lab import RTX_4090, until
from tests.lab.provider import KEY, vast_row

GATED = "echo {task} >>began; until [ -e go ]; do sleep 0.05; done"


def began(*hosts):
    paths = (host.folder / "root/began" for host in hosts)
    return sorted(word for path in paths if path.exists() for word in path.read_text().split())


def go(*hosts):
    for host in hosts:
        (host.folder / "root/go").touch()


def test_however_often_the_controller_is_killed_every_task_runs_once(lab, ctl, relay):
    hosts = lab.add_many(["nc-001", "nc-002"], gpus=[RTX_4090] * 2)
    # With a round trip, a start can still be on its way when its controller is dead.
    line, chance = relay(*hosts, rtt_s=0.03), random.Random(0)
    job = {
        "command": "echo {task} >>began; sleep 0.1",
        "each": {"n": "1..120"},
        "then": "echo then >>began",
        "markers": "m",
    }
    ctl.write(*(host.entry | {"port": port} for host, port in zip(hosts, line.ports, strict=True)), jobs={"j": job})
    kills = 0
    while True:
        before, run = began(*hosts), ctl.start("run", "j")
        until(lambda before=before, run=run: began(*hosts) != before or run.poll() is not None, 60)
        time.sleep(chance.uniform(0, 0.3))
        if run.poll() is not None:
            break
        run.kill()
        run.wait()
        kills += 1
        if (agents := (host := chance.choice(hosts)).agents()) and chance.random() < 0.3:
            host.kill(*agents)
    assert run.returncode == 0, run.output()
    assert began(*hosts) == sorted([*map(str, range(120)), "then"])
    assert kills >= 5 and {task["attempts"] for task in job_of(ctl.json("jobs"))["tasks"]} == {1}
    assert sum(host.path("/root/m.complete").exists() for host in hosts) == 1


@pytest.mark.heavy
def test_a_silent_hosts_task_is_lost_and_runs_elsewhere_only_when_asked(lab, ctl, relay):
    quiet, other = lab.add_many(["nc-001", "nc-002"])
    line = relay(quiet)

    def write(timeout_s):
        entry = quiet.entry | {"port": line.ports[0], "timeout": timeout_s}
        ctl.write(entry, other, jobs={"j": {"command": GATED, "shards": 2}})

    write(SHORT_TIMEOUT_S)
    run = ctl.start("run", "j")
    until(lambda: len(began(quiet)) == len(began(other)) == 1)
    line.silent = True
    until(lambda: "lost" in task_states(ctl.json("jobs")), 90)
    go(other)
    assert run.wait() == 1 and "fleetctl retry j --lost" in run.output()
    write(1)  # No login to it is meant to succeed now.
    assert sorted(task_states(ctl.json("retry", "j", status=1))) == ["done", "lost"]
    assert len(began(other)) == 1
    assert task_states(ctl.json("retry", "j", "--lost", status=None)) == ["done", "done"]
    assert began(other) == ["0", "1"]
    # The copy that lost the race is stopped once its host is back.
    line.silent = False
    write(60)
    ctl("run", "j")
    assert not quiet.keepers()


def test_a_host_that_comes_back_keeps_its_task_and_a_reboot_runs_it_again(lab, ctl, relay):
    host = lab.add()
    line = relay(host)
    ctl.write(host.entry | {"port": line.ports[0]}, jobs={"j": {"command": GATED}}, notify={"command": "cat >>told"})
    run = ctl.start("run", "j", "--json")
    until(lambda: began(host))
    logins = host.sshd_log().count("Accepted")
    line.cut()
    until(lambda: host.sshd_log().count("Accepted") > logins)
    assert began(host) == ["0"]
    host.halt()
    until(lambda: task_states(ctl.json("jobs")) == ["lost"])
    host.boot()
    until(lambda: began(host) == ["0", "0"])
    go(host)
    assert run.wait() == 0
    assert "nc-048 is back" in (ctl.folder / "told").read_text()
    assert job_of(ctl.json("jobs"))["tasks"][0]["attempts"] == 2


def test_a_lost_task_runs_elsewhere_after_lost_after(lab, ctl):
    gone, other = lab.add_many(["nc-001", "nc-002"])
    ctl.write(gone, other, jobs={"j": {"command": GATED, "shards": 2, "lost_after": 1}})
    run = ctl.start("run", "j")
    until(lambda: len(began(gone)) == len(began(other)) == 1)
    gone.halt()
    go(other)
    run.wait()
    assert (began(other), task_states(ctl.json("jobs", status=None))) == (["0", "1"], ["done", "done"])


@pytest.mark.parametrize(("key", "words"), [("timeout", "its timeout"), ("stall_after", "printed nothing")])
def test_a_limit_ends_the_whole_tree_and_frees_the_card(lab, ctl, key, words):
    host = lab.add()
    command = "python3 worker.py --children 2 --vram 20000 --every 1000 --seconds {s}"
    ctl.write(host, jobs={"j": {"command": command, "workdir": "/srv/app", "each": {"s": ["inf", 0]}, key: 4}})
    report = ctl.json("run", "j", status=1)
    assert task_states(report) == ["failed", "done"] and words in report["errors"][0]["message"]
    assert host.running() == []


def test_failures_are_grouped_retried_and_wait_for_retry(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 2)
    job = {
        "command": "echo {task} >>began; echo no good {code}; exit {code}",
        "each": {"code": [3, 0, 3, 4]},
        "retries": 1,
    }
    ctl.write(host, jobs={"j": job})
    said = ctl("run", "j", status=1).stderr
    assert (
        said.count("exited with status 3") == 1 and "j.0, j.2" in said and "no good 3" in said and "no good 4" in said
    )
    assert began(host) == list("0012233")
    ctl("run", "j", status=1)
    ctl.write(host, jobs={"j": job | {"command": "echo {task} >>began"}})
    assert "--fresh" in ctl("run", "j", status=2).stderr
    assert began(host) == list("0012233")
    assert task_states(ctl.json("retry", "j", "j.2", status=1)) == ["failed", "done", "done", "failed"]
    ctl("retry", "j")
    assert began(host) == list("0001222333")
    ctl("run", "j", "--fresh")
    assert len(began(host)) == 14


def test_tasks_are_known_by_their_values_and_values_stay_one_argument(lab, ctl):
    host = lab.add()
    odd = ["a b", "it's", 'say "x"', "; touch ran", "$(touch ran)", "-rf", "", "*", "line\nbreak", "{task}"]
    rows = ctl.folder / "rows.jsonl"
    host.path("/root/args.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]), file=open('said', 'a'))")
    job = {
        "command": """python3 args.py {task} {v} '{v}' "<{v}>" """,
        "each": "rows.jsonl",
        "then": "echo then >>began",
    }
    ctl.write(host, jobs={"j": job})
    for values in (odd[2:], odd):
        rows.write_text("".join(json.dumps({"v": value, "note": len(values)}) + "\n" for value in values))
        ctl("run", "j")
    said = [json.loads(line) for line in host.path("/root/said").read_text().splitlines()]
    assert said == [[str(number), value, value, f"<{value}>"] for number, value in enumerate(odd[2:] + odd[:2])]
    assert began(host) == ["then"] * 2 and not host.path("/root/ran").exists()
    rows.write_text('{"v": 1}\n\n{"w": 2}\n')
    assert "rows.jsonl:3: this row has no `v`" in ctl("run", "j", status=2).stderr


def test_what_is_refused_before_any_connection(lab, ctl):
    host = lab.add()
    jobs = {
        "same": {"command": "x", "each": {"a": [1, 2], "b": [1, 2]}, "expect": "out/{a}"},
        "huge": {"command": "x", "each": {"a": "1..1000000000", "b": "1..1000000000"}},
        "shards": {"command": "x", "shards": 1_000_001},
    }
    ctl.write(host, jobs=jobs)
    assert "same.0 and same.1 both expect out/1" in ctl("run", "same", status=2).stderr
    assert "Ray" in ctl("run", "huge", status=2).stderr and "Ray" in ctl("run", "shards", status=2).stderr
    assert "did you mean same" in ctl("run", "sam", status=2).stderr
    assert "Accepted" not in host.sshd_log()


def test_skip_existing_looks_on_every_host_and_an_empty_file_is_no_output(lab, ctl):
    first, second = lab.add_many(["nc-001", "nc-002"])
    second.run("cd; echo x >out0; touch out1")
    job = {
        "command": "echo {task} >>began; echo x >out{task}",
        "shards": 3,
        "expect": "out{task}",
        "skip_existing": True,
    }
    ctl.write(first, second, jobs={"j": job})
    assert task_states(ctl.json("run", "j")) == ["done"] * 3
    assert began(first, second) == ["1", "2"]


@pytest.mark.parametrize("controller", ["running", "killed"])
def test_cancel_leaves_nothing_running_and_run_resumes(lab, ctl, controller):
    host = lab.add(gpus=[RTX_4090] * 2)
    command = "echo {task} >>/root/began; [ -e /root/go ] || python3 worker.py --children 2"
    ctl.write(host, jobs={"j": {"command": command, "workdir": "/srv/app", "shards": 3}})
    run = ctl.start("run", "j")
    until(lambda: len(host.running()) == 6)
    assert "starting on GPUs" in ctl("logs", "j.1").stdout
    assert acted(ctl.json("stop", "--all"), "hold") == ["j.0", "j.1"]
    if controller == "killed":
        run.kill()
        assert "has no controller" in ctl("jobs").stdout
    assert "would stop 2 tasks" in ctl("cancel", "j", "--dry-run").stdout
    assert task_states(ctl.json("cancel", "j")) == ["cancelled"] * 3
    assert (host.running(), host.keepers(), run.wait() != 0) == ([], {}, True)
    go(host)
    assert task_states(ctl.json("run", "j")) == ["done"] * 3


def test_retry_reaches_a_controller_that_is_running(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 2)
    ctl.write(host, jobs={"j": {"command": "[ {task} = 1 ] || exit 1; " + GATED, "shards": 2}})
    run = ctl.start("run", "j")
    until(lambda: (report := ctl.json("jobs"))["jobs"] and task_states(report) == ["failed", "running"])
    ctl.write(host, jobs={"j": {"command": '[ "$TOKEN" ] || exit 1; ' + GATED, "shards": 2, "secrets": ["TOKEN"]}})
    assert "TOKEN was not found" in ctl("retry", "j", status=1).stderr
    ctl("secret", "set", "TOKEN", "--store", "file", input="FAKE-SECRET")
    ctl("retry", "j")
    until(lambda: began(host) == ["0", "1"])
    go(host)
    assert run.wait() == 0


def test_another_controller_sees_the_tasks_and_refuses_to_run_the_job(lab, ctl, tmp_path):
    host = lab.add()
    ctl.write(host, jobs={"j": {"command": GATED, "shards": 2}})
    run = ctl.start("run", "j")
    until(lambda: began(host))
    run.kill()
    ctl.env["HOME"] = str(tmp_path / "other-laptop")
    assert [task["name"] for task in ctl.json("ps")["hosts"][0]["tasks"]] == ["j.0"]
    assert codes(ctl.json("run", "j", status=1)) == [(None, "foreign_job")]
    assert codes(ctl.json("run", "j", "--fresh", status=1)) == [(None, "job_running")]
    ctl("cancel", "j")
    assert host.keepers() == {}
    go(host)
    ctl("run", "j", "--fresh")
    assert began(host) == ["0", "0", "1"]


@pytest.mark.parametrize("container", [False, True], ids=["measured", "unmeasured"])
def test_pools_and_jobs_respect_each_others_memory_while_loading(lab, ctl, container):
    host = lab.add(container=container)
    job = {"command": GATED, "shards": 5, "vram": "8 GiB", "per_gpu": "auto"}
    ctl.write(host, jobs={"j": job, "whole": {"command": GATED}}, encode=pool("--load 1000", per_gpu=1, vram="7 GiB"))
    ctl("top-up")
    assert "taken by nc-048a" in ctl("run", "whole", "--dry-run").stdout
    run = ctl.start("run", "j")
    until(lambda: len(began(host)) == 2)
    ctl.write(host, jobs={"j": job}, encode=pool("--load 1000", per_gpu=2, vram="7 GiB"))
    assert codes(ctl.json("top-up", status=1)) == [("nc-048", "no_room")]
    assert len(began(host)) == 2
    go(host)
    assert run.wait() == 0


def test_a_job_has_files_setup_and_secrets_and_its_tasks_are_not_adopted(lab, ctl):
    host = lab.add()
    (ctl.folder / "data").write_text("sent\n")
    command = "cat data made; python3 /srv/app/worker.py --say TOKEN"
    job = {
        "command": command,
        "workdir": "work/{tag}",
        "files": ["data"],
        "setup": "echo {tag} >made",
        "secrets": ["TOKEN"],
    }
    ctl.write(host, jobs={"j": job | {"params": {"tag": "x y"}}}, encode=pool())
    assert codes(ctl.json("run", "j", status=1)) == [(None, "secret_missing")]
    ctl.env["TOKEN"] = "FAKE-SECRET"
    ctl.start("run", "j")
    until(lambda: "TOKEN=***" in ctl("logs", "j.0", status=None).stdout)
    assert "sent\nx y\n" in ctl("logs", "j.0").stdout
    assert ctl.states() == {}


def test_what_a_failed_run_left_behind_is_not_skipped_and_a_named_task_runs_again(lab, ctl):
    host = lab.add()
    host.run("echo x >/root/out1")
    command = "echo {task} >>began; echo partial >out{task}; [ -e go ]"
    ctl.write(host, jobs={"j": {"command": command, "shards": 2, "expect": "out{task}", "skip_existing": True}})
    assert task_states(ctl.json("run", "j", status=1)) == ["failed", "done"]
    go(host)
    ctl("retry", "j")
    ctl("retry", "j", "1")
    assert began(host) == ["0", "0", "1"]


@pytest.mark.parametrize("how", ["a new row", "a retry"])
def test_then_runs_again_for_a_task_that_comes_up_while_it_runs(lab, ctl, how):
    host = lab.add()
    job = {
        "command": "echo {n} >>log",
        "each": {"n": [1]},
        "then": "echo then {rows.n} >>log; " + GATED.replace("{task}", "x"),
    }
    ctl.write(host, jobs={"j": job})
    run = ctl.start("run", "j")
    until(lambda: began(host))
    if how == "a new row":
        run.kill()
        ctl.write(host, jobs={"j": job | {"each": {"n": [1, 2]}}})
        run = ctl.start("run", "j")
    else:
        ctl("retry", "j", "0")
    until(lambda: len(host.path("/root/log").read_text().splitlines()) == 3)
    go(host)
    assert run.wait() == 0
    later = ["2", "then 1 2"] if how == "a new row" else ["1", "then 1"]
    assert host.path("/root/log").read_text().splitlines() == ["1", "then 1", *later]


def test_a_drained_host_is_named_as_the_cause(lab, ctl):
    ctl.write(lab.add(), jobs={"j": {"command": "true"}})
    ctl("drain", "nc-048")
    assert "fleetctl undrain nc-048" in ctl("run", "j", status=1).stderr


def test_a_new_rental_under_a_silent_ones_name_does_not_answer_for_its_task(lab, ctl, provider):
    old, new = lab.add_many(["nc-001", "nc-002"])
    provider.serve_vast([vast_row(old, "same")])
    ctl.env["VAST_API_KEY"] = KEY
    ctl.write(sources=[{"type": "vast", "url": provider.url}], jobs={"j": {"command": GATED}})
    run = ctl.start("run", "j")
    until(lambda: began(old))
    run.kill()
    provider.serve_vast([vast_row(old, "same", actual_status="offline"), vast_row(new, "same")])
    go(new)
    assert (task_states(ctl.json("run", "j", status=1)), began(new)) == (["lost"], [])
    assert task_states(ctl.json("retry", "j", "--lost")) == ["done"]


def test_retry_keeps_what_ended_while_no_controller_ran(lab, ctl):
    host = lab.add()
    ctl.write(host, jobs={"j": {"command": GATED}})
    run = ctl.start("run", "j")
    until(lambda: began(host))
    run.kill()
    go(host)
    until(lambda: not host.keepers())
    assert task_states(ctl.json("retry", "j")) == ["done"]
    ctl("run", "j")
    assert began(host) == ["0"]


def test_retry_counts_lost_after_from_when_it_finds_the_host_silent(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002"])
    ctl.write(*hosts, jobs={"j": {"command": GATED, "lost_after": "1h"}})
    run = ctl.start("run", "j")
    gone = until(lambda: next(filter(began, hosts), None))
    run.kill()
    gone.halt()
    ctl.start("retry", "j")
    until(
        lambda: (
            task_states(ctl.json("jobs", status=None)) == ["lost"]
            and job_of(ctl.json("jobs", status=None))["waiting_for"]
        )
    )
    assert (job_of(ctl.json("jobs"))["tasks"][0]["attempts"], began(*hosts)) == (1, ["0"])
