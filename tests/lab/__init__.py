"""Real OpenSSH servers on loopback, each in its own PID, mount and host-name namespace. Only the GPUs are simulated.

It needs root, gcc and openssh-server, and changes nothing outside its folder. A host's /root, /home, /srv and /tmp
are folders of its own. The key logs in as root, dev or other. As in many containers, PID 1 never reaps.

NVML is `nvml.c`, which the real nvidia-ml-py loads. nvidia-smi and the worker are those of fleetctl.demo.rig.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from fleetctl.demo import rig
from fleetctl.transport import bootstrap

HERE = Path(__file__).parent
RIG = Path(rig.__file__).parent
USERS = {"dev": 4242, "other": 4243}
RTX_4090 = ("NVIDIA GeForce RTX 4090", 24564)
RTX_3090 = ("NVIDIA GeForce RTX 3090", 24576)
L40S = ("NVIDIA L40S", 46068)
A6000 = ("NVIDIA RTX A6000", 49140)
A100 = ("NVIDIA A100-SXM4-80GB", 81920)
_CLONE_NEWNS = 0x20000

BOOT = """
set -e
hostname "$1"
mount -t tmpfs tmpfs /run; mkdir /run/sshd /run/lab /run/host /run/tools
mount -t tmpfs tmpfs /dev/shm
mount --bind "$2" /run/host
mount --bind "$3" /run/tools
mount --bind /run/host/lab /run/lab
mount --bind /run/tools/bin /usr/local/bin
mount --bind "/run/tools/$4" /usr/local/lib
mount --bind /run/tools/ld.so.cache /etc/ld.so.cache
mount --bind /run/host/passwd /etc/passwd
cd /
. /run/host/early.sh
for d in root home srv tmp; do mount --bind /run/host/$d /$d; done
. /run/host/late.sh
/usr/sbin/sshd -f /run/host/sshd_config -E /run/host/sshd.log
exec sleep infinity
"""


def unavailable():
    if os.geteuid():
        return "the OpenSSH lab needs root"
    missing = [tool for tool in ("/usr/sbin/sshd", "gcc", "unshare", "nsenter", "setpriv") if not shutil.which(tool)]
    return f"the OpenSSH lab needs {', '.join(missing)}" if missing else None


def keep_mounts_private():
    """From now on, only this thread and what it starts see what it mounts, and the mounts end with them."""
    # Python has os.unshare only from 3.12.
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
        sys.exit(f"the OpenSSH lab needs a mount namespace of its own: {os.strerror(ctypes.get_errno())}")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


def until(condition, timeout_s=30):
    """Wait for a condition, and return its value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true after {timeout_s} s"
        time.sleep(0.02)
    return value


def keygen(path, *options):
    for old in (path, Path(f"{path}.pub")):
        old.unlink(missing_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", *options, "-f", path], check=True)
    return path


def reserve_port():
    """A socket that is bound and not listening: it refuses connections, and keeps its port for whoever reuses it."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return held


def build_tools(tools):
    for name in ("bin", "lib", "no-lib"):
        (tools / name).mkdir(parents=True)
    smi = tools / "bin/nvidia-smi"
    smi.write_text("#!/usr/bin/python3 -IS\n" + (RIG / "nvidia_smi.py").read_text())
    smi.chmod(0o755)
    library = tools / "lib/libnvidia-ml.so.1"
    gcc = ["gcc", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, HERE / "nvml.c"]
    subprocess.run(gcc, check=True)
    # Only our folder is indexed, so that a machine's own NVIDIA library stays out of sight.
    (tools / "ld.so.conf").write_text("/usr/local/lib\n")
    index = 'mount --bind "$1/lib" /usr/local/lib && ldconfig -X -i -f "$1/ld.so.conf" -C "$1/ld.so.cache"'
    subprocess.run(["unshare", "--mount", "sh", "-c", index, "sh", tools], check=True)
    return tools


def compile_agent(tools):
    """Hosts with these tools begin with the agent in root's cache, as after a first contact."""
    subprocess.run(
        ["sh", "-c", bootstrap.script("/usr/bin/python3")],
        input=bootstrap.loader("token", 60) + bootstrap.payload(),
        env={"HOME": str(tools), "PATH": "/usr/bin:/bin"},
        capture_output=True,
        check=True,
    )
    assert any((tools / ".cache/fleetctl/agent").iterdir())


def _project_mounts():
    """The project and its Python may lie where a host cannot see, or only root can read, so it gets them in /mnt."""
    packages = next(path for path in sys.path if path.endswith("site-packages"))
    parts = {"site": packages, "fleetctl": RIG.parent.parent, "python": sys.base_prefix}
    mounts = (f"mkdir /mnt/{name}; mount --rbind '{path}' /mnt/{name}\n" for name, path in parts.items())
    return "mount -t tmpfs tmpfs /mnt\n" + "".join(mounts)


class Process(NamedTuple):
    pid: int
    parent: int
    argv: list
    env: dict

    def option(self, flag):
        return self.argv[self.argv.index(flag) + 1] if flag in self.argv[:-1] else None


class Host:
    def __init__(
        self,
        lab,
        name,
        gpus=(RTX_4090,),
        nvml=True,
        container=False,
        shell="/bin/bash",
        sshd="",
        early="",
        late="",
        env=None,
        with_fleetctl=False,
        cached_agent=True,
    ):
        """`early` and `late` are shell lines for the boot, before and after the host's own folders are mounted."""
        self.lab, self.name, self.nvml, self.env = lab, name, nvml, env or {}
        self.folder = folder = lab.folder / "hosts" / name
        self._port = reserve_port()
        self.port = self._port.getsockname()[1]
        self._outer = None
        for part in ("root", "home", "srv/app", "tmp", "lab/claims"):
            (folder / part).mkdir(parents=True)
        for part in ("tmp", "srv/app", "lab/claims"):
            (folder / part).chmod(0o1777)
        if cached_agent and (lab.tools / ".cache").exists():
            shutil.copytree(lab.tools / ".cache", folder / "root/.cache")
        accounts = [f"root:*:0:0::/root:{shell}", "sshd:*:999:65534::/run/sshd:/usr/sbin/nologin"]
        for user, uid in USERS.items():
            (folder / "home" / user).mkdir()
            os.chown(folder / "home" / user, uid, 100)
            accounts.append(f"{user}:*:{uid}:100::/home/{user}:{shell}")
        (folder / "passwd").write_text("\n".join(accounts) + "\n")
        (folder / "early.sh").write_text(_project_mounts() * with_fleetctl + early)
        (folder / "late.sh").write_text(late)
        shutil.copy(RIG / "worker.py", folder / "srv/app")
        shutil.copy(f"{lab.key}.pub", folder / "authorized_keys")
        (folder / "lab/gpus").write_text("".join(rig.gpu_line(*card) for card in gpus))
        if container:
            (folder / "lab/container").touch()
        keygen(folder / "host_key")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey /run/host/host_key\n"
            "AuthorizedKeysFile /run/host/authorized_keys\nPermitRootLogin prohibit-password\n"
            f"PasswordAuthentication no\nKbdInteractiveAuthentication no\nStrictModes no\nUsePAM no\n{sshd}\n"
        )

    @property
    def entry(self):
        """The host, for an inventory."""
        return {"name": self.name, "address": "127.0.0.1", "port": self.port}

    @property
    def public_key(self):
        return " ".join((self.folder / "host_key.pub").read_text().split()[:2])

    def boot(self, wait=True):
        namespaces = ["unshare", "--pid", "--mount", "--uts", "--fork", "--kill-child", "--mount-proc"]
        arguments = [self.name, self.folder, self.lab.tools, "lib" if self.nvml else "no-lib"]
        with (self.folder / "boot.log").open("a") as log:
            # If the tests are killed, their hosts go with them.
            self._outer = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *namespaces, "sh", "-c", BOOT, "sh", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", **self.env},
            )
        if wait:
            self.wait()

    def wait(self):
        def booted():
            """The host's first process has reached the last line of BOOT, so tests see it unchanged from now on."""
            assert self._outer.poll() is None, (self.folder / "boot.log").read_text()
            with contextlib.suppress(OSError, ValueError):
                self.init = int(Path(f"/proc/{self._outer.pid}/task/{self._outer.pid}/children").read_text())
                return Path(f"/proc/{self.init}/cmdline").read_text() == "sleep\0infinity\0"

        until(lambda: booted() and "listening" in self.sshd_log(), 60)

    def sshd_log(self):
        return (self.folder / "sshd.log").read_text()

    def halt(self):
        if self._outer and self._outer.poll() is None:
            for child in Path(f"/proc/{self._outer.pid}/task/{self._outer.pid}/children").read_text().split():
                handle = os.pidfd_open(int(child))
                signal.pidfd_send_signal(handle, signal.SIGKILL)
                select.select([handle], [], [], 30)
                os.close(handle)
            self._outer.kill()
            self._outer.wait()
        (self.folder / "sshd.log").write_text("")

    def reboot(self, new_key=False):
        self.halt()
        if new_key:
            keygen(self.folder / "host_key")
        self.boot()

    def inside(self, *command, user="root"):
        """A command line that runs in the host, without SSH."""
        home = "/root" if user == "root" else f"/home/{user}"
        identity = [] if user == "root" else ["-S", str(USERS[user]), "-G", "100"]
        env = ["env", "-i", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", f"HOME={home}"]
        return ["nsenter", "-t", str(self.init), "-p", "-m", "-u", *identity, *env, *command]

    def fleetctl(self, *arguments, user="root", env=(), through=()):
        """The command line of a controller on this host, which must be `with_fleetctl`."""
        settings = ["PYTHONPATH=/mnt:/mnt/site", "LD_LIBRARY_PATH=/mnt/python/lib", *env]
        python = "/mnt/python/bin/python{}.{}".format(*sys.version_info)
        return self.inside(*through, "env", "-C", "/tmp", *settings, python, "-m", "fleetctl", *arguments, user=user)

    def run(self, script, user="root"):
        command = self.inside("bash", "-c", script, user=user)
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def by_hand(self, command, user="root", log="/dev/null"):
        """Start something in /srv/app as a person would."""
        self.run(f"cd /srv/app; setsid nohup env {command} >{log} 2>&1 </dev/null &", user)

    def kill(self, *pids, signal_name="KILL"):
        self.run(f"kill -{signal_name} {' '.join(map(str, pids))} || true")

    def path(self, path):
        """A path of the host's, from outside."""
        return Path(f"/proc/{self.init}/root{path}")

    def set_card(self, index, **changes):
        fields = ("name", "uuid", "total", "used", "util", "mode", "health")
        cards = [dict(zip(fields, line.split("|"), strict=True)) for line in self.cards()]
        cards[index].update(changes)
        (self.folder / "lab/gpus").write_text("".join("|".join(map(str, card.values())) + "\n" for card in cards))

    def set_curves(self, *curves):
        """For each GPU, the units a second that its workers do together, at a count of 1, 2, 3..."""
        (self.folder / "lab/curves").write_text("".join(" ".join(map(str, curve)) + "\n" for curve in curves))

    def cards(self):
        return (self.folder / "lab/gpus").read_text().splitlines()

    def processes(self):
        """From the host's /proc, with no code of the product's."""
        found = []
        for entry in self.path("/proc").iterdir():
            if entry.name.isdigit():
                with contextlib.suppress(OSError, ValueError):
                    state, parent = (entry / "stat").read_text().rpartition(")")[2].split()[:2]
                    argv = (entry / "cmdline").read_bytes().decode(errors="replace").rstrip("\0").split("\0")
                    pairs = (entry / "environ").read_bytes().decode(errors="replace").split("\0")
                    env = dict(pair.split("=", 1) for pair in pairs if "=" in pair)
                    found += [] if state in "ZX" else [Process(int(entry.name), int(parent), argv, env)]
        return found

    def running(self, script="worker.py"):
        """Every process of a Python script, forks included."""
        return [p for p in self.processes() if "python" in p.argv[0] and script in p.argv[1:3]]

    def workers(self, script="worker.py"):
        """The top process of each."""
        matching = self.running(script)
        return [process for process in matching if process.parent not in {other.pid for other in matching}]

    def layout(self):
        """The ids of the workers on each value of CUDA_VISIBLE_DEVICES."""
        cards = {}
        for worker in sorted(self.workers(), key=lambda worker: worker.option("--worker-id") or ""):
            cards.setdefault(worker.env.get("CUDA_VISIBLE_DEVICES"), []).append(worker.option("--worker-id"))
        return cards

    def worker(self, name):
        return next((worker for worker in self.workers() if worker.option("--worker-id") == name), None)

    def keepers(self):
        return {p.argv[0].split()[1]: p.pid for p in self.processes() if p.argv[0].startswith("fleetctl-keeper ")}

    def agents(self):
        """Not their forks, which look the same until they have become keepers."""
        parents = {p.pid: p.parent for p in self.processes() if "-ISc" in p.argv}
        return [pid for pid, parent in parents.items() if parent not in (1, *parents)]

    def state(self, pattern):
        """Files in root's state folder."""
        return sorted(self.path("/root/.local/state/fleetctl/hosts").glob(f"*-{self.name}/{pattern}"))


class Lab:
    def __init__(self, folder, tools):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.tools, self.hosts = folder, tools, []
        self.key = keygen(folder / "id_ed25519")

    def add(self, name="nc-048", **options):
        return self.add_many([name], **options)[0]

    def add_many(self, names, **options):
        hosts = [Host(self, name, **options) for name in names]
        self.hosts += hosts
        for host in hosts:
            host.boot(wait=False)
        for host in hosts:
            host.wait()
        return hosts

    def close(self):
        for host in self.hosts:
            host.halt()
            host._port.close()
