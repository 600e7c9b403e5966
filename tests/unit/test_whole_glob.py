"""The globs of `collect`, which must not leave out a file that is about to be erased."""

import os

import pytest

from fleetctl.agent import RequestError, whole_glob

FILES = [".key", "top.pt", "out/a.pt", "out/.b.pt", "out/x/c.pt", "out/x/.y/d.pt", "out/x/log", "run[1]/e.pt"]


@pytest.fixture
def found(tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    for name in FILES:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).touch()
    monkeypatch.chdir(home)
    return lambda pattern: [os.path.relpath(path, home) for path in whole_glob.matches(f"{home}/{pattern}", int)]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("out/*", "out/.b.pt out/a.pt out/x"),
        ("out/**", "out/.b.pt out/a.pt out/x"),
        ("out/**/*", "out/.b.pt out/a.pt out/x"),
        ("out/**/*.pt", "out/.b.pt out/a.pt out/x/.y/d.pt out/x/c.pt"),
        ("*/x/log", "out/x/log"),
        ("run[1]/*.pt", "run[1]/e.pt"),
        ("*", "out run[1] top.pt"),
        (".k*", ".key"),
        ("none/*", ""),
    ],
)
def test_a_glob_matches_all_that_may_be_meant(found, pattern, expected):
    assert found(pattern) == expected.split()


def test_nothing_is_passed_over_in_silence(found, monkeypatch):
    os.symlink("x", "out/link")
    with pytest.raises(RequestError, match="pass over the link"):
        found("out/**/*.pt")

    def list_all_but_one(path, usual=os.listdir):
        if str(path).endswith("/out"):
            raise PermissionError(path)
        return usual(path)

    monkeypatch.setattr(os, "listdir", list_all_but_one)
    with pytest.raises(PermissionError):
        found("*/*.pt")
