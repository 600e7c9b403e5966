"""From real passes over a real host to the report, its page, the digest and the heartbeat."""

import json
import subprocess
import time
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest

from bench import history as made_up
from fleetctl import Fleet, UsageError, inventory
from fleetctl.commands.fill import rebalance
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.store import history
from fleetctl.store.history import Event
from fleetctl.store.ledger import Crashes, Series
from tests.driver import pool, require_programs
from tests.lab import until
from tests.lab.provider import KEY, vast_row

MARKUP = '</td><script>document.title="x"</script><img src=x> & "{{ 7*7 }}"'
# The first run does 5 units and crashes. The second resumes from a checkpoint, does 3, resets, and does 10.
WORKER = """
[ -e crashed ] || {
  until [ -e go ]; do sleep 0.05; done; seq -f 'done %g' 5; echo last words; touch crashed; kill -SEGV $$; }
seq -f 'done %g' 900 903; seq -f 'done %g' 10; exec sleep 1000
"""


async def test_the_report_accounts_for_real_passes(lab, ctl, provider, monkeypatch):
    host = lab.add()
    monkeypatch.setenv("VAST_API_KEY", KEY)
    monkeypatch.setenv("BEAT", f"{provider.url}/FAKE-SECRET")
    rows = [vast_row(host, "nc-048", dph_total=3600)]

    def list_rentals():
        provider.serve_vast(rows)
        listing = provider.answer
        provider.answer = lambda r: {"status": 200, "body": "ok"} if r.path == "/FAKE-SECRET" else listing(r)

    list_rentals()
    ctl.write(
        sources=[{"type": "vast", "url": provider.url}],
        notify={"command": "cat >>told", "heartbeat": {"secret": "BEAT"}},
        encode=pool(command=WORKER, per_gpu=1, progress=r"done (\d+)"),
    )
    async with Fleet() as fleet:
        assert (await fleet.rebalance()).ok
        host.path("/srv/app/go").touch()
        until(lambda: any("done 10\n" in log.read_text() for log in host.path("/root/.local").rglob("nc-048a.log")))
        rows.append({**rows[0], "id": 7, "label": "nc-007", "actual_status": "exited", "storage_total_cost": 0})
        list_rentals()
        for dry_run in (False, True, False):
            assert (await fleet.rebalance(dry_run=dry_run)).ok
    requests = len(provider.requests)
    period = ctl.json("report")["report"]
    assert [(work["units"], work["crashes"]) for work in period["pools"]] == [(18, 1)]
    assert (period["usd"], period["idle_usd"]) == (pytest.approx(period["observed_s"], abs=0.01), 0)
    assert [(crash["cause"], crash["last_line"]) for crash in period["crashes"]] == [("SIGSEGV", "last words")]
    assert (ctl.folder / "told").read_text().splitlines()[1:] == [
        f"nc-007 has joined (vast-7, {rows[0]['num_gpus']} x {rows[0]['gpu_name']}, $3600.00 an hour)",
        "nc-048a of the pool encode crashed (SIGSEGV): last words",
    ]
    assert len(provider.requests) == requests and sum(r.path == "/FAKE-SECRET" for r in provider.requests) == 3


async def test_a_digest_goes_out_once_and_a_failed_heartbeat_keeps_its_address(ctl, provider, dead_port, monkeypatch):
    Path("none.json").write_text('{"instances": [], "total_instances": 0}')
    notify = {"command": "test -e listening && cat >>told", "digest": "24h", "heartbeat": {"secret": "BEAT"}}
    ctl.write(sources=[{"type": "file", "path": "none.json"}], notify=notify, encode=pool())
    monkeypatch.setenv("BEAT", f"{provider.url}/FAKE-SECRET")
    began = time.time()

    async def errors_after(hours):
        clock = SimpleNamespace(time=lambda: began + 3600 * hours, monotonic=time.monotonic)
        async with Controller(inventory.load(), clock=clock) as controller:
            report = await rebalance(controller, Selection(), dry_run=False)
        assert "FAKE-SECRET" not in json.dumps(report.to_dict())
        return [error.code for error in report.errors]

    assert [await errors_after(hours) for hours in (0, 23.9, 24.1)] == [[], [], ["notify"]]
    Path("listening").touch()
    for hours, digests in [(24.2, 1), (24.3, 1), (48.05, 2), (200, 3), (201, 3)]:
        assert (await errors_after(hours), Path("told").read_text().count("the last")) == ([], digests)
    provider.script = [{"status": 404, "body": "/FAKE-SECRET"}]
    assert await errors_after(202) == ["heartbeat"]
    for address in (f"http://127.0.0.1:{dead_port}/FAKE-SECRET", "FAKE-SECRET"):
        monkeypatch.setenv("BEAT", address)
        assert await errors_after(202) == ["heartbeat"]
    for wrong in (f"{provider.url}/FAKE-SECRET", {"secret": f"{provider.url}/FAKE-SECRET"}):
        ctl.write("a", notify={"heartbeat": wrong})
        with pytest.raises(UsageError, match="the name of a secret") as refused:
            Fleet()
        assert "FAKE-SECRET" not in repr(refused.value.problem())


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def of_class(self, name):
        return [attributes for _, attributes in self.elements if attributes.get("class") == name]


async def test_the_page_shows_gaps_and_keeps_text_as_text_in_chromium(ctl, tmp_path):
    require_programs("chromium")
    ctl.write("unused")
    path, now = Path("inventory.yaml"), time.time()
    made_up.write(path, 3, 24, now, skipped=range(8, 14), steady=True)
    with history.opened(path) as journal:
        journal.ledger.add_crashes(Series("vast-9000000", MARKUP, "encode"), Crashes("SIGSEGV", 1, now, "w", MARKUP))
        journal.add([Event(now, "job_failed", None, None, MARKUP)])
    assert "cost about $" in ctl("report", "--since", "2h", "--html", "page.html").stdout
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking", "--disable-component-update"]
    browser = [
        "chromium",
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        f"--user-data-dir={tmp_path}/profile",
        *offline,
    ]
    shown = subprocess.run(
        [*browser, "--dump-dom", Path("page.html").resolve().as_uri()], capture_output=True, check=True
    )
    page = Page(shown.stdout.decode())
    assert page.texts.count(MARKUP) == 3
    assert not [tag for tag, attributes in page.elements if tag == "script" or {"src", "href"} & set(attributes)]
    # Spend, idle spend, workers and rate each break off once, and each of the three plots marks that gap.
    assert [line["d"].count("M") for line in page.of_class("line")] == [2] * 4
    assert sum("width: 29.16" in gap["style"] for gap in page.of_class("gap")) == 3
    async with Fleet() as fleet:
        for wrong in ({"html": path}, {"html": "."}, {"since": "soon"}, {"since": 0}):
            with pytest.raises(UsageError):
                await fleet.report(**wrong)
