"""A policy's own command."""

from types import SimpleNamespace

from fleetctl.model import Host, IdlePolicy, Rental
from fleetctl.providers import vast
from fleetctl.providers.account import Account
from fleetctl.releasing.calling import Caller
from fleetctl.store.releases import Pending


async def test_a_command_that_fails_does_not_show_the_accounts_key(tmp_path):
    rental, key = Rental("vast", "7"), "FAKE-SECRET-api-key"
    host = Host(name="n1", rental=rental, idle=IdlePolicy(1, "command", f"echo refused: --api-key {key} >&2; exit 3"))
    caller = Caller(SimpleNamespace(inventory=SimpleNamespace(path=tmp_path / "inventory.yaml")), None)
    pending = Pending(host="n1", rental=rental, action="command", account="", url="", token="t", at=0)

    answer = await caller.call(Account(vast, "http://127.0.0.1", key, "", {}), host, pending, lambda: True)

    assert answer[:2] == ("unclear", "the policy's command exited with status 3: refused: --api-key ***")
