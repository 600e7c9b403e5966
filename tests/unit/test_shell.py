"""Running a program on the controller."""

import asyncio
from pathlib import Path

from fleetctl import shell
from tests.lab import until


async def test_a_program_that_is_cancelled_as_it_starts_ends_with_its_children():
    task = asyncio.create_task(shell.run("sh", "-c", "sh -c 'echo $$ >pid; exec cat'; true", timeout_s=60))
    for _ in range(2):
        await asyncio.sleep(0)
    # This blocks the event loop, so the child is there before asyncio has finished starting the program.
    pid = until(lambda: Path("pid").exists() and Path("pid").read_text().strip())
    task.cancel()
    await asyncio.wait([task], timeout=30)
    assert task.cancelled()
    until(lambda: not Path(f"/proc/{pid}/fd/0").exists())
