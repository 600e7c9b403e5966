"""A network that has only loopback, for programs that are not ours and might look elsewhere."""

import contextlib
import ctypes
import fcntl
import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
NET = Path("/proc/thread-self/net")


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


@contextlib.contextmanager
def loopback_only():
    """Moves this thread, and so whatever it starts, into a new network namespace."""
    with open("/proc/thread-self/ns/net") as former:
        _call("unshare", CLONE_NEWNET)
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            yield
        finally:
            _call("setns", former.fileno(), CLONE_NEWNET)


def attempts_to_leave():
    """How often the kernel has found no route to an IPv4 address here, which is any but loopback's."""
    names, values = (line.split() for line in (NET / "snmp").read_text().splitlines() if line.startswith("Ip:"))
    return int(values[names.index("OutNoRoutes")])


def listening_addresses():
    found = set()
    for table in NET.glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A":
                digits = row[1].partition(":")[0]
                words = (int(digits[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(digits), 8))
                address = ipaddress.ip_address(b"".join(words))
                found.add(getattr(address, "ipv4_mapped", None) or address)
    return found
