"""Running a pool's `backlog` command, and reading the number that it prints.

A backlog of 0 can end a rental, so output that could mean anything else is refused.
"""

import re
import shutil
import signal
from decimal import Decimal
from pathlib import Path

from fleetctl import shell
from fleetctl.errors import FleetError
from fleetctl.inventory.backlog import Backlog
from fleetctl.providers.client import redact
from fleetctl.text import excerpt

_MOST = 1e18
_LONGEST_OUTPUT = 100_000
_NUMBER = re.compile(r"(-?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?(?:[eE][+-]?\d{1,2})?)([kKMG]?)", re.ASCII)
_FACTORS = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9}
_WRAPPINGS = (
    r"\(integer\) (.+)",  # redis-cli
    r'"(.+)"',  # a string in JSON
    r".+\n-+\n(.+)\n\(1 row\)",  # psql without -t
)
_PRINT_ONE = "make it print only the number of units that are left"


def _runs(program: str, command: str) -> bool:
    return re.search(rf"(?<![\w.-]){program}(?![\w./-])", command) is not None


def _count_of_wc(lines: list[str]) -> str | None:
    """Read one count and a file's name, or such lines and their total."""
    rows = [re.fullmatch(r"([0-9]{1,18})\s+(?![0-9]+(?:\s|$)).+", line) for line in lines]
    counts = [int(row[1]) for row in rows if row]
    if len(counts) < len(lines):
        return None
    adds_up = lines[-1].split()[1:] == ["total"] and sum(counts[:-1]) == counts[-1]
    return str(counts[-1]) if len(counts) == 1 or adds_up else None


def units_in(output: str, command: str) -> float:
    """The number that a command printed. A number with a word after it is read only from `wc`."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    if not lines:
        raise FleetError("backlog", "it printed nothing", "make it print 0 when no work is left")
    text = "\n".join(lines)
    if _runs("wc", command):
        text = _count_of_wc(lines) or text
    text = next((found[1] for pattern in _WRAPPINGS if (found := re.fullmatch(pattern, text))), text)
    number = _NUMBER.fullmatch(text) if len(text) < 40 else None
    printed = f"it printed `{excerpt(redact(' '.join(lines)))}`"
    if not number:
        raise FleetError("backlog", f"{printed}, which is not one number", _PRINT_ONE)
    if text.startswith("-"):
        raise FleetError("backlog", f"{printed}, which is negative", _PRINT_ONE)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise FleetError("backlog", f"{printed}, whose point may mark thousands or a fraction", "print a whole number")
    units = float(Decimal(number[1].replace(",", "")) * _FACTORS[number[2]])
    if units > _MOST:
        raise FleetError("backlog", f"{printed}, which is too large to be a count", _PRINT_ONE)
    return units


async def read_backlog(backlog: Backlog, folder: Path) -> float:
    """Any failing line or stage makes the backlog unknown, because `broken | wc -l` prints 0."""
    interpreter = ("bash", "-eo", "pipefail") if shutil.which("bash") else ("sh", "-e")
    ran = await shell.run(*interpreter, "-c", backlog.command, timeout_s=backlog.timeout_s, cwd=folder)
    complaint = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    # grep reports that nothing matched with status 1, and `head` ends the stage before it with SIGPIPE.
    no_match = ran.status == 1 and not complaint and ran.stdout.strip() == b"0" and _runs("[ef]?grep", backlog.command)
    if ran.status not in (0, 128 + signal.SIGPIPE) and not no_match:
        detail = f": {excerpt(redact(complaint))}" if complaint else ""
        raise FleetError("backlog", f"it exited with status {ran.status}{detail}", "run the command by hand")
    if len(ran.stdout) > _LONGEST_OUTPUT:
        raise FleetError("backlog", f"it printed {len(ran.stdout):,} bytes, and not one number", _PRINT_ONE)
    return units_in(ran.stdout.decode(errors="replace"), backlog.command)
