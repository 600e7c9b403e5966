"""Freezing files in the state folder, and the cache of their digests."""

import os
import shutil
from pathlib import Path

import pytest

from fleetctl import FleetError, files
from fleetctl.agent import transfer
from fleetctl.remote.manifest import collect
from fleetctl.store import digests, trees


def listed(**contents):
    for name, text in contents.items():
        Path(name).write_text(text)
    return collect(["."], Path.cwd(), ())


def contents(name):
    return {file.name: Path(file.path).read_text() for file in trees.load(name)}


def stored(kind):
    return sorted(path for path in (files.state_folder() / "revisions" / kind).rglob("*") if path.is_file())


def test_a_tree_outlives_edits_and_each_content_is_stored_once():
    first = trees.freeze(listed(a="one", b="one", c="two"))
    os.unlink("c")
    second = trees.freeze(listed(a="three"))
    assert contents(first) == {"a": "one", "b": "one", "c": "two"}
    assert contents(second) == {"a": "three", "b": "one"}
    assert len(stored("objects")) == 3


@pytest.mark.parametrize("kind", ["objects", "trees"])
@pytest.mark.parametrize(
    ("harm", "word"),
    [(Path.unlink, "missing"), (lambda path: path.write_text(""), "damaged"), (lambda path: path.write_text("eno"), "damaged")],
    ids=["deleted", "emptied", "same size"],
)  # fmt: skip
def test_damage_is_an_error_and_freezing_again_repairs_it(kind, harm, word):
    name = trees.freeze(listed(a="one"))
    harm(*stored(kind))
    with pytest.raises(FleetError, match=word):
        trees.load(name)
    assert trees.freeze(listed()) == name and contents(name) == {"a": "one"}


def test_a_state_folder_that_was_copied_without_its_times_is_whole():
    name = trees.freeze(listed(a="one"))
    moved = files.state_folder().rename(files.state_folder().with_name("moved"))
    shutil.copytree(moved, files.state_folder(), copy_function=shutil.copy)
    assert contents(name) == {"a": "one"}


def test_a_file_that_changes_while_it_is_frozen_is_refused():
    before = listed(a="one")
    Path("a").write_text("two")
    with pytest.raises(FleetError, match="changed while it was being frozen"):
        trees.freeze(before)
    assert stored("objects") == stored("trees") == []


def test_only_changed_files_are_read_again(monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_S", -1)
    trees.freeze(listed(a="one", b="two"))
    read, file_digest = [], transfer.file_digest
    monkeypatch.setattr(transfer, "file_digest", lambda path: read.append(Path(path).name) or file_digest(path))
    trees.freeze(listed())
    assert read == []
    assert contents(trees.freeze(listed(b="three"))) == {"a": "one", "b": "three"} and "a" not in read


def test_an_edit_that_keeps_the_size_and_the_mtime_is_seen():
    (before,), times = listed(a="one"), os.stat("a")
    Path("a").write_text("two")
    os.utime("a", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert listed()[0].digest != before.digest
