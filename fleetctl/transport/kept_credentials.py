"""What a login rested on: the keys that were offered, and the host keys that were trusted.

A kept connection is used only while a new login would rest on the same.
"""

import os

from fleetctl.errors import FleetError
from fleetctl.transport.kept_messages import Borrow
from fleetctl.transport.pins import Pins
from fleetctl.transport.ssh_config import Endpoint
from fleetctl.transport.trust import Trust


def stamp(path: str | os.PathLike[str]) -> tuple[int, int, int] | None:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_ino, info.st_size, info.st_ctime_ns


class Credentials:
    def __init__(self) -> None:
        self._trust = Trust()
        self._read_at: dict[str, object] = {}
        """The stamps of the known_hosts files that `_trust` may have read."""
        self._pins = Pins().path
        self._pins_read_at = stamp(self._pins)
        self._found: dict[tuple[Endpoint, str | None], object] = {}
        """A search in a hashed known_hosts file hashes once for each line, so it is repeated only after a change."""

    def key_files(self, request: Borrow) -> object:
        paths = []
        for *_, endpoint in request.endpoints:
            for key in (endpoint.key,) if endpoint.key else endpoint.identity_files:
                paths += [key, f"{key}-cert.pub"]
            paths += endpoint.certificate_files
        return list(map(stamp, paths))

    def host_keys(self, request: Borrow) -> object:
        """The keys themselves are compared, because their files also change whenever another host is added."""
        stamps = {path: stamp(path) for *_, endpoint in request.endpoints for path in endpoint.known_hosts}
        if any(self._read_at.setdefault(path, now) != now for path, now in stamps.items()):
            self._trust, self._read_at, self._found = Trust(), dict(stamps), {}
        if (pins_now := stamp(self._pins)) != self._pins_read_at:
            self._pins_read_at, self._found = pins_now, {}
        host, found = request.host, []
        for route, _, endpoint in request.endpoints:
            wanted = endpoint, host.instance if route in host.routes else None
            if wanted not in self._found:
                try:
                    expected = self._trust.expect(*wanted, host.name)
                except FleetError:
                    return object()  # It equals nothing, so a new login reports the damage.
                kinds = expected.keys, expected.authorities, expected.revoked
                self._found[wanted] = [[key.public_data for key in keys] for keys in kinds]
            found.append(self._found[wanted])
        return found
