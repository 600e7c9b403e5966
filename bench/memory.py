"""The controller's peak memory on the largest job, and on host lists that are too large."""

import json

from bench.rig import raised

MOST_MB = 300
MILLION = 1_000_000
GRID = {"a": "1..100", "b": "1..100", "c": "1..100"}
JOBS = {
    "a range": {"command": "echo {n}", "each": {"n": f"1..{MILLION}"}},
    "a grid, with `expect`": {"command": "echo {a} {b} {c}", "each": GRID, "expect": "out/{task}.pt"},
    "a CSV file": {"command": "echo {path} {seed}", "each": "rows.csv"},
}


def _host_lists():
    yield "6 MB of short lines", "a\n" * 3 * MILLION
    yield "60 MB of short lines", "a\n" * 30 * MILLION
    yield "400,000 hosts, one a line", "".join(f"gpu{n} slots=8\n" for n in range(400_000))
    yield "400,000 hosts in a CSV", "host,user\n" + "".join(f"gpu{n},me\n" for n in range(400_000))
    yield "900,000 hosts in Ansible's JSON", json.dumps({"g": {"hosts": [f"gpu{n}" for n in range(900_000)]}})


def largest_inputs():
    peaks = []

    def row(what, sample):
        peaks.append(sample.peak_mb)
        print(f"| {what} | {sample.peak_mb:.0f} | {sample.cpu_s:.1f} |")

    print("\n| Input | Peak MB | CPU s |\n| --- | --- | --- |")
    with raised(1) as rig:
        (rig.folder / "rows.csv").write_text("path,seed\n" + "".join(f"data/{n}.wav,{n}\n" for n in range(MILLION)))
        for what, job in JOBS.items():
            rig.write(timeout="5m", jobs={"j": job})
            row(f"a million tasks from {what}", sample := rig.fleetctl("run", "j", "--dry-run"))
            assert "1,000,000 waiting" in sample.output
            row("the same with `--json`", sample := rig.fleetctl("run", "j", "--dry-run", "--json"))
            assert sample.output.count('"name": "j.') == MILLION
        rig.write(sources=[{"type": "file", "path": "list"}])
        for what, text in _host_lists():
            (rig.folder / "list").write_text(text)
            row(what, sample := rig.fleetctl("hosts", exit_status=1))
            assert "more than" in sample.output
    assert max(peaks) < MOST_MB
