"""Starting the simulated fleet in a temporary folder, and ending all of its processes afterwards."""

import asyncio
import contextlib
import ctypes
import json
import os
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Self

import asyncssh

from fleetctl import shell
from fleetctl.agent import procs
from fleetctl.demo import rig

_PR_SET_CHILD_SUBREAPER = 36
_RIG = Path(rig.__file__).parent
_RENTALS = (
    ("nc-048", "NVIDIA GeForce RTX 4090", 24564, 2, 0.71, "100 190 270 345 400 350 300 250"),
    ("nc-049", "NVIDIA GeForce RTX 3090", 24576, 1, 0.19, "110 200 170 145 120 100"),
    ("nc-050", "NVIDIA L40S", 46068, 1, 0.62, "140 260 370 365 360 355"),
    ("nc-051", "NVIDIA RTX A6000", 49140, 1, 0.45, "90 175 255 330 290 260 230"),
)
"""Each has a name, a GPU model, its memory, a count of GPUs, a price, and one GPU's rate with 1, 2, 3... workers."""
_WORKER = "python3 worker.py --worker-id {worker} --every 0.1 --say DATABASE_URL"
SHOWN_INVENTORY = f"""\
sources:
  - {{type: vast, label: "*neucodec*", name_from: 'nc-\\d+'}}
pools:
  encode:
    command: {_WORKER}
    workdir: app
    per_gpu: {{RTX 4090: 4, RTX 3090: 3, L40S: 4, RTX A6000: 5, default: 3}}
    vram: 3 GiB
    secrets: [DATABASE_URL]
    progress: 'processed (\\d+) shards'
"""
_REST_OF_INVENTORY = """\
    settle: 0.5s
    container_env: false

jobs:
  sweep:
    command: python3 worker.py --worker-id run_{task_number} --vram 9000 --seconds 0.5 --touch out/{seed}
    workdir: app
    each: {seed: 0..7}
    vram: 9000 MiB
    expect: out/{seed}
    container_env: false

# These keep the demo away from your own keys and keyring.
ssh: {key: id_ed25519, config: ssh_config, known_hosts: known_hosts}
secret_stores: [file]
"""


def _script(path: Path, *argv: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n')
    path.chmod(0o755)


class DemoFleet:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.project = folder / "project"
        """A folder with a training script, to submit from."""
        self.env: dict[str, str] = {}
        """The environment in which fleetctl sees this fleet and nothing else."""
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        # Keepers detach from their parents. As a subreaper, this process inherits them, and can find them all at the
        # end.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._stack.push_async_callback(self._end_processes)
        try:
            await self._build()
        except BaseException:
            await self._stack.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def _build(self) -> None:
        folder = self.folder
        key = asyncssh.generate_private_key("ssh-ed25519")
        (folder / "id_ed25519").touch(0o600)
        key.write_private_key(folder / "id_ed25519")
        (folder / "ssh_config").write_text("IdentityAgent none\nGlobalKnownHostsFile /dev/null\n")
        (folder / "inventory.yaml").write_text(SHOWN_INVENTORY + _REST_OF_INVENTORY)
        self.project.mkdir()
        shutil.copy(_RIG / "train.py", self.project)
        _script(folder / "bin/fleetctl", sys.executable, "-m", "fleetctl")
        _script(folder / "tools/nvidia-smi", sys.executable, "-IS", str(_RIG / "nvidia_smi.py"))
        (folder / "tools/python3").symlink_to(os.path.realpath(sys.executable))
        # An empty file makes loading NVML fail, so that the agent cannot see this machine's real GPUs.
        (folder / "tools/libnvidia-ml.so.1").touch()
        rows = [await self._start_host(*rental, key) for rental in _RENTALS]
        rows.append({"id": 9000052, "label": "neucodec-nc-052", "actual_status": "loading"})
        listing = json.dumps({"instances": rows, "next_token": None}).encode()

        async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
                await reader.readuntil(b"\r\n\r\n")
                writer.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(listing), listing))

        provider = await asyncio.start_server(answer, "127.0.0.1", 0)
        self._stack.callback(provider.close)
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
            **{f"XDG_{kind}_HOME": str(folder / kind.lower()) for kind in ("CONFIG", "STATE", "CACHE")},
            "PATH": f"{folder}/bin:{os.environ.get('PATH', os.defpath)}",
            "FLEETCTL_INVENTORY": str(folder / "inventory.yaml"),
            "PYTHON_KEYRING_BACKEND": "keyring.backends.fail.Keyring",
            "VAST_URL": f"http://127.0.0.1:{provider.sockets[0].getsockname()[1]}",
            "VAST_API_KEY": "simulated",
        }

    async def _start_host(
        self, name: str, model: str, mib: int, gpus: int, price: float, curve: str, key: asyncssh.SSHKey
    ) -> dict[str, object]:
        home = self.folder / "hosts" / name
        for part in ("app", "gpus/claims"):
            (home / part).mkdir(parents=True)
        (home / "gpus/gpus").write_text("".join(rig.gpu_line(model, mib) for _ in range(gpus)))
        (home / "gpus/curves").write_text(f"{curve}\n" * gpus)
        shutil.copy(_RIG / "worker.py", home / "app")
        env = {
            "HOME": str(home),
            "PATH": f"{self.folder}/tools:{os.defpath}",
            "LD_LIBRARY_PATH": ":".join(filter(None, [f"{self.folder}/tools", os.environ.get("LD_LIBRARY_PATH")])),
            "SIMULATED_GPUS": str(home / "gpus"),
        }
        # Start a worker by hand, so that the demo has one to adopt.
        worker = f"python3 -u worker.py --worker-id {name} --every 0.1 --children 2"
        by_hand = f"cd app; nohup {worker} >worker.log 2>&1 </dev/null &"
        await shell.run("sh", "-c", by_hand, timeout_s=10, cwd=home, env=env)
        server = await asyncssh.listen(
            "127.0.0.1",
            0,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            authorized_client_keys=asyncssh.import_authorized_keys(key.export_public_key().decode()),
            process_factory=lambda session: _serve(session, home, env),
            encoding=None,
            config=None,
            gss_host=None,
        )
        self._stack.callback(server.close)
        return {
            "id": 9000000 + int(name[3:]),
            "label": f"neucodec-{name}",
            "actual_status": "running",
            "gpu_name": model.removeprefix("NVIDIA ").removeprefix("GeForce "),
            "num_gpus": gpus,
            "dph_total": price,
            "public_ipaddr": "127.0.0.1",
            "ports": {"22/tcp": [{"HostPort": str(server.get_port())}]},
        }

    async def _end_processes(self) -> None:
        me = procs.find(os.getpid())
        assert me
        # No `await` until all are dead, so that a second Ctrl-C cannot cut this short.
        while found := [p for p in procs.ProcessTable().tree([me.identity]).values() if p.pid != me.pid]:
            for process in found:
                procs.send(process.identity, signal.SIGKILL)
            time.sleep(0.02)
        await asyncio.sleep(0.1)  # Let asyncio reap its own children first.
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


async def _serve(session: "asyncssh.SSHServerProcess[bytes]", home: Path, env: dict[str, str]) -> None:
    """Run a session's command and relay its streams, as sshd would."""
    pipe = asyncio.subprocess.PIPE
    argv = ("sh", "-c", session.command) if session.command else ("sh", "-i")
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=pipe, stdout=pipe, stderr=pipe, cwd=home, env=env, start_new_session=True
    )
    assert process.stdin and process.stdout and process.stderr

    async def feed(stdin: asyncio.StreamWriter) -> None:
        with contextlib.closing(stdin), contextlib.suppress(OSError, asyncssh.Error):
            while data := await session.stdin.read(1 << 16):
                stdin.write(data)
                await stdin.drain()

    async def relay(source: asyncio.StreamReader, target: "asyncssh.SSHWriter[bytes]") -> None:
        while data := await source.read(1 << 16):
            with contextlib.suppress(OSError, asyncssh.Error):
                target.write(data)
                await target.drain()

    feeding = asyncio.create_task(feed(process.stdin))
    try:
        await asyncio.gather(relay(process.stdout, session.stdout), relay(process.stderr, session.stderr))
        session.exit(await process.wait() & 255)
    finally:
        feeding.cancel()
        shell.release(process)
