"""Rates and the load of hosts, measured on real workers."""

from fleetctl import inventory
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from tests.driver import pool


async def test_a_count_has_the_counter_its_time_and_the_room_on_the_host(lab, ctl):
    host = lab.add()
    command = r"printf 'processed 1,200\n\rprocessed 1.25k shards'; exec python3 worker.py --every 999 --children 2"
    ctl.write(host, encode={**pool(per_gpu=1, progress=r"processed (\d+)"), "command": command})
    ctl("top-up")
    async with Controller(inventory.load(None)) as controller, open_session(controller, Selection(())) as session:
        await fanout.on_each_host(session, fanout.observe)
    snapshot = session.visits[0].snapshot
    (worker,) = snapshot.workers
    assert worker.count == 1250 and worker.launched_at - 1 < worker.counted_at <= snapshot.clock_s
    assert 2 < worker.rss_mib < 50
    assert 0 < snapshot.cores <= int(host.run("nproc")) and 0 < snapshot.free_memory_mib < snapshot.total_memory_mib
