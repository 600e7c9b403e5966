"""Sources. The providers' servers are simulated, and no host that they list is ever contacted."""

import asyncio
import json
import shlex
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest

from fleetctl import Fleet, inventory
from fleetctl.inventory.schema import SOURCE_TYPES, ProviderSource
from fleetctl.providers import client
from fleetctl.providers.registry import PROVIDERS
from fleetctl.secrets import Secrets
from fleetctl.sources import list_hosts
from tests.lab.provider import KEY, LISTINGS, sample

VAST_ROUTES = {
    "neucodec-nc-048": [("203.0.113.10", 40022), ("ssh4.example.com", 10048)],
    "neucodec-nc-049": [("ssh5.example.com", 10050)],
    "vast-9000051": [("203.0.113.10", 40122), ("ssh6.example.com", 10054)],
    "neucodec-nc-053": [("ssh7.example.com", 10059)],
}
ERRORS = sample("errors")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Returns the waits that the client asked for. None of them takes time."""
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(client, "asyncio", SimpleNamespace(sleep=sleep, timeout=asyncio.timeout))
    return waits


@pytest.fixture
def vast(provider, monkeypatch):
    provider.serve_vast(sample("vast-v1-page1")["instances"], sample("vast-v1-page2")["instances"])
    monkeypatch.setenv("VAST_API_KEY", KEY)
    monkeypatch.setenv("VAST_URL", provider.url)
    return provider


async def listing(*sources, **sections):
    Path("inventory.yaml").write_text(json.dumps({"sources": sources, **sections}))
    spec = inventory.load()
    found = await list_hosts(spec, Secrets(spec.secret_stores, Path()), {})
    assert "FAKE-SECRET" not in repr(found)
    return found


def routes(found):
    assert found.problems == ()
    return {host.name: [(r.address, r.port) for r in host.routes] for host in found.hosts if not host.skipped}


def failure(found):
    (problem,) = found.problems
    assert found.hosts == () and problem.fix
    return problem.message


async def test_vast_pages_give_every_route_in_order(vast):
    found = await listing({"type": "vast"})
    assert routes(found) == VAST_ROUTES
    assert (len(found.hosts), found.clashes) == (8, frozenset())
    assert sum(host.usd_per_hour for host in found.hosts if not host.skipped) == pytest.approx(4.80)
    assert [request.query.get("after_token") for request in vast.requests] == [None, "FAKE-SECRET+cursor/1=="]
    assert vast.requests[0].headers["User-Agent"].startswith("fleetctl/")


async def test_a_rented_host_keeps_its_provider_and_id(vast):
    found = await listing({"type": "vast"})
    host = next(host for host in found.hosts if host.name == "vast-9000051")
    assert (host.rental.provider, host.rental.id, host.instance) == ("vast", "9000051", "vast-9000051")


async def test_failures_are_keyed_by_the_names_that_the_history_stores():
    commands = [{"type": "command", "command": f"exit {status}"} for status in (3, 4)]
    found = await listing(*commands, {"type": "file", "path": "rack:1.txt"})
    assert len(found.problems) == 3
    names = [("source command", 1), ("source command", 2), ("source file rack", 1)]
    assert found.failures == dict(zip(names, found.problems, strict=True))


def test_the_schema_and_the_registry_name_the_same_providers():
    assert {name for name, kind in SOURCE_TYPES.items() if kind is ProviderSource} == PROVIDERS.keys()


async def test_hosts_says_what_was_left_out_and_why(vast):
    source = {"type": "vast", "label": "*neucodec*", "name_from": r"nc-\d+", "tags": ["rented"]}
    await listing(source)
    async with Fleet() as fleet:
        report = await fleet.hosts()
    assert [(h.name, h.state, h.user, h.port, h.tags) for h in report.hosts if h.state == "listed"] == [
        ("nc-048", "listed", "root", 40022, ("rented",)),
        ("nc-049", "listed", "root", 10050, ("rented",)),
        ("nc-053", "listed", "root", 10059, ("rented",)),
    ]
    reasons = {host.name: host.reason for host in report.hosts if host.state == "skipped"}
    assert reasons["nc-050"] == "Vast lists it as loading"
    assert reasons["vast-9000051"] == "it has no label to match *neucodec*"


async def test_a_label_is_only_ever_text(vast):
    vast.serve_vast([sample("vast-v1-page1")["instances"][0] | {"label": "-x $(reboot) [red]\x1b[2J ../é"}])
    assert list(routes(await listing({"type": "vast"}))) == ["x-reboot-red"]


@pytest.mark.parametrize(
    "row", [{"ssh_host": "-oProxyCommand=x"}, {"ssh_port": 70000}, {"ssh_host": "a b"}, {"ssh_port": None}]
)
async def test_an_unsound_address_is_never_a_route(vast, row):
    vast.serve_vast([sample("vast-v1-page1")["instances"][1] | row | {"ports": [22]}])
    assert (await listing({"type": "vast"})).hosts[0].skipped == "it has no SSH address yet"


@pytest.mark.parametrize(
    "case", [c for c in ERRORS["http"] if c["provider"] in ("vast", "any")], ids=lambda c: c["name"]
)
async def test_vast_errors_on_the_second_page(vast, case):
    vast.script = [None, case]
    found = await listing({"type": "vast"})
    if case["expect"] == "retry":
        assert routes(found) == VAST_ROUTES
        vast.script = [None, case] * 2 if case["status"] == 400 else [None, *[case] * client.ATTEMPTS]
        assert failure(await listing({"type": "vast"}))
    else:
        assert ("key was refused" in failure(found)) is (case["expect"] == "auth")
        assert len(vast.requests) == 2


@pytest.mark.parametrize(
    "body",
    [
        "<html>maintenance</html>",
        {"success": True},
        {"success": False, "instances": []},
        {"instances": None, "total_instances": 8},
        {"instances": [], "total_instances": 8},
        {"instances": [{"label": "no id"}]},
        {"instances": [], "next_token": "FAKE-SECRET+cursor/1=="},
    ],
    ids=str,
)
async def test_a_listing_is_whole_or_it_has_failed(vast, body):
    vast.script = [None, {"status": 200, "body": body}]
    assert "not whole" in failure(await listing({"type": "vast"}))


async def test_an_empty_account_is_no_failure(vast):
    vast.script = [{"status": 200, "body": {"instances": None, "total_instances": 0}}]
    assert routes(await listing({"type": "vast"})) == {}


async def test_the_key_follows_no_redirect_and_is_not_quoted(vast):
    vast.script = [{"status": 302, "headers": {"Location": vast.url + "/elsewhere"}, "body": f"see {KEY}"}]
    assert "HTTP 302: see ***" in failure(await listing({"type": "vast"}))
    assert len(vast.requests) == 1


async def test_a_provider_that_is_down(vast, dead_port):
    assert "cannot reach" in failure(await listing({"type": "vast", "url": f"http://127.0.0.1:{dead_port}"}))


@pytest.mark.parametrize("path", [".config/vastai/vast_api_key", ".vast_api_key"])
async def test_the_key_comes_from_where_the_vast_cli_keeps_it(vast, home, monkeypatch, path):
    monkeypatch.delenv("VAST_API_KEY")
    assert "VAST_API_KEY was not found" in failure(await listing({"type": "vast"}))
    (home / path).parent.mkdir(parents=True, exist_ok=True)
    (home / path).write_text(KEY + "\n")
    assert routes(await listing({"type": "vast"})) == VAST_ROUTES


async def test_a_saved_listing_from_a_file_or_a_command():
    path = str(LISTINGS / "vast-cli-raw.json")
    assert routes(await listing({"type": "file", "path": path})) == VAST_ROUTES
    command = f"echo 'Session expired, using the API key'; cat {shlex.quote(path)}"
    assert routes(await listing({"type": "command", "command": command})) == VAST_ROUTES
    assert "one page" in failure(await listing({"type": "file", "path": str(LISTINGS / "vast-v1-page1.json")}))
    assert "cut short" in failure(await listing({"type": "command", "command": f"head -c 900 {shlex.quote(path)}"}))


@pytest.mark.parametrize("case", ERRORS["vast_cli"], ids=lambda case: case["name"])
async def test_the_vast_cli_fails_with_exit_status_0(case):
    command = f"printf %s {shlex.quote(case['stdout'])}; printf %s {shlex.quote(case['stderr'])} >&2"
    found = await listing({"type": "command", "command": command})
    assert (found.hosts, bool(found.problems)) == ((), case["expect"] == "failed")


async def test_a_failed_command_is_quoted_without_its_key():
    command = "echo gpu1; echo 'url: /api?api_key=FAKE-SECRET failed' >&2; exit 3"
    assert "status 3: url: /api?api_key=*** failed" in failure(await listing({"type": "command", "command": command}))


async def test_a_host_list_and_whose_settings_win():
    Path("hosts.txt").write_bytes(b"\xef\xbb\xbfgpu[1-2]  # rack 4\r\n\r\n# old\r\nme@box:23\r\n")
    source = {"type": "file", "path": "hosts.txt", "user": "source", "tags": "lab"}
    found = await listing(source, ssh={"user": "all", "timeout": 3}, hosts=["solo"])
    assert [(h.name, h.login.user, h.login.timeout, h.tags) for h in found.hosts] == [
        ("solo", "all", 3, ()),
        ("gpu1", "source", 3, ("lab",)),
        ("gpu2", "source", 3, ("lab",)),
        ("box-23", "me", 3, ("lab",)),
    ]
    Path("hosts.txt").write_text("gpu1\nwhat is this?\n")
    assert "hosts.txt:2" in failure(await listing(source))


@pytest.fixture
def runpod(provider, monkeypatch):
    def answer(request):
        assert request.headers["Authorization"] == f"Bearer {KEY}"
        second = request.query.get("cursor") == "FAKE-SECRET+cursor/2=="
        name = {"/v2/pods/podaaaa0005": "pod", "/v2/pods": "page2" if second else "page1"}[request.path]
        return {"status": 200, "body": sample(f"runpod-v2-{name}")}

    provider.answer = answer
    monkeypatch.setenv("RUNPOD_API_KEY", KEY)
    monkeypatch.setenv("RUNPOD_REST_V2_API_URL", provider.url + "/v2")
    return provider


RUNPOD_ROUTES = {
    "neucodec-rp-001": [("203.0.113.30", 34446)],
    "neucodec-rp-005": [("203.0.113.31", 17445)],
    "cpu-box": [("203.0.113.32", 30022)],
}
LAMBDA_ROUTES = {"neucodec-ll-001": [("203.0.113.50", 22)], f"lambda-a{2:031}": [("203.0.113.51", 22)]}


async def test_runpod_uses_direct_ssh_only_and_asks_once_for_a_missing_address(runpod):
    found = await listing({"type": "runpod"})
    assert routes(found) == RUNPOD_ROUTES
    assert [host.skipped for host in found.hosts[1:3]] == [
        "no direct SSH: expose 22/tcp on the pod",
        "RunPod lists it as exited",
    ]
    assert (found.hosts[4].listed_gpus, found.hosts[4].usd_per_hour) == ("8 x NVIDIA H100 80GB HBM3", 23.92)
    assert runpod.requests[0].query["includeClusterPods"] == "true"
    runpod.requests.clear()
    async with Fleet() as fleet:
        await fleet.hosts()
        await fleet.hosts()
    assert [request.path for request in runpod.requests].count("/v2/pods/podaaaa0005") == 1


async def test_a_pod_that_has_gone_meanwhile_is_left_out_and_a_missing_cursor_is_a_failure(runpod):
    runpod.script = [None, None, {"status": 404, "body": {}}]
    assert set(routes(await listing({"type": "runpod"}))) == {"neucodec-rp-001", "cpu-box"}
    runpod.script = [{"status": 200, "body": {"pods": [], "pagination": {"hasNextPage": True}}}]
    assert "not whole" in failure(await listing({"type": "runpod"}))


async def test_a_refused_token_outside_the_pages_is_a_failure_like_any_other(runpod):
    runpod.script = [None, None, {"status": 400, "body": {"error": "invalid_token"}}]
    assert "HTTP 400" in failure(await listing({"type": "runpod"}))


@pytest.mark.parametrize("text", [f'apikey = "{KEY}"', f'apiKey = ""\n[default]\napi_key = "{KEY}"'])
async def test_runpods_key_comes_from_either_of_its_tools(runpod, home, monkeypatch, text):
    monkeypatch.delenv("RUNPOD_API_KEY")
    (home / ".runpod").mkdir()
    (home / ".runpod/config.toml").write_text(text)
    assert routes(await listing({"type": "runpod"})) == RUNPOD_ROUTES


async def test_lambda_prices_are_in_cents_and_its_user_is_ubuntu(provider, home):
    rows = sample("lambda-instances")["data"]
    provider.script = [
        {"status": 200, "body": {"data": rows[:1], "page_token": "a+b"}},
        {"status": 200, "body": {"data": rows[1:4]}},
    ]
    (home / ".lambda_cloud").mkdir()
    (home / ".lambda_cloud/lambda_keys").write_text(f"api_key = {KEY}\n")
    found = await listing({"type": "lambda", "url": provider.url})
    assert routes(found) == LAMBDA_ROUTES
    assert [(host.login.user, host.usd_per_hour) for host in found.hosts[:2]] == [("ubuntu", 23.92), ("ubuntu", 1.29)]
    assert [(r.path, r.query) for r in provider.requests] == [
        ("/api/v1/instances", {}),
        ("/api/v1/instances", {"page_token": "a+b"}),
    ]
    assert (
        routes(await listing({"type": "file", "path": str(LISTINGS / "lambda-instances.json")})).items()
        > LAMBDA_ROUTES.items()
    )


@pytest.mark.parametrize(
    "case", [c for c in ERRORS["http"] if c["provider"] in ("runpod", "lambda")], ids=lambda c: c["name"]
)
async def test_runpods_and_lambdas_errors(provider, monkeypatch, case):
    monkeypatch.setenv(f"{case['provider'].upper()}_API_KEY", KEY)
    provider.script = [case, {"status": 200, "body": {"pods": [], "data": []}}]
    found = await listing({"type": case["provider"], "url": provider.url})
    if case["expect"] == "retry":
        assert routes(found) == {}
    else:
        assert ("key was refused" in failure(found)) is (case["expect"] == "auth")


async def test_a_listing_with_no_last_page_is_cut_off(vast, monkeypatch):
    monkeypatch.setattr(client, "MAX_PAGES", 5)
    vast.answer = lambda _: {"status": 200, "body": {"instances": [], "next_token": str(len(vast.requests))}}
    assert "more than 5 pages" in failure(await listing({"type": "vast"}))


async def test_two_sources_on_one_account_share_one_fetch(vast):
    found = await listing({"type": "vast", "label": "*048"}, {"type": "vast", "label": "*053", "url": vast.url + "/"})
    assert (list(routes(found)), len(vast.requests)) == (["neucodec-nc-048", "neucodec-nc-053"], 2)


@pytest.mark.parametrize("as_date", [False, True], ids=["seconds", "a date"])
async def test_retry_after_is_waited_for_or_kept_for_later_listings(vast, quick, monkeypatch, home, as_date):
    def limited(seconds):
        header = formatdate(time.time() + seconds, usegmt=True) if as_date else str(seconds)
        return [{"status": 429, "headers": {"Retry-After": header}, "body": ""}]

    vast.script = limited(50)
    assert routes(await listing({"type": "vast"})) == VAST_ROUTES
    assert 30 < quick[0] <= 50
    vast.script, vast.requests = limited(600), []
    for _ in range(2):
        assert "asked for a pause" in failure(await listing({"type": "vast"}))
    assert len(vast.requests) == 1
    assert not any(KEY in f"{path} {path.read_text()}" for path in home.rglob("*") if path.is_file())
    later = time.time() + 601
    monkeypatch.setattr(time, "time", lambda: later)
    assert routes(await listing({"type": "vast"})) == VAST_ROUTES


async def test_an_inactive_lambda_account_is_not_a_bad_key(provider, monkeypatch):
    monkeypatch.setenv("LAMBDA_API_KEY", KEY)
    provider.script = [case for case in ERRORS["http"] if case["name"] == "lambda-403"]
    found = await listing({"type": "lambda", "url": provider.url})
    assert "account is not active" in failure(found) and "payment" in found.problems[0].fix


async def test_a_stopped_rentals_disk_is_said_to_be_billed(provider, monkeypatch):
    monkeypatch.setenv("VAST_API_KEY", KEY)
    rows = [{"id": 1, "actual_status": "exited", "storage_total_cost": 0.05}, {"id": 2, "actual_status": "loading"}]
    provider.serve_vast(rows)
    await listing({"type": "vast", "url": provider.url})
    async with Fleet() as fleet:
        report = await fleet.ps()
    assert [host.reason for host in report.hosts] == [
        "Vast lists it as exited, and its disk is still billed",
        "Vast lists it as loading",
    ]
    (note,) = report.notes
    assert note.endswith("about $1.20 a day in all: vast-1.")
    pod = {"id": "a", "status": "EXITED"}
    assert PROVIDERS["runpod"].to_instance(pod).billed_disk is None
    disk = PROVIDERS["runpod"].to_instance(pod | {"mounts": {"persistent": {"size": 360}}}).billed_disk
    assert disk.usd_per_hour == pytest.approx(0.1)
