"""What `clean` keeps in the controller's state folder."""

import asyncio
import contextlib

import pytest

from fleetctl import files, inventory
from fleetctl.agent.sweep import Sweep
from fleetctl.agent.transfer import file_digest
from fleetctl.cleaning.state_folder import clean_state_folder
from fleetctl.model import LocalFile, PoolHistory, Snapshot, Verdict
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.store import trees
from fleetctl.store.jobs import JobEntry, JobStore, Request, Revision
from fleetctl.store.pools import PoolStore, Remembered, StoredRevision
from fleetctl.store.tasks import TaskEntry
from fleetctl.store.tree_locks import TreesInUse

FAR_FUTURE = 1e11


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.yaml").write_text("hosts: [127.0.0.1]\npools: {p: {command: x, per_gpu: 1}}")
    return tmp_path / "a.yaml"


def listed(path, *texts):
    for text in texts:
        path.with_name(text).write_text(text)
    return [LocalFile(t, str(path.with_name(t)), len(t), 0o644, file_digest(str(path.with_name(t)))) for t in texts]


def revision(path, *texts):
    return Revision("x", None, None, {}, None, None, (), trees.freeze(listed(path, *texts)))


def save_job(path, name, state, *texts):
    keys = {"params": {}, "command": "x", "split": None, "shards": None, "revision": "r"}
    entry = JobEntry(owner=name, name=name, label=name, revisions={"r": revision(path, name, *texts)}, **keys)
    with contextlib.closing(JobStore(path)) as store:
        store.save(entry, [TaskEntry(number=0, state=state)])
    files.write_private(files.state_folder() / f"controllers/{name}.log", "")


def clean(path, snapshot=Snapshot(gpus=()), before=FAR_FUTURE):  # noqa: B008
    """Returns the frozen contents that are left, and the session."""

    async def run():
        async with Controller(inventory.load(path)) as controller, open_session(controller, Selection()) as session:
            session.visits[0].snapshot = snapshot
            clean_state_folder(session, Sweep(before, dry_run=False))
        return session

    session = asyncio.run(run())
    return {found.read_text() for found in trees.folder().glob("objects/*/*")}, session


def test_only_this_inventorys_finished_jobs_lose_their_files(path):
    for state in ("done", "failed", "cancelled", "waiting"):
        save_job(path, state, state, "shared")
    save_job(path.with_name("b.yaml"), "theirs", "done")
    with contextlib.closing(JobStore(path)) as store:
        store.add_request("done", Request(revision=revision(path, "asked")))
    assert "done" in clean(path, before=1.5e9)[0]
    assert clean(path)[0] == {"failed", "cancelled", "waiting", "shared", "theirs", "asked"}
    assert files.names_in(files.state_folder() / "controllers") == [
        "cancelled.log",
        "failed.log",
        "theirs.log",
        "waiting.log",
    ]


def test_a_pool_keeps_its_good_and_rejected_revisions_and_those_that_a_host_names(path):
    stored = {name: StoredRevision({}, revision(path, name).tree) for name in ("old", "good", "bad", "there", "theirs")}
    PoolStore(path.with_name("b.yaml")).update("p", lambda _: Remembered(), {"theirs": stored.pop("theirs")})
    PoolStore(path).update("p", lambda _: Remembered(("good",), {"bad": Verdict(True, 1)}), stored)
    left, session = clean(path, snapshot=None)
    assert "old" in left and "not all of its hosts" in session.notes[0]
    left, _ = clean(path, Snapshot(gpus=(), pools={"p": PoolHistory(good=("there-0123abcd",))}))
    assert left == {"good", "bad", "there", "theirs"}


def test_files_that_a_command_is_freezing_or_using_stay(path):
    revision(path, "reused", "unused")
    with contextlib.closing(TreesInUse()) as in_use:
        in_use.add(trees.name_of(listed(path, "reused")))
        left, session = clean(path)
        assert left == {"reused", "unused"} and "is freezing" in session.notes[0]
        revision(path, "reused")
        assert clean(path)[0] == {"reused"}
    assert clean(path)[0] == set()


@pytest.mark.parametrize("name", ["jobs.sqlite", "pools/other/p+1.json", "revisions/trees/0123.json"])
def test_a_record_that_cannot_be_read_keeps_every_frozen_file(path, name):
    revision(path, "unused")
    files.write_private(files.state_folder() / name, "damaged " * 100)
    left, session = clean(path)
    assert left == {"unused"} and name in session.problems[0].message
