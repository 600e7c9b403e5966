"""The agent's leases on a job's files."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from fleetctl.agent import RequestError
from fleetctl.agent.records import Records
from fleetctl.agent.server import Server


def test_a_lease_that_cannot_be_written_leaves_the_host_unlocked():
    server = Server(SimpleNamespace(timeout_s=1, polls=range))
    in_the_way = Path(Records("leases").path("any")).parent
    in_the_way.parent.mkdir(parents=True, exist_ok=True)
    in_the_way.symlink_to("nowhere")
    with pytest.raises(RequestError, match="cannot write"):
        server.do_lease_files({"owner": "o", "job": "j", "file_set": "f", "folder": None, "files": []})
    lock = server.locks.take("host")
    assert lock is not None
    os.close(lock)
