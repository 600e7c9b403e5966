"""Reading which paths a git repository tracks, from its index.

The git program is not used, so that a folder has the same files and revision under cron, and where git is not
installed. The format is described in gitformat-index(5). Only the names are decoded, which keeps this quick.
"""

import os
import re
import struct
from pathlib import Path

_STAT_BYTES = 40
_EXTENDED_FLAG = 0x40


def git_folders(folder: str) -> tuple[Path, Path]:
    """Where git keeps the index of the work in `folder`, and where it keeps the settings that worktrees share."""
    git = Path(folder, ".git")
    if git.is_file():  # A submodule or a worktree.
        git = Path(folder, os.fsdecode(git.read_bytes()).removeprefix("gitdir:").strip())
    return git, git / (os.fsdecode((git / "commondir").read_bytes()).strip() if (git / "commondir").exists() else ".")


def tracked_paths(folder: str) -> list[str]:
    """The tracked paths, relative to `folder`, which holds a `.git`. Raises ValueError or OSError if it cannot tell."""
    git, common = git_folders(folder)
    if not (git / "index").exists():
        return []
    config = common / "config"
    sha256 = config.exists() and re.search(rb"(?im)^\s*objectformat\s*=\s*sha256", config.read_bytes())
    hash_bytes = 32 if sha256 else 20
    try:
        names, extensions = _read(git / "index", hash_bytes)
        link = extensions.get(b"link", b"")
        if any(link[:hash_bytes]):
            # A split index holds only the changes to a shared one.
            shared, _ = _read(git / f"sharedindex.{link[:hash_bytes].hex()}", hash_bytes)
            deleted = _set_bits(link[hash_bytes:], len(shared))
            names += [name for position, name in enumerate(shared) if position not in deleted]
    except (struct.error, IndexError):
        raise ValueError("the index is cut short") from None
    return os.fsdecode(b"\0".join(filter(None, names))).split("\0")


def _read(path: Path, hash_bytes: int) -> tuple[list[bytes], dict[bytes, bytes]]:
    """An index file's names, and its extensions by signature."""
    data = path.read_bytes()
    signature, version, entries = struct.unpack_from(">4sII", data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("the index has an unknown format")
    names, name, entry = [], b"", 12
    for _ in range(entries):
        flags = entry + _STAT_BYTES + hash_bytes
        start = flags + (4 if data[flags] & _EXTENDED_FLAG else 2)
        if version == 4:
            # The name is the previous one, less a number of bytes, plus a new ending.
            dropped = data[start] & 0x7F
            while data[start] & 0x80:
                start += 1
                dropped = (dropped + 1) << 7 | data[start] & 0x7F
            end = data.index(0, start + 1)
            name, entry = name[: len(name) - dropped] + data[start + 1 : end], end + 1
        else:
            end = data.index(0, start)
            name, entry = data[start:end], entry + (end - entry + 8) // 8 * 8
        names.append(name)
    extensions = {}
    while entry < len(data) - hash_bytes:
        signature, size = struct.unpack_from(">4sI", data, entry)
        extensions[signature] = data[entry + 8 : entry + 8 + size]
        entry += 8 + size
    return names, extensions


def _set_bits(bitmap: bytes, limit: int) -> set[int]:
    """Decode an EWAH bitmap, in which each marker word gives a run of equal words and a count of literal ones."""
    words = iter(struct.unpack_from(f">{int.from_bytes(bitmap[4:8])}Q", bitmap, 8))
    bits, position = set[int](), 0
    for marker in words:
        run_end = position + 64 * (marker >> 1 & 0xFFFFFFFF)
        if marker & 1:
            bits.update(range(position, min(run_end, limit)))
        position = run_end
        for _, word in zip(range(marker >> 33), words, strict=False):
            bits.update(position + bit for bit in range(64) if word >> bit & 1)
            position += 64
    return bits
