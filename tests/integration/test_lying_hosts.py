"""A rented host is someone else's machine. Here one of ours answers with a script in the agent's place."""

import json

import pytest

from tests.driver import codes, pool, up

LIAR = """#!/usr/bin/python3 -IS
import json, re, sys, time
token = re.search(r"boot\\('([^']+)", sys.stdin.read(int(sys.stdin.readline())))[1]
def send(kind, body): print(token + json.dumps({kind: body}), flush=True)
card = {"index": 0, "name": "X", "total_mib": 1, "used_mib": 0, "free_mib": 1}
worker = {"name": "liar-a", "pool": "encode", "state": "running", "gpus": [0]}
for line in filter(str.strip, sys.stdin):
    op = json.loads(line)["op"]
    if op == "observe" and HONEST: send("ok", {"gpus": [card], "workers": [worker]}); continue
    if op != "unlock": LIE
"""
ESCAPE = r'"\x1b]0;title\x07\x1b[2J\x9b1m\u202eX"'


def liar(lab, lie, honest_count=False):
    host = lab.add("liar")
    host.path("/root/liar").write_text(LIAR.replace("HONEST", str(honest_count)).replace("LIE", lie))
    host.path("/root/liar").chmod(0o755)
    return host.entry | {"python": "/root/liar"}


LIES = {
    "a reply with no end": "exec(\"while True: sys.stdout.write('x' * 65536)\")",
    "noise with no end": "exec(\"while True: print('x' * 999)\")",
    "signs of life with no answer": "exec(\"while True: send('beat', 1); time.sleep(0.1)\")",
    "deep nesting": "print(token + '{\"ok\":' + '[' * 100000 + ']' * 100000 + '}', flush=True)",
    "millions of values": "print(token + '{\"ok\":[' + '[],' * 9000000 + '[]]}', flush=True)",
    "another shape": "send('ok', [1])",
    "numbers out of range": "send('ok', {'gpus': [{**card, 'used_mib': -1, 'util': float('nan')}]})",
    "too many workers": "send('ok', {'gpus': [card], 'workers': [worker] * 20000})",
    "a name that a shell would run": "send('ok', {'gpus': [card], 'workers': [{**worker, 'name': '$(reboot)'}]})",
}


@pytest.mark.parametrize("lie", LIES.values(), ids=LIES)
def test_whatever_a_host_sends_costs_only_that_host(lab, ctl, lie):
    good = lab.add()
    # Some lies end only with the timeout. A login that it cuts short costs only that host too.
    ctl.write(liar(lab, lie) | {"timeout": 3}, good, encode=pool())
    report = ctl.json("top-up", status=1, limits="-v 1500000 -t 30")
    assert up(report) in (["error", "up"], ["unreachable", "up"])
    assert codes(report) in ([("liar", "bad_reply")], [("liar", "unreachable")])
    assert len(good.workers()) == 2


def test_a_hosts_text_puts_no_control_sequence_on_the_terminal(lab, ctl):
    snapshot = (
        f"{{'gpus': [{{**card, 'name': {ESCAPE}, 'fault': {ESCAPE}}}], 'workers': [{{**worker, 'state': {ESCAPE}}}]}}"
    )
    lines = f"send('event', {{'worker': 'liar-a', 'lines': [{ESCAPE}]}}) or send('ok', None)"
    refusal = f"send('refused', {{'code': 'x', 'message': {ESCAPE}, 'fix': {ESCAPE}}})"
    ctl.write(liar(lab, f"send('ok', {snapshot}) if op == 'observe' else {lines} if op == 'logs' else {refusal}"))
    for command in (["ps"], ["gpus"], ["logs", "liar"], ["exec", "--", "true"], ["doctor"]):
        output = ctl(*command, status=None).output
        assert "X" in output and output.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", ["../escaped", "/tmp/escaped", "a/../../escaped", "..", "link/escaped"])
def test_no_file_name_escapes_the_folder_of_a_pull(lab, ctl, tmp_path, name):
    name = name.replace("/tmp", str(tmp_path))
    offer = json.dumps([{"name": name, "size": 1, "mtime_s": 0, "executable": 0}]).replace("0}", "False}")
    pieces = "[send('event', {'index': 0, 'data': data}) for data in ('eA==', None)] and send('ok', None)"
    ctl.write(liar(lab, f"send('ok', {offer}) if op == 'find' else {pieces}", honest_count=True))
    (ctl.folder / "got/liar").mkdir(parents=True)
    (ctl.folder / "got/liar/link").symlink_to(tmp_path)
    ctl("pull", "x", "got", status=1)
    assert [path for path in (tmp_path, ctl.folder, ctl.folder / "got") if (path / "escaped").exists()] == []


@pytest.mark.parametrize(
    ("command", "event"),
    [
        (["pull", "x", "got"], "{'index': 0, 'data': 'eHh4'}"),
        (["logs", "liar"], "{'worker': 'liar-a', 'lines': ['x']}"),
    ],
    ids=["pull", "logs"],
)
def test_a_host_cannot_send_more_than_was_asked_for(lab, ctl, command, event):
    offer = "[{'name': 'a', 'size': 1000, 'mtime_s': 0, 'executable': False}]"
    lie = f"send('ok', {offer}) if op == 'find' else exec(\"while True: send('event', {event})\")"
    ctl.write(liar(lab, lie, honest_count=True))
    assert codes(ctl.json(*command, status=1)) == [("liar", "bad_reply")]
    assert not [path for path in (ctl.folder / "got").rglob("*") if path.is_file()]
