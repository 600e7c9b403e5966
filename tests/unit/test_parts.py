"""A task with `nodes` on the board. A script is what happens to its parts, whose attempts are a, b, c and so on."""

import msgspec
import pytest

from fleetctl.jobs.board import MAX_LOSSES, Board
from fleetctl.model import Host
from fleetctl.providers import lambda_cloud, runpod
from fleetctl.store.jobs import Request
from fleetctl.store.tasks import TaskEntry

HOSTS = [Host(name="x"), Host(name="y")]


def play(script, retries=0):
    """The board is stored and read again after every step, as if its scheduler had been killed."""
    stored, keys = msgspec.json.encode([TaskEntry(number=0)]), []
    for step in script.split(", "):
        board = Board(msgspec.json.decode(stored, type=list[TaskEntry]), retries)
        board.collects, task = True, board.tasks[0]
        action, *words = step.split()
        key = keys[ord(words[0]) - ord("a")] if words and len(words[0]) == 1 else None
        if action in ("send", "start"):
            attempts = board.begin_parts(board.take(), [(host, (0,)) for host in HOSTS], None)
            for host, attempt in zip(HOSTS, attempts, strict=True):
                keys.append(attempt.key)
                if action == "start":
                    board.confirm(attempt.key, host)
        elif action in ("succeed", "fail"):
            began_at, ran_s = map(float, words[1:] or (100, 1))
            if not board.open[key][1].given_up:
                board.note_end_of_part(key, began_at, ran_s, None, ())
            board.succeeded(key, None, {}) if action == "succeed" else board.failed(key, "failed", "no", 1, (), None)
        elif action in ("vanish", "miss"):
            board.vanished(key, started=action == "vanish")
        elif action == "silent":
            board.silence(board.open[key][1].host, 1)
        elif action == "answer":
            board.confirm(key, Host(name=board.open[key][1].host))
        elif action == "retry":
            board.requeue(board.to_retry(Request(lost=True)))
        elif action == "stop":
            board.stop(task, words[0])
        else:
            getattr(board, action)(key)
        stored = msgspec.json.encode(board.take_changes()) if board.has_changes else stored
    to_stop = [chr(ord("a") + keys.index(a.key)) for a in task.open if a.abandoned or a.stop_as]
    owed = [host for _, host, _ in board.uncollected_ends()]
    counts = f"{task.attempts}/{task.failures}"
    return " ".join([task.state, task.host, counts, *(f"stop:{a}" for a in to_stop), *(f"fetch:{h}" for h in owed)])


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("start, succeed a", "running x 1/0"),
        ("start, succeed b, succeed a", "done x 1/0 fetch:x fetch:y"),
        ("start, fail b", "running x 1/0 stop:a"),
        ("start, succeed a, fail b", "failed y 1/1 fetch:x fetch:y"),
        ("start, fail a 100 9, fail b 100.5 8", "failed y 1/1 fetch:x fetch:y"),
        ("start, fail a 100 9, fail b 101.5 8", "failed x 1/1 fetch:x fetch:y"),
        ("start, fail a 100 9, fail b 4000 8", "failed y 1/1 fetch:x fetch:y"),
        ("send, miss a, miss b", "waiting x 0/0"),
        ("send, fail a, miss b", "waiting x 1/0"),
        ("send, answer a, silent b", "lost y 1/0 stop:a stop:b"),
        ("start, silent b, answer b", "running x 1/0"),
        ("start, silent b, fail a, vanish b", "waiting y 1/0"),
        ("start, silent b, cut_off b, cancelled a, answer b, fail b", "waiting y 1/0"),
        ("start, silent b, give_up b", "running x 1/0 stop:a stop:b"),
        ("start, silent b, retry", "running x 1/0 stop:a stop:b"),
        ("start, silent b, retry, cancelled a, start, answer b, succeed b, succeed c", "running x 2/0"),
        ("start, silent b, give_up b, cancelled a, answer b", "waiting y 1/0 stop:b"),
        ("start, stop cancelled, fail a, cancelled b", "cancelled x 1/0 fetch:x"),
        ("start, stop waiting, cancelled a, fail b", "waiting x 1/0"),
        ("start, stop cancelled, succeed a, succeed b", "done x 1/0 fetch:x fetch:y"),
        ("start, cancelled b, fail a", "cancelled x 1/0 fetch:x"),
        (
            ", ".join(f"start, vanish {a}, cancelled {b}" for a, b in ("ab", "cd", "ef", "gh", "ij")),
            f"failed x {MAX_LOSSES}/0",
        ),
    ],
)
def test_the_parts_add_up_to_their_task(script, expected):
    assert play(script) == expected


def test_two_failed_parts_use_one_retry():
    assert play("start, fail a, fail b", retries=1) == "waiting x 1/1"


@pytest.mark.parametrize(("listed", "address"), [("10.0.0.7", "10.0.0.7"), ("", None), ("a b", None), (7, None)])
def test_providers_give_their_private_addresses(listed, address):
    assert lambda_cloud.to_instance({"id": "1", "private_ip": listed}).internal_address == address
    assert runpod.to_instance({"id": "1", "globalNetworking": {"ip": listed}}).internal_address == address
