"""Writing, following and showing logs, with real files."""

import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetctl.agent import follower, logfile, tail
from fleetctl.agent.follower import Follower
from fleetctl.agent.logfile import LogFile
from fleetctl.agent.terminal import Terminal, shown_lines

UP = b"\x1b[A"


def nested_bars(steps):
    """What tqdm writes for a bar within a bar."""
    return b"\repoch 0/2" + b"".join(b"\n\rstep %d%s" % (step, UP) for step in range(steps)) + b"\repoch 1/2"


def drain(reader):
    return [line for _ in range(10) for line in reader.poll()]


@pytest.mark.parametrize(
    ("output", "lines"),
    [
        (b"", []),
        (b"a\n\nb\r\n 1%\r99%\r", ["a", "", "b", "99%"]),
        (b"start\n" + nested_bars(500), ["start", "epoch 1/2", "step 499"]),
        (nested_bars(3) + b"\n\r      " + UP + b"\repoch 2/2\ndone\n", ["epoch 2/2", "done"]),
        (nested_bars(3) + b"\n\r      " + UP, ["epoch 1/2"]),
        (b"\ra\n\rb" + UP + b"\n\n\rc 1" + UP * 2 + b"\n\n\rc 2" + UP * 2, ["a", "b", "c 2"]),
        (b"a 1\nb 1\n\x1b[2Aa 2\n\x1b[1Bend\n", ["a 2", "b 1", "end"]),
        (b"\x1b[9999Aonly\n", ["only"]),
    ],
)
def test_output_is_shown_as_a_terminal_would_leave_it(output, lines):
    assert shown_lines(output) == lines


@given(st.lists(st.sampled_from([b"a", b"bc", b"\r", b"\n", UP, b"\x1b[2B", b"\x1b[31m"])), st.integers(1, 5))
def test_it_does_not_matter_where_the_output_is_split(parts, size):
    output, terminal = b"".join(parts), Terminal()
    for start in range(0, len(output), size):
        terminal.feed(output[start : start + size])
    assert terminal.take_all() == shown_lines(output)


def test_the_end_of_a_log_has_the_last_state_of_nested_bars(tmp_path):
    size = (tmp_path / "log").write_bytes(b"start\n" + nested_bars(20_000))
    assert tail.last_lines(str(tmp_path / "log"), size, 20, None) == ["start", "epoch 1/2", "step 19999"]
    assert tail.last_lines(str(tmp_path / "log"), size, 1, None) == ["step 19999"]


def test_following_shows_nested_bars_now_and_then_and_ready_sees_every_line(tmp_path, monkeypatch):
    log = LogFile(str(tmp_path / "log"), True, [])
    reader, ready = Follower(log.path, 0), Follower(log.path, 0, obey_moves=False)
    monkeypatch.setattr(follower, "_REDRAW_WAIT_S", 1e9)
    log.write(b"start\n" + nested_bars(2))
    assert drain(reader) == ["start"]
    for byte in nested_bars(50):
        log.write(bytes([byte]))
        assert reader.poll() == []
    monkeypatch.setattr(follower, "_REDRAW_WAIT_S", 0)
    assert drain(reader) == ["epoch 1/2", "step 49"]
    assert f"step 7{UP.decode()}" in drain(ready)


@pytest.mark.parametrize("earlier", [0, 25])
@pytest.mark.parametrize("rotations", [1, 2, 3, 7])
def test_a_stalled_follower_gets_all_that_is_left_and_the_size_of_the_rest(tmp_path, monkeypatch, rotations, earlier):
    monkeypatch.setattr(logfile, "ROTATE_BYTES", 100)
    log, lines = LogFile(str(tmp_path / "log"), True, []), [f"{number:09}" for number in range(10 * rotations + 3)]
    for _ in range(earlier):
        log.write(b"earlier..\n")
    reader = Follower(log.path, log.size)
    for line in lines:
        log.write(f"{line}\n".encode())
    shown, first, dropped = drain(reader), 10 - earlier % 10, 10 * max(0, rotations - 2)
    assert shown == lines[:first] + lines[first + dropped :]
    assert reader.gaps == ([10 * dropped] if dropped else [])


@pytest.mark.parametrize("what", ["file", "folder", "named file"])
def test_a_deleted_log_begins_again(tmp_path, monkeypatch, what):
    monkeypatch.setattr(logfile, "ROTATE_BYTES", 1000)
    path = tmp_path / "logs/log"
    log = LogFile(str(path), what != "named file", [])
    log.write(b"old\n" * 250)
    log.write(b"newer\n")
    reader = Follower(log.path, log.size)
    shutil.rmtree(path.parent) if what == "folder" else path.unlink()
    assert drain(reader) == []
    log.write(b"after\n")
    assert re.fullmatch(r"\[fleetctl .*\] the log was deleted, and begins again here\nafter\n", path.read_text())
    assert (drain(reader), reader.gaps) == (path.read_text().splitlines(), [])


def test_a_log_that_the_user_named_may_be_moved_and_its_folder_is_left_alone(tmp_path):
    log = LogFile(str(tmp_path / "out/log"), False, [])
    (tmp_path / "out").rename(tmp_path / "kept")
    log.write(b"moved\n")
    assert (tmp_path / "kept/log").read_text() == "moved\n"
    shutil.rmtree(tmp_path / "kept")
    log.write(b"dropped\n")
    assert not (tmp_path / "out").exists()
