"""The job board, as a table. A script is the things that happen to a job, separated by commas.

`start` begins the next task, and names its attempts a, b, c and so on. The result is the state of each task, `then`
last, and after the colon the state of the job.
"""

import copy

import pytest

from fleetctl.jobs.board import MAX_LOSSES, Board
from fleetctl.model import Host
from fleetctl.store.jobs import Request

HOST = Host(name="h")


class Script:
    def __init__(self, rows="x y", then=False, retries=0):
        self.board, self.has_then, self.keys = Board([], retries), then, []
        self.rows(*rows.split())

    def play(self, script):
        for step in filter(None, script.split(", ")):
            action, *arguments = step.split()
            getattr(self, action)(*arguments)
        tasks = [*self.board.listed(), *filter(None, [self.board.then])]
        return f"{' '.join(task.state for task in tasks)}: {self.board.state()}"

    def _key(self, letter):
        return self.keys[ord(letter) - ord("a")]

    def rows(self, *values):
        self.board.update_rows([{"v": value} for value in values], self.has_then)

    def start(self):
        task = self.board.then if self.board.then_is_due else self.board.take()
        self.keys.append(self.board.begin(task, HOST, (0,)).key)

    def succeed(self, letter):
        self.board.succeeded(self._key(letter), None, {})

    def fail(self, letter, state="failed"):
        self.board.failed(self._key(letter), state, "why", 1, (), None)

    def vanish(self, letter):
        self.board.vanished(self._key(letter), started=True)

    def stopped(self, letter):
        self.board.cancelled(self._key(letter))

    def silence(self):
        self.board.silence(HOST.name, 1.0)

    def answer(self, letter):
        self.board.confirm(self._key(letter), HOST)

    def give_up(self, letter):
        self.board.give_up(self._key(letter))

    def cancel(self):
        self.board.cancel_waiting()

    def retry(self, *words):
        numbers = tuple(int(word) for word in words if word != "lost")
        self.board.requeue(self.board.to_retry(Request(numbers=numbers, lost="lost" in words)))


BOTH_DONE = "start, start, succeed a, succeed b"
LOSSES = ", ".join(f"start, vanish {letter}" for letter in "abcdefgh"[:MAX_LOSSES])
CASES = {
    "a new job waits": ({}, "", "waiting waiting: waiting"),
    "the lowest number starts first": ({}, "start", "running waiting: running"),
    "all succeed": ({}, BOTH_DONE, "done done: done"),
    "a failure does not end the others": ({}, "start, fail a", "failed waiting: waiting"),
    "one failure fails the job": ({}, "start, start, fail a, succeed b", "failed done: failed"),
    "missing outputs": ({}, "start, start, fail a incomplete, succeed b", "incomplete done: incomplete"),
    "a failure is tried again": ({"retries": 1}, "start, fail a", "waiting waiting: waiting"),
    "retries run out": ({"retries": 1}, "start, fail a, start, fail b", "failed waiting: waiting"),
    "retry restores the retries": ({"retries": 1}, "start, fail a, start, fail b, retry, start, fail c", "waiting waiting: waiting"),
    "a reboot is no failure": ({}, "start, vanish a", "waiting waiting: waiting"),
    "too many reboots are": ({}, LOSSES, "failed waiting: waiting"),
    "a silent host's task is lost": ({}, "start, silence", "lost waiting: lost"),
    "and runs once the host answers": ({}, "start, silence, answer a", "running waiting: running"),
    "retry leaves a lost task": ({}, "start, silence, retry", "lost waiting: lost"),
    "retry --lost takes it": ({}, "start, silence, retry lost", "waiting waiting: waiting"),
    "the first copy to finish wins": ({}, "start, silence, give_up a, start, succeed a, fail b", "done waiting: waiting"),
    "a failed copy leaves the other": ({}, "start, silence, give_up a, start, fail a", "running waiting: running"),
    "cancel keeps what is done": ({}, "start, succeed a, cancel", "done cancelled: cancelled"),
    "a task runs until it has stopped": ({}, "start, cancel", "running cancelled: running"),
    "and is then cancelled": ({}, "start, cancel, stopped a", "cancelled cancelled: cancelled"),
    "retry leaves what is done": ({}, "start, start, fail a, succeed b, retry", "waiting done: waiting"),
    "unless it is named": ({}, f"{BOTH_DONE}, retry 1", "done waiting: waiting"),
    "a new row is a new task": ({}, f"{BOTH_DONE}, rows z x y", "done done waiting: waiting"),
    "a removed row is left out": ({}, "start, fail a, rows y", "waiting: waiting"),
    "and keeps its result if it returns": ({}, "start, succeed a, rows y, rows x y", "done waiting: waiting"),
    "equal rows are separate tasks": ({"rows": "x x"}, "start, succeed a, rows x x", "done waiting: waiting"),
    "then waits for all": ({"then": True}, BOTH_DONE, "done done waiting: waiting"),
    "then ends the job": ({"then": True}, f"{BOTH_DONE}, start, succeed c", "done done done: done"),
    "then is not retried by itself": ({"then": True, "retries": 3}, f"{BOTH_DONE}, start, fail c", "done done failed: failed"),
    "a new row outdates then": ({"then": True}, f"{BOTH_DONE}, start, succeed c, rows x y z", "done done waiting waiting: waiting"),
    "also while it runs": ({"then": True}, f"{BOTH_DONE}, start, retry 0, succeed c", "waiting done waiting: waiting"),
    "and when it was given up": ({"then": True}, f"{BOTH_DONE}, start, silence, give_up c, retry 0, start, succeed d, answer c, succeed c", "done done waiting: waiting"),
    "or is given up later": ({"then": True}, f"{BOTH_DONE}, start, retry 0, silence, give_up c, start, succeed d, answer c, succeed c", "done done waiting: waiting"),
}  # fmt: skip


@pytest.mark.parametrize(("job", "script", "expected"), CASES.values(), ids=CASES)
def test_states(job, script, expected):
    assert Script(**job).play(script) == expected


@pytest.mark.parametrize(("job", "script", "expected"), CASES.values(), ids=CASES)
def test_the_saved_changes_are_enough_to_rebuild_the_board(job, script, expected):
    player, saved = Script(**job), {}
    for step in ["", *script.split(", ")]:
        player.play(step)
        saved |= {task.number: copy.deepcopy(task) for task in player.board.take_changes()}
        player.board = Board(copy.deepcopy([saved[number] for number in sorted(saved)]), player.board.retries)
    assert player.play("") == expected
