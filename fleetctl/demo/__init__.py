"""The simulated fleet of `fleetctl demo`.

Each host is an SSH server on loopback with a home folder of its own. The agent, the keepers and the workers are the
real ones. Only the GPUs and the provider's listing are simulated.
"""

import asyncio
import contextlib
import signal
import sys
import tempfile
from pathlib import Path

from fleetctl.errors import FleetError


def run(shell: bool) -> int:
    if sys.platform != "linux":
        raise FleetError("not_linux", "the demo's hosts run on this machine, and a host needs Linux", "run it on Linux")
    import fleetctl.transport  # noqa: F401  This silences asyncssh's warnings, so it must be imported first.
    from fleetctl.demo import tour
    from fleetctl.demo.simulated_fleet import DemoFleet

    async def main(folder: Path) -> int:
        task = asyncio.current_task()
        assert task
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            async with DemoFleet(folder) as fleet:
                return await (tour.open_shell if shell else tour.show)(fleet)
        return 130

    with tempfile.TemporaryDirectory(prefix="fleetctl-demo-") as folder:
        return asyncio.run(main(Path(folder)))
