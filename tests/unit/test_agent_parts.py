"""The agent's pure parts, and the reading of commands that adoption rests on."""

import ast
import shlex
import sys
from types import SimpleNamespace

import pytest

from fleetctl.agent import RequestError, gpus, keeper, procs, smi, tail
from fleetctl.agent.adopt import WORKER
from fleetctl.agent.mask import Masker
from fleetctl.agent.programs import program
from fleetctl.remote.command_line import read_command
from tests.driver import ROOT


def test_the_agent_imports_only_the_standard_library_and_pynvml():
    imported = {
        name.partition(".")[0]
        for path in (ROOT / "fleetctl/agent").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8)))
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level)
        for name in ([node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names])
    }
    assert imported - sys.stdlib_module_names == {"pynvml"}


def test_restarts_wait_one_second_and_double_up_to_five_minutes():
    assert [keeper.backoff_s(failures, 0) for failures in (1, 2, 3, 9, 10, 5000)] == [1, 2, 4, 256, 300, 300]
    assert (keeper.backoff_s(1, 1), keeper.backoff_s(10, 1)) == (1.25, 300)


def test_a_process_name_may_hold_spaces_and_brackets():
    fields = ["Z", "7", "0", "9", *["0"] * 13, "1", "0", "1234", *["0"] * 30]
    process = procs.Process(42, f"42 (a) R (b) {' '.join(fields)}".encode())
    assert (process.name, process.parent, process.identity, process.dead) == (b"a) R (b", 7, [42, 1234], True)


@pytest.mark.parametrize(
    ("line", "runs"),
    [
        ("python3 worker.py --id 1", ("script", "worker.py", ["--id", "1"])),
        ("/opt/conda/bin/python3.11 -u -W ignore -Xfaulthandler w.py", ("script", "w.py", [])),
        ("python -um pkg.mod x", ("module", "pkg.mod", ["x"])),
        ("python -m torch.distributed.run --nproc 2 train.py x", ("script", "train.py", ["x"])),
        ("python /bin/accelerate launch -m pkg x", ("module", "pkg", ["x"])),
        ("bash -o pipefail run.sh", ("script", "run.sh", [])),
        ("./serve --fast", ("script", "./serve", ["--fast"])),
        ("python -c 'import worker' worker.py", None),
        ("bash -lc 'python worker.py'", None),
        ("vim worker.py", None),
    ],
)
def test_what_a_command_line_runs(line, runs):
    assert program(shlex.split(line)) == runs


@pytest.mark.parametrize(
    ("command", "folder", "script", "arguments"),
    [
        ("cd /app; python3 worker.py --id @", "/app", "worker.py", ("--id", "@")),
        ("cd $HOME/a && cd b && A=1 exec python -u w.py @ >log 2>&1", "~/a/b", "w.py", ("@",)),
        ("python setup.py\npython w.py \\\n  --id=@ | tee log # don't\npython report.py", ".", "w.py", ("--id=@",)),
        ("conda run -n env python w.py", ".", "w.py", ()),
        ("uv run --no-sync w.py @", ".", "w.py", ("@",)),
        ("timeout 1h ./run.sh @", ".", "./run.sh", ("@",)),
        ("vllm serve model", ".", None, ()),
    ],
)
def test_reading_a_pools_command(command, folder, script, arguments):
    reading = read_command(command.replace("@", WORKER))
    assert (reading.folder, reading.script) == (folder, script)
    assert reading.arguments == tuple(word.replace("@", WORKER) for word in arguments)


def test_nvidia_smi_rows_survive_text_where_numbers_should_be():
    parsed = smi.parse_gpus(
        "WARNING: infoROM is corrupted at gpu 0000:00:04.0\n"
        "0, GPU-a, 11441, [N/A], [Not Supported], [Unknown Error], 40, Exclusive_Process, [N/A], "
        "[N/A], [N/A], [N/A], [N/A], Tesla K80\n"
        "Unable to determine the device handle for GPU0000:41:00.0: Unknown Error\n"
        "2, GPU-c, 81920, 4, 81000, 0, [GPU requires reset], Default, Disabled, "
        "61.25, 250.00, 400.00, 0x0000000000000024, NVIDIA A100\n"
    )
    assert [(gpu["index"], gpu.get("fault")) for gpu in parsed] == [
        (0, None),
        (1, "Unknown Error"),
        (2, "GPU requires reset"),
    ]
    assert [parsed[0][key] for key in ("total_mib", "used_mib", "util", "mode")] == [11441, None, None, "exclusive"]
    sensors = ("temp_c", "power_w", "power_limit_w", "default_power_limit_w", "clock_reasons")
    assert [parsed[0][key] for key in sensors] == [40, None, None, None, None]
    assert [parsed[2][key] for key in sensors] == [None, 61.25, 250, 400, 0x24]


@pytest.mark.parametrize(
    ("printed", "logged"),
    [
        ("x postgres://me:long-password@db/a b y", "x *** y"),
        ("password long-password refused", "password *** refused"),
        ("url=postgres%3A%2F%2Fme%3Along-password%40db%2Fa%20b", "url=***"),
        ("postgres is down", "postgres is down"),
    ],
)
def test_masking_a_byte_at_a_time(printed, logged):
    masker = Masker(["postgres://me:long-password@db/a b"])
    output = b"".join(masker.feed(bytes([byte])) for byte in printed.encode()) + masker.feed(b"", final=True)
    assert output.decode() == logged


def test_a_gpu_reader_that_would_not_die_is_not_joined_by_another(monkeypatch):
    """Only a real driver can make a process unkillable, so its line of /proc is made up."""
    fields = ["D", "1", "0", "9", *["0"] * 13, "1", "0", "0", *["0"] * 8, "256", *["0"] * 20]
    table = SimpleNamespace(processes={9: procs.Process(9, f"9 (nvidia-smi) {' '.join(fields)}".encode())})
    monkeypatch.delattr("os.fork")
    with pytest.raises(RequestError, match="not responding"):
        gpus.read_gpus(SimpleNamespace(timeout_s=0), table)


def test_a_log_line_is_cut_at_its_limit(tmp_path):
    (tmp_path / "log").write_text("x" * 100_000 + "\nend\n")
    assert tail.last_lines(str(tmp_path / "log"), 100_005, 2, None) == ["x" * 16_384, "end"]
