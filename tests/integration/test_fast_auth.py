"""The login requests that reach a server. These fail if the private parts of asyncssh that fast_auth uses change."""

import asyncssh
import pytest

from fleetctl.transport.fast_auth import FastAuthClient

RIGHT, WRONG = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))

CASES = {
    "asyncssh alone takes three requests": (False, [RIGHT], ["none", "question", "signature"], True),
    "the first request is signed": (True, [RIGHT], ["signature"], True),
    "a refused key costs one request": (True, [WRONG, RIGHT], ["signature", "signature"], True),
    "the method none comes last, and only once": (True, [WRONG], ["signature", "none"], False),
}


@pytest.mark.parametrize(("fast", "keys", "expected", "accepted"), CASES.values(), ids=CASES)
async def test_login_requests(monkeypatch, fast, keys, expected, accepted):
    requests = []
    handle = asyncssh.connection.lookup_server_auth

    def record(connection, user, method, packet):
        if method == b"publickey":
            requests.append("signature" if packet.get_remaining_payload()[0] else "question")
        else:
            requests.append(method.decode())
        return handle(connection, user, method, packet)

    monkeypatch.setattr(asyncssh.connection, "lookup_server_auth", record)
    host_key, pairs = asyncssh.generate_private_key("ssh-ed25519"), asyncssh.load_keypairs(keys)
    authorized = asyncssh.import_authorized_keys(RIGHT.export_public_key().decode())
    async with asyncssh.listen(
        "127.0.0.1", 0, server_host_keys=[host_key], authorized_client_keys=authorized, config=None, gss_host=None
    ) as server:
        try:
            async with asyncssh.connect(
                "127.0.0.1",
                server.get_port(),
                username="dev",
                client_keys=pairs,
                client_factory=(lambda: FastAuthClient(lambda key: False, pairs, lambda: None)) if fast else None,
                known_hosts=([host_key.convert_to_public()], [], []),
                preferred_auth=["publickey"],
                config=None,
                agent_path=None,
                gss_host=None,
                x509_trusted_certs=None,
            ):
                logged_in = True
        except asyncssh.PermissionDenied:
            logged_in = False
    assert (requests, logged_in) == (expected, accepted)
