"""A job's new folder is filled from what earlier jobs left on the host, and only the rest is sent."""

import json
import os
import random
from pathlib import Path

NAMES = ["big.bin", "deleted.txt", "edited.txt", "lib/piped.txt", "lib/tool.sh", "work.sh"]


def test_a_second_job_sends_only_what_the_host_lacks(lab, ctl):
    host = lab.add()
    Path("lib").mkdir()
    for name in NAMES:
        Path(name).write_text(f"# {name}\n")
    Path("big.bin").write_bytes(random.Random(0).randbytes(600_000))
    Path("lib/tool.sh").chmod(0o755)
    # The host's Python is started through a script that keeps a copy of all that the agent is sent.
    (host.folder / "root/python").write_text('#!/bin/sh\ntee ~/received | python3 "$@"\n')
    (host.folder / "root/python").chmod(0o755)
    job = {"command": "sh work.sh", "files": ["*.*", "lib"], "workdir": "runs/{run}"}
    ctl.write(host, ssh={"python": "/root/python"}, jobs=dict.fromkeys("abcd", job))

    def run(name):
        """The job's folder, the names of the files that the host received, and the number of all the bytes."""
        ctl("run", name)
        (folder,) = (host.folder / "root/runs").glob(f"{name}-*")
        assert sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()) == NAMES
        assert all((folder / name).read_bytes() == Path(name).read_bytes() for name in NAMES)
        assert [name for name in NAMES if os.access(folder / name, os.X_OK)] == ["lib/tool.sh"]
        assert {(folder / name).stat().st_nlink for name in NAMES} == {1}
        received = (host.folder / "root/received").read_bytes()
        puts = [json.loads(line) for line in received.splitlines() if line.startswith(b'{"op":"put"')]
        return folder, [chunk["name"] for put in puts for chunk in put["args"]["chunks"]], len(received)

    first, _, received = run("a")
    assert received > 600_000
    for record in host.state("file_sets/*"):
        os.utime(record, (1, 1))
    Path("work.sh").write_text("true\n")
    second, copied, received = run("b")
    assert copied == ["work.sh"] and received < 20_000

    for folder in (first, second):
        before = (folder / "edited.txt").stat()
        (folder / "edited.txt").write_text("# EDITED.txt\n")
        os.utime(folder / "edited.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
        (folder / "deleted.txt").unlink()
        (folder / "lib/piped.txt").unlink()
        os.mkfifo(folder / "lib/piped.txt")
    (second / "big.bin").write_bytes(bytes(600_000))
    _, copied, received = run("c")
    assert copied == ["deleted.txt", "edited.txt", "lib/piped.txt"] and received < 20_000
    assert run("d")[1] == []
