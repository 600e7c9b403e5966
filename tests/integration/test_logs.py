"""`logs` when the log or its reader is disturbed."""

import re
import signal

from tests.driver import pool
from tests.lab import until


def test_a_stalled_reader_is_told_how_much_was_dropped(lab, ctl):
    host = lab.add()
    noisy = "yes $(printf %0999d 0) | head -c 70000000; echo last; touch written; sleep 1000"
    ctl.write(host, encode=pool(command=f"echo first; until [ -e go ]; do sleep 0.05; done; {noisy}", per_gpu=1))
    ctl("top-up")
    following = ctl.start("logs", "nc-048a", "-f", "--grep", "^(first|last)")
    until(lambda: following.output() == "first\n")
    (agent,) = until(lambda: len(agents := host.agents()) == 1 and agents)
    host.kill(agent, signal_name="STOP")
    host.path("/srv/app/go").touch()
    until(host.path("/srv/app/written").exists)
    host.kill(agent, signal_name="CONT")
    until(lambda: following.output().endswith("last\n"))
    (dropped,) = re.findall(r"([\d,]+) bytes of output were dropped", following.output())
    assert 19_900_000 < int(dropped.replace(",", "")) <= 20_000_000
    following.send_signal(signal.SIGINT)


def test_a_running_workers_log_can_be_read_after_it_was_deleted(lab, ctl):
    host = lab.add()
    host.by_hand("CUDA_VISIBLE_DEVICES=0 python3 -u worker.py --worker-id nc-048a --every 0.05", log="out.log")
    until(host.workers)
    ctl.write(host, encode=pool("--every 0.05"))
    ctl("top-up")
    for path in (host.path("/srv/app/out.log"), *host.state("logs/*")):
        path.unlink()
    for name in ("nc-048a", "nc-048b"):
        until(lambda name=name: "processed" in ctl("logs", name).stdout)
