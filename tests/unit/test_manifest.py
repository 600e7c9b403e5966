"""Which of the controller's files are sent. Real git says what is right, and fleetctl must do without it."""

import os
import subprocess
from pathlib import Path

import pytest

from fleetctl.remote.manifest import collect, files_to_push
from tests.driver import require_programs


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def git(script):
    require_programs("git")
    author = {f"GIT_{role}_{key}": "a" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    return os.fsdecode(subprocess.check_output(["bash", "-ec", script], env={**os.environ, **author}))


def sent(*entries, project="."):
    notes = []
    return [file.name for file in collect(entries, Path(project).absolute(), (), notes.append)], notes


@pytest.mark.parametrize(
    ("init", "then", "project"),
    [
        ("", "", "."),
        ("", "git add -fN src/later.log", "."),
        ("", "git update-index --index-version 4", "."),
        ("--object-format=sha256", "", "."),
        (
            "",
            "git config splitIndex.maxPercentChange 100; git update-index --split-index;"
            "git rm -q --cached src/a.log 'src/many/*'; git add -f src/later.log",
            ".",
        ),
        ("", "git commit -qm one; git worktree add -q ../tree; touch ../tree/src/new.{log,py}", "../tree"),
    ],
    ids=["plain", "index 3", "index 4", "sha256", "split index", "worktree"],
)
def test_a_folder_sends_what_git_tracks_or_would_add(init, then, project, monkeypatch):
    forced = ["src/a.log", "src/build/deep/kept", f"src/{'l' * 200}.log", "src/m.log", "src/caf\udce9.log"]
    write(dict.fromkeys([*forced, *(f"src/many/{n}.log" for n in range(200))], "") | {".gitignore": "*.log\nbuild/\n"})
    git(f"git init -q {init}; git add -f .")
    write(dict.fromkeys(["src/later.log", "src/new.py", "src/build/no", "src/build/deep/no"], ""))
    write({"src/build/.gitignore": "!/no\n"})
    listed = sorted(git(f"{then}\ncd {project}; git ls-files -zco --exclude-standard").split("\0")[:-1])
    assert "src/build/deep/kept" in listed
    monkeypatch.setenv("PATH", "")
    project = os.path.abspath(project)
    assert sent(".", project=project) == (listed, [])
    assert sent("src", project=project)[0] == [name for name in listed if name.startswith("src/")]
    assert sent("src/build/deep", project=project)[0] == ["src/build/deep/kept"]


def test_a_repository_inside_the_folder_has_its_own_index():
    write({".gitignore": "*.log", "lib/a.log": "", "lib/b.log": ""})
    git("git init -q; cd lib; git init -q --separate-git-dir ../.git/lib; git add -f a.log")
    assert sent(".")[0] == [".gitignore", "lib/a.log"]


@pytest.mark.parametrize("index", ["", "DIRC\0\0\0\2\0\0\0\1", "DIRC\0\0\0\7\0\0\0\0"])
def test_an_unreadable_index_is_noted(index):
    write({".git/index": index, "a.py": ""})
    names, (note,) = sent(".")
    assert names == ["a.py"] and "cannot be read" in note


@pytest.mark.parametrize(
    ("rules", "names"),
    [
        ({".gitignore": "data/"}, ["a.bin", "sub/b.log"]),
        ({".gitignore": "data/*"}, ["a.bin", "sub/b.log"]),
        ({"data/.gitignore": "*\n!.gitignore"}, [".gitignore", "a.bin", "sub/b.log"]),
        ({".gitignore": "*.log"}, ["a.bin"]),
        ({".gitignore": "*\n!*/\n!*.bin"}, ["a.bin"]),
    ],
)
def test_push_sends_a_wholly_ignored_folder_whole(rules, names):
    write({"data/a.bin": "", "data/sub/b.log": "", **rules})
    assert [file.name for file in files_to_push(Path.cwd() / "data", ".", Path.cwd(), (), pytest.fail)] == names


def test_files_notes_an_ignored_folder_and_a_likely_secret():
    write({".gitignore": "data/", "data/sub/a": "", "src/.env": "", "src/.env.example": ""})
    names, (note,) = sent("data")
    assert names == [] and "`data/**`" in note
    assert sent("data/**") == (["data/sub/a"], [])
    names, (note,) = sent("src")
    assert names == ["src/.env", "src/.env.example"] and "sends src/.env, which" in note
    assert sent("src", "src/.env") == (names, [])
