"""The driver's process list: reading it on every driver, naming who holds a GPU, and workers that choose their own."""

import subprocess

from tests.driver import WORKER, acted, pool, steps
from tests.lab import HERE, RTX_4090, until


def await_claims(host, number):
    until(lambda: sum(bool(path.read_text()) for path in host.path("/run/lab/claims").iterdir()) == number)


def column(report, rows, field):
    return [row[field] for row in report["hosts"][0][rows]]


def test_the_process_list_is_read_on_old_drivers_and_never_misread(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool("--vram 100", per_gpu=3))
    ctl("top-up")
    await_claims(host, 3)
    host.path("/run/lab/long-entries").touch()
    assert column(ctl.json("ps"), "workers", "used_mib") == [100] * 3
    host.run("mount -t tmpfs tmpfs /usr/local/bin")
    report = ctl.json("ps")
    assert column(report, "workers", "used_mib") == [None] * 3
    assert report["notes"] == ["nc-048: the driver's list of processes cannot be read. Upgrade the driver."]
    host.path("/run/lab/long-entries").unlink()
    for version in (2, 1):
        library = host.folder / f"lab/nvml{version}.so"
        gcc = ["gcc", "-shared", "-fPIC", f"-DPROCESS_CALLS={version}", "-o", library, HERE / "nvml.c"]
        subprocess.run(gcc, check=True)
        host.run(f"mount --bind /run/lab/{library.name} /usr/local/lib/libnvidia-ml.so.1")
        assert column(ctl.json("ps"), "workers", "used_mib") == [100] * 3


def test_gpus_names_the_user_and_the_program_but_no_argument(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 2)
    for _ in range(2):
        host.by_hand("python3 worker.py --vram 2048 --token FAKE-SECRET", user="other")
    titled = "open('/proc/self/comm', 'w').write('job FAKE-SECRET'); import worker; worker.main()"
    host.by_hand(f'CUDA_VISIBLE_DEVICES=1 python3 -Bc "{titled}" --vram 100', user="dev")
    await_claims(host, 3)
    ctl.write(host, ssh={"user": "dev"})
    assert column(ctl.json("gpus"), "gpus", "others") == [
        [{"user": "other", "program": "python3", "used_mib": 4096}],
        [{"user": "dev", "program": "job", "used_mib": 100}],
    ]
    assert "other's python3 (4.0 GiB)\n" in ctl("gpus").stdout
    host.path("/run/lab/container").touch()
    assert column(ctl.json("gpus"), "gpus", "others") == [None, None]
    assert "others (4.0 GiB)" in ctl("gpus").stdout


def test_a_worker_that_chooses_its_gpu_is_shown_there_and_causes_no_churn(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 2)
    ctl.write(host, encode=pool(command=f"env CUDA_VISIBLE_DEVICES=0 {WORKER}", per_gpu=1))
    ctl("top-up")
    await_claims(host, 2)
    report = ctl.json("rebalance")
    assert report["hosts"][0]["steps"] == []
    assert column(report, "workers", "gpus") == [[0], [0]]
    assert (column(report, "gpus", "running"), column(report, "gpus", "others_mib")) == ([2, 0], [0, 0])
    (note,) = report["notes"]
    assert note.startswith("nc-048b: given GPU 1, but the driver shows GPU 0 in use")
    assert acted(ctl.json("restart", "nc-048b"), "start") == ["nc-048b"]
    assert len(host.workers()) == 2


def test_the_gpu_that_a_worker_chose_is_not_filled_a_second_time(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 2)
    chooses = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '1'; import worker; worker.main()"
    host.path("/srv/app/chooser.py").write_text(chooses)
    host.by_hand("CUDA_VISIBLE_DEVICES=0 python3 chooser.py")
    await_claims(host, 1)
    ctl.write(host, encode=pool(command="python3 chooser.py", per_gpu=1))
    assert [step["gpus"] for step in steps(ctl.json("top-up", "--dry-run"), "start")] == [[0]]


def test_an_unreachable_hosts_price_stays_in_the_summary(lab, ctl, dead_port):
    down = {"name": "down", "address": "127.0.0.1", "port": dead_port, "usd_per_hour": 2}
    ctl.write(lab.add().entry | {"usd_per_hour": 0.5}, down, encode=pool())
    rows = [(row["model"], row["target"], row["usd_per_hour"]) for row in ctl.json("ps", status=1)["summary"]]
    assert rows == [("RTX 4090", 2, 0.5), ("unknown", None, 2)]
    text = ctl("ps", status=1).stdout
    assert next(line for line in text.splitlines() if line.startswith("total")).split()[-1] == "2.50"
    assert "1 host unreachable (down), still billed at $2.00 an hour" in text
