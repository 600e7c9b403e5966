"""What a login rested on: the keys that were offered, and the host keys that were trusted.

A kept connection is used only while a new login would rest on the same.
"""

import os

from fleetctl.errors import FleetError
from fleetctl.transport.kept_messages import Borrow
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
            self._trust, self._read_at = Trust(), dict(stamps)
        host, found = request.host, []
        for route, _, endpoint in request.endpoints:
            try:
                expected = self._trust.expect(endpoint, host.instance if route in host.routes else None, host.name)
            except FleetError:
                return object()  # It equals nothing, so a new login reports the damage.
            found += [
                [key.public_data for key in keys] for keys in (expected.keys, expected.authorities, expected.revoked)
            ]
        return found
