"""`disconnect`: end the process that keeps connections."""

from fleetctl.report import Report
from fleetctl.transport import kept_socket


async def disconnect(dry_run: bool) -> Report:
    """The report has a note if there was such a process."""
    pid = kept_socket.process_id() if dry_run else await kept_socket.end_process()
    note = f"{'Would end' if dry_run else 'Ended'} the process that keeps connections (pid {pid})."
    return Report(ok=True, dry_run=dry_run, notes=(note,) if pid else ())
