"""Load the agent's bytecode from the cache, or ask for its source. This file is sent on every connection."""

from __future__ import annotations

import gc
import marshal
import os
import sys
import time
from _frozen_importlib import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


class MemoryImporter:
    """An importer for modules that are held in memory."""

    def __init__(self, codes: dict[str, bytes]) -> None:
        self.codes = codes

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.codes:
            return None
        return ModuleSpec(name, self, is_package=name == "agent")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(marshal.loads(self.codes[module.__name__]), module.__dict__)


def trusted(path: str | int) -> bool:
    info = os.stat(path)
    return info.st_uid == os.getuid() and not info.st_mode & 0o022


def fetch(token: str, early: list[bytes], timeout_s: float) -> bytes:
    """Ask for the source and compile it in a child, so that keepers do not inherit the compiler's memory."""
    os.write(1, f'\n{token}{{"need":1}}\n'.encode())
    for line in sys.stdin.buffer:
        if line.startswith(b"#"):
            break
        early.append(line)
    else:
        sys.exit()
    reader, writer = os.pipe()
    if not os.fork():
        import binascii
        import zlib

        codes = {}
        for name, source in marshal.loads(zlib.decompress(binascii.a2b_base64(line[1:]))).items():
            try:
                codes[name] = marshal.dumps(compile(source, name, "exec", dont_inherit=True, optimize=2))
            except SyntaxError:
                if name != "pynvml":  # If pynvml does not compile, nvidia-smi is used instead.
                    raise
        with open(writer, "wb") as pipe:
            pipe.write(marshal.dumps(codes))
        os._exit(0)
    os.close(writer)
    import select

    with open(reader, "rb") as pipe:
        # On a busy host this takes long, and silence would be taken for a lost connection.
        while not select.select([pipe], [], [], timeout_s / 4)[0]:
            os.write(1, f'\n{token}{{"beat":1}}\n'.encode())
        return pipe.read()


def store(folder: str, path: str, blob: bytes) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)
    if not trusted(folder):
        return
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(blob)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
    for old in os.scandir(folder):
        if old.stat().st_mtime < time.time() - 30 * 86400:
            os.unlink(old.path)


def boot(token: str, digest: str, timeout_s: float) -> None:
    # Most objects come from imports and live until the agent exits, so frequent garbage collection is wasted.
    gc.set_threshold(20_000)
    folder = (os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) + "/fleetctl/agent"
    path = f"{folder}/{digest}-{sys.implementation.name}-{sys.hexversion:x}"
    early: list[bytes] = []
    try:
        with open(path, "rb") as file:
            codes = trusted(folder) and trusted(file.fileno()) and marshal.loads(file.read())
    except (OSError, EOFError, ValueError, TypeError):
        codes = None
    if not isinstance(codes, dict):
        blob = fetch(token, early, timeout_s)
        codes = marshal.loads(blob)
        try:
            store(folder, path, blob)
        except OSError:
            pass
        del blob
    sys.meta_path.insert(0, MemoryImporter(codes))
    # From here on the pipe is read directly, so take what Python has already buffered.
    os.set_blocking(0, False)
    early.append(sys.stdin.buffer.read() or b"")
    os.set_blocking(0, True)
    __import__("agent.server").server.serve(token, b"".join(early), timeout_s)
