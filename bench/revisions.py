"""What it costs to freeze a tree of files that has not changed, beside only reading their sizes and times."""

import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from fleetctl.remote.manifest import collect
from fleetctl.store import trees

FILES, FILE_BYTES = 5000, 20_000


def _timed(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def freezing(rounds):
    with tempfile.TemporaryDirectory() as top, mock.patch.dict(os.environ, XDG_STATE_HOME=top, XDG_CACHE_HOME=top):
        project = Path(top, "project")
        for number in range(FILES):
            path = project / f"package{number // 50}/module{number}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.urandom(FILE_BYTES))
        (project / ".gitignore").write_text("*.pyc\n.venv/\nwandb/\n/data/\n*.ckpt\n")
        time.sleep(2.1)  # A file that has only just been written is not cached.

        def freeze():
            return trees.freeze(collect(["."], project, ()))

        def read_sizes_and_times():
            return [os.stat(os.path.join(folder, name)) for folder, _, names in os.walk(project) for name in names]

        first_s = _timed(freeze)
        samples = [(_timed(read_sizes_and_times), _timed(freeze)) for _ in range(3 * rounds)]
        assert len(trees.load(freeze())) == FILES + 1
    floor_s, again_s = map(statistics.median, zip(*samples, strict=True))
    print(f"\nfreezing {FILES:,} files, in CPU time: {first_s:.2f} s at first, and {again_s:.3f} s when unchanged,")
    print(f"which is {again_s / floor_s:.1f} x the {floor_s:.3f} s of reading their sizes and times")
