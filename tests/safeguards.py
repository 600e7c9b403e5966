"""The agent with one safeguard taken out, to show that the simulation and the chaos run notice."""

from pathlib import Path
from typing import NamedTuple

AGENT = Path(__file__).parent.parent / "fleetctl/agent"


class Safeguard(NamedTuple):
    file: str
    text: str
    instead: str


SAFEGUARDS = {
    "host-lock": Safeguard("locks.py", "fcntl.flock(", 'name == "host" or fcntl.flock('),
    "start-time": Safeguard("procs.py", "return [self.pid, self.ticks]", "return [self.pid, 0]"),
}


def agent_source(file, without=None):
    source, safeguard = (AGENT / file).read_text(), SAFEGUARDS.get(without)
    if safeguard is None or safeguard.file != file:
        return source
    assert source.count(safeguard.text) == 1
    return source.replace(safeguard.text, safeguard.instead)
