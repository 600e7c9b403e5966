"""Making a host ready for a pool or a job: copy its files, then run its setup. This happens outside the host lock."""

from collections.abc import Callable, Mapping, Sequence

from fleetctl.inventory.program import Program
from fleetctl.model import Host, LocalFile
from fleetctl.remote import copy
from fleetctl.remote.client import AgentClient
from fleetctl.remote.launch_spec import SETUP_TIMEOUT_S, setup_spec, workdir_of
from fleetctl.remote.replies import SetupResult
from fleetctl.report import Problem, Step
from fleetctl.secrets import Secrets
from fleetctl.text import count, encodable, some

WHOLE_SETUP_S = SETUP_TIMEOUT_S + 60
"""Long enough to see any setup end."""


class Preparer:
    def __init__(
        self,
        agent: AgentClient,
        host: Host,
        secrets: Secrets,
        dry_run: bool,
        on_step: Callable[[Step], None],
        on_note: Callable[[str], None],
    ) -> None:
        self._agent = agent
        self._host = host
        self._secrets = secrets
        self._dry_run = dry_run
        self._on_step = on_step
        self._on_note = on_note

    def _report(self, action: str, program: Program, reason: str, ok: bool) -> None:
        result = None if self._dry_run else ok
        self._on_step(Step(action=action, pool=program.name, worker=None, gpus=(), reason=reason, ok=result))

    async def send(self, program: Program, stale: Sequence[LocalFile]) -> None:
        if stale:
            if not self._dry_run:
                await copy.send(self._agent, workdir_of(program, self._host), stale)
            names = some([encodable(file.name) for file in stale], 3)
            self._report("copy", program, f"{count(len(stale), 'file')}: {names}", True)

    async def set_up(
        self,
        program: Program,
        files: Sequence[LocalFile],
        wait_s: float,
        labels: Mapping[str, str] | None = None,
        secrets: dict[str, str] | None = None,
    ) -> Problem | None:
        """Run the setup unless it has succeeded with these files. A job gives its own `labels` and `secrets`."""
        spec, facts = setup_spec(program, self._host, files), copy.facts_of(files)
        spec["extra"] |= labels or {}
        if await self._agent.is_set_up(spec, facts):
            if not self._dry_run:
                self._agent.make_folder(spec["workdir"])
            return None
        result = SetupResult("finished")
        if not self._dry_run:
            spec["secrets"] = secrets or await self._secrets.get(program.secrets)
            result = await self._agent.set_up(spec, facts, wait_s)
        if result.state == "running":
            fix = "it goes on by itself, and a later pass will start the workers"
            return Problem("setup_running", f"the setup of {program.name} is still running", fix=fix)
        self._report("setup", program, "new host, setup or files", result.state == "finished")
        for note in result.notes:
            self._on_note(f"In the setup of {program.name}, {note}.")
        if result.state == "finished":
            return None
        timed_out = f"took more than {SETUP_TIMEOUT_S // 60} minutes"
        how = timed_out if result.timed_out else f"exited with status {result.exit_code}"
        how = f"failed: {result.failure}" if result.failure else how
        fix = "correct `setup` or the host; the next pass tries again"
        return Problem("setup_failed", f"the setup of {program.name} {how}", fix=fix, log=result.log[-8:])
