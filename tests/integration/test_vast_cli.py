"""Vast's own client against the simulated server: it vouches for the server, and its output works as a source."""

import json
import subprocess

import pytest

from fleetctl.inventory.schema import ProviderSource
from fleetctl.providers.registry import Accounts
from tests.driver import require_programs
from tests.integration.test_sources import VAST_ROUTES, failure, listing, routes
from tests.lab.provider import KEY, sample

COMMAND = {"type": "command", "command": "vastai show instances --raw"}


@pytest.fixture(autouse=True)
def vast(provider, monkeypatch):
    require_programs("vastai")
    provider.serve_vast(sample("vast-v1-page1")["instances"], sample("vast-v1-page2")["instances"])
    monkeypatch.setattr("fleetctl.providers.client.REQUEST_INTERVAL_S", 0.001)
    monkeypatch.setenv("VAST_API_KEY", KEY)
    monkeypatch.setenv("VAST_URL", provider.url)
    monkeypatch.setenv("VASTAI_NO_UPDATE_CHECK", "1")
    # Should the client ever ask for another address, the request ends at our server, which does not pass it on.
    monkeypatch.setenv("https_proxy", provider.url)
    monkeypatch.setenv("http_proxy", provider.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


async def test_the_client_and_the_api_source_give_the_same_hosts(provider):
    printed = await listing(COMMAND)
    pages = [request.query.get("after_token") for request in provider.requests if request.path == "/api/v1/instances/"]
    assert pages == [None, "FAKE-SECRET+cursor/1=="]
    fetched = await listing({"type": "vast"})
    assert routes(printed) == routes(fetched) == VAST_ROUTES

    def facts(found):
        return [(h.name, h.instance, h.login, h.usd_per_hour, h.listed_gpus, h.skipped) for h in found.hosts]

    assert facts(printed) == facts(fetched)


async def test_a_key_that_the_client_is_refused_is_no_empty_fleet(monkeypatch):
    monkeypatch.setenv("VAST_API_KEY", "another-key")
    assert "the command" in failure(await listing(COMMAND))


@pytest.mark.parametrize("action", ["stop", "destroy"])
async def test_our_stop_and_destroy_are_the_requests_that_the_client_sends(provider, action):
    row = sample("vast-v1-page1")["instances"][0]

    def sent():
        (request,) = (request for request in provider.requests if request.method != "GET")
        provider.requests.clear()
        headers = [request.headers.get(name) for name in ("Authorization", "Content-Type")]
        return request.method, request.path, request.query, json.loads(request.body), headers

    provider.rent_vast(theirs := [dict(row)])
    subprocess.run(["vastai", action, "instance", str(row["id"])], input=b"y\n", capture_output=True, check=True)
    expected = sent()
    provider.rent_vast(ours := [dict(row)])
    account = await Accounts(None, {}).account(ProviderSource(type="vast"))
    assert (await account.release(str(row["id"]), action, lambda: True)).outcome == "accepted"
    assert sent() == expected and ours == theirs != [row]
