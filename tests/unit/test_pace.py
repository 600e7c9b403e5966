"""The pace of logins, against modelled fleets on a virtual clock."""

import asyncio

from fleetctl.transport.pace import FIRST_TURNS, Pace
from tests.sim.clock import Loop

TIMEOUT_S = 15
STEPS = 6


def log_in(hosts, logins_per_s, rtt_s=0.05):
    """Each step of a live host's login queues for one bottleneck. Returns when each ended, and the longest silence."""

    async def all_of_them():
        loop, pace, bottleneck, silences = asyncio.get_running_loop(), Pace(), asyncio.Lock(), []
        began = loop.time()

        async def one(is_alive):
            turn = await pace.take(TIMEOUT_S)
            for _ in range(STEPS if is_alive else 0):
                asked = loop.time()
                await asyncio.sleep(rtt_s)
                async with bottleneck:
                    await asyncio.sleep(1 / logins_per_s / STEPS)
                silences.append(loop.time() - asked)
                turn.heard()
            await asyncio.sleep(0 if is_alive else TIMEOUT_S)
            turn.end(answered=is_alive)
            return loop.time() - began

        return await asyncio.gather(*map(one, hosts)), max(silences)

    with asyncio.Runner(loop_factory=Loop) as runner:
        return runner.run(all_of_them())


def test_a_slow_bottleneck_is_kept_busy_and_no_login_times_out():
    for logins_per_s in (3, 15):
        ends, silence_s = log_in([True] * 1000, logins_per_s)
        assert silence_s < TIMEOUT_S and max(ends) < 1.05 * 1000 / logins_per_s


def test_dead_hosts_hold_nobody_up_for_their_timeout():
    ends, _ = log_in([False] * 300 + [True] * 100, logins_per_s=200)
    assert max(ends[300:]) < TIMEOUT_S / 2


def test_more_logins_run_at_once_when_they_are_fast():
    ends, _ = log_in([True] * 2000, logins_per_s=10_000, rtt_s=1 / STEPS)
    assert max(ends) < 2000 / FIRST_TURNS / 2
