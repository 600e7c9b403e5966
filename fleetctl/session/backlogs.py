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
_STAGES = "fleetctl-stages: "
_PRINT_ONE = "make it print only the number of units that are left"


def _runs(program: str, command: str) -> int:
    """How many times the command names a program."""
    return len(re.findall(rf"(?<![\w.-]){program}(?![\w./-])", command))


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
    argv: tuple[str, ...] = ("sh", "-ec", backlog.command)
    if shutil.which("bash"):
        argv = (
            "bash",
            "-eo",
            "pipefail",
            "-c",
            f"""trap 'echo "{_STAGES}${{PIPESTATUS[*]}}" >&2' EXIT; {backlog.command}""",
        )
    ran = await shell.run(*argv, timeout_s=backlog.timeout_s, cwd=folder)
    errors, _, stages = ran.stderr.decode(errors="replace").partition(_STAGES)
    complaint = errors.strip().rpartition("\n")[2]
    detail = f": {excerpt(redact(complaint))}" if complaint else ""
    # `head` ends the stage before it with SIGPIPE. Each grep may report with status 1 that nothing matched.
    harmless = (0, 128 + signal.SIGPIPE)
    failed = [status for status in map(int, re.findall(r"\d+", stages)) if status not in harmless]
    no_match = set(failed) == {1} and len(failed) <= _runs("[ef]?grep", backlog.command) and ran.stdout.strip() == b"0"
    if ran.status and (failed or ran.status not in harmless) and (complaint or not no_match):
        status = next(iter(failed), ran.status)
        raise FleetError("backlog", f"it exited with status {status}{detail}", "run the command by hand")
    if len(ran.stdout) > _LONGEST_OUTPUT:
        raise FleetError("backlog", f"it printed {len(ran.stdout):,} bytes, and not one number", _PRINT_ONE)
    units = units_in(ran.stdout.decode(errors="replace"), backlog.command)
    if complaint and not units:
        fix = "correct it, or add 2>/dev/null if the message is harmless"
        raise FleetError("backlog", f"it printed 0, and also an error{detail}", fix)
    return units
