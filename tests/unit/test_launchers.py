"""What a launcher script hands over to."""

import pytest

from fleetctl.agent.launchers import handovers
from fleetctl.agent.programs import ANY


@pytest.mark.parametrize(
    ("text", "becomes"),
    [
        ('exec python3 -u w.py --fast "$@"', ["script /work/w.py --fast --id 7"]),
        ('#!/bin/sh\nexec >log 2>&1\ncd "$(dirname "$0")"\nexec python w.py $2', ["script HERE/w.py 7"]),
        ('D="$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" &>/dev/null && pwd)"\nexec "$PY" "$D/w.py"', ["script HERE/w.py"]),
        ("D=$(dirname $(readlink -f $0)); exec $D/venv/bin/python ${D}/src/w.py", ["script HERE/src/w.py"]),
        ('shift\nexec env A=1 uv run "${SCRIPT:-w.py}" "$@"', ["script /work/w.py 7"]),
        ("if [ $# = 0 ]; then exec python -m a.b; else exec torchrun --nproc 2 w.py; fi", ["module a.b", "script /work/w.py"]),
        ('cd "$APP" && exec python w.py', ["script ?/w.py"]),
        ("exec vllm serve /models/x", ["program vllm serve /models/x"]),
        ("exec $CMD", ["program ?"]),
        ("cat <<E\ndon't\nE\nexec python w.py", ["program ?"]),
        ("#!/usr/bin/python3\nimport os\nos.execvp('python3', ['python3', 'w.py'])", ["program ?"]),
        ('exec bash "${0%/*}/inner" 1', ["script HERE/inner 1", "script /work/deep.py 1"]),
        ("(cd src && make)\nexec python w.py", ["script /work/w.py"]),
        ("pushd a; pushd b >/dev/null; popd\ncd c; cd -\nexec python w.py", ["script /work/a/w.py"]),
        ('CMD="python w.py --x 1"\nexec $CMD "$@"', ["script /work/w.py --x 1 --id 7"]),
        ('PY="uv run python"; N="a b.py"\nexec $PY "$N"', ["script /work/a b.py"]),
        ("if [ $X ]; then S=a.py; else\n S=b.py; fi\nexec python $S", ["script ?/?"]),
        ('exec > >(tee log) 2>&1\npython w.py', []),
        ("# exec python old.py\npython w.py", []),
    ],
)  # fmt: skip
def test_reading_a_launcher(tmp_path, text, becomes):
    folder = tmp_path / "a b"
    folder.mkdir()
    (folder / "run").write_text(text)
    (folder / "inner").write_text('exec python deep.py "$@"')
    found = [" ".join([h.kind, h.target, *h.arguments]) for h in handovers(f"{folder}/run", "/work", ["--id", "7"])]
    assert [line.replace(str(folder), "HERE").replace(ANY, "?") for line in found] == becomes
