"""A command that lists the hosts, and the ways in which its listings go wrong."""

import asyncio
import contextlib
import json

from fleetctl import FleetError, shell

RENTALS, MACHINES, TAGS = "rentals", "machines", "tags"
"""It prints a provider's JSON or a table of hosts. With TAGS the inventory has the hosts too, and the pools are for
those that the source tags."""
_TAG = "listed"
_UNREAD = ("fails", "silent", "cut short", "slow", "hangs")
_WRONG = ("empty", "empty", "partial", "partial", "provisioning", "old address", "old machine")
FAILURES = ("fails", "silent", "cut short", "hangs")
_SLOW_S = 20


class Source:
    def __init__(self, world, kind):
        self._world, self.kind = world, kind
        self._fault = self._victim = None
        # A host that a listing lacks cannot be told from one whose tag was taken away on purpose.
        self.faults = _UNREAD if kind == TAGS else _UNREAD + _WRONG

    def keys(self, person, hosts, pools):
        """What the inventory has in place of its `hosts` and `pools`."""
        source = {"type": "command", "command": f"list-hosts {person}"}
        if self.kind != TAGS:
            return {"sources": [source], "pools": pools}
        tagged = {name: pool | {"hosts": f"tag:{_TAG}"} for name, pool in pools.items()}
        return {"hosts": hosts, "sources": [source | {"tags": [_TAG]}], "pools": tagged}

    @contextlib.contextmanager
    def failing(self, fault, victim):
        """`victim` is the host that a partial or stale listing is wrong about."""
        self._fault, self._victim = fault, victim
        try:
            yield
        finally:
            self._fault = self._victim = None

    async def answer(self, command, timeout_s):
        world, fault = self._world, self._fault
        text = self._text(world.prefixes[int(command.removeprefix("list-hosts "))])
        world.observer.listed(fault)
        await asyncio.sleep({"slow": _SLOW_S, "hangs": timeout_s}.get(fault, 0.05))
        if fault == "hangs":
            raise FleetError("command", f"it did not finish in {timeout_s:g} s")
        printed = {"fails": "", "silent": "", "cut short": '[{"id": 1, "lab', "empty": "[]"}.get(fault, text)
        return shell.Outcome(int(fault == "fails"), printed.encode(), b"")

    def _text(self, prefix):
        rows = []
        for number, name in enumerate([*self._world.hosts, *self._world.absent], 100):
            fault = self._fault if name == self._victim or self._fault == "provisioning" else None
            address = f"old-{name}" if fault in ("old address", "old machine") else name
            if fault != "partial":
                rows.append((number - 100 * (fault == "old machine"), prefix + name, address, fault != "provisioning"))
        if self.kind != RENTALS:
            lines = [f"{name},{address}" for _, name, address, running in rows if running]
            return "\n".join(["name,address", *lines]) if lines else "[]"
        # With a stopped rental in it, a listing that lacks the only host is still not empty.
        return json.dumps([_rental(*row) for row in [*rows, (999, "spare", "spare", False)]])


def _rental(number, label, address, running):
    status = "running" if running else "loading"
    return {"id": number, "label": label, "actual_status": status, "ssh_host": address, "ssh_port": 22}
