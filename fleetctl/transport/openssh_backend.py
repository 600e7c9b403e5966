"""The SSH backend that runs the ssh program, for ControlMaster, two-factor logins and hardware keys."""

import asyncio
import contextlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile

from fleetctl.errors import FleetError
from fleetctl.model import Host, Login
from fleetctl.text import excerpt
from fleetctl.transport import logins
from fleetctl.transport.pins import Pins, changed_key, forget_command, keygen_command, unknown_key
from fleetctl.transport.pipes import Pipes, Unreachable, spawn
from fleetctl.transport.ssh_config import Endpoint, Resolver, config_file

_PROMPT_S = 120.0
"""Extra time for a person to enter a code or touch a hardware key."""
_DROPPED = re.compile(r"kex_exchange_identification|Connection (closed|reset)|banner exchange: Connection to .*Broken")
_NOT_CONNECTED = re.compile(r"connect to host .* port \d+: (.*)|open failed: (.*)|(Stdio forwarding .*failed)")
_AGENT_SETTINGS = ("RequestTTY=no", "RemoteCommand=none", "ClearAllForwardings=yes", "ForwardAgent=no", "ForwardX11=no")


def _options(*settings: str) -> list[str]:
    return [word for setting in settings for word in ("-o", setting)]


def _quoted(path: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", path).replace("%", "%%") + '"'


class OpensshBackend:
    def __init__(self, resolver: Resolver, may_prompt: bool) -> None:
        if not shutil.which("ssh"):
            raise FleetError("ssh", "the ssh program is not installed", "install OpenSSH's client")
        self._resolver = resolver
        self._may_prompt = may_prompt
        self._pins = Pins()
        self._folder: str | None = None
        self._jump_commands: dict[tuple[str, Login], asyncio.Task[list[str]]] = {}
        self._masters: dict[tuple[str, Login], str] = {}

    def begin_pass(self) -> None:
        """Have jump hosts checked again. A master connection that is still open will be reused."""
        self._jump_commands = {key: task for key, task in self._jump_commands.items() if not task.done()}

    async def arguments(
        self, endpoint: Endpoint, login: Login, instance: str | None, jump_argv: list[str] | None = None, hops: int = 0
    ) -> list[str]:
        """The ssh command up to, but without, the destination. Host keys follow the asyncssh backend's rules."""
        self._pins.create()
        argv = ["ssh"]
        if config := config_file(login):
            argv += ["-F", config]
        argv += ["-p", str(endpoint.port), "-l", endpoint.user]
        argv += _options(*self._trust_settings(endpoint, instance), "ServerAliveInterval=30")
        if endpoint.key:
            argv += _options(f"IdentityFile={_quoted(endpoint.key)}", "IdentitiesOnly=yes")
        if hops:
            for path in filter(os.path.exists, endpoint.identity_files):
                argv += _options(f"IdentityFile={_quoted(path)}")
        if not self._may_prompt:
            argv += _options("BatchMode=yes")
        if endpoint.jump and jump_argv is None:
            hop = await logins.jump_endpoint(self._resolver, endpoint.jump, login, hops)
            jump_argv = [*await self.arguments(hop, login, None, hops=hops + 1), hop.alias]
        if jump_argv:
            proxy = shlex.join([*jump_argv[:-1], "-W", f"[{endpoint.address}]:{endpoint.port}", jump_argv[-1]])
            argv += _options("ProxyCommand=" + proxy.replace("%", "%%"))
        return argv

    def _trust_settings(self, endpoint: Endpoint, instance: str | None) -> list[str]:
        settings = [f"StrictHostKeyChecking={'yes' if endpoint.strict else 'accept-new'}"]
        pins = str(self._pins.path)
        if instance and (not endpoint.strict or self._pins.keys(instance)):
            settings += [f"UserKnownHostsFile={_quoted(pins)}", f"HostKeyAlias={instance}"]
        else:
            settings.append("UserKnownHostsFile=" + " ".join(map(_quoted, [pins, *endpoint.known_hosts])))
        return [*settings, "HashKnownHosts=no", "UpdateHostKeys=no", "CheckHostIP=no"]

    async def start(self, host: Host, endpoint: Endpoint, command: str, timeout_s: float) -> Pipes:
        jump_argv = await self._jump_command(endpoint.jump, host.login) if endpoint.jump else None
        argv = await self.arguments(endpoint, host.login, host.instance, jump_argv)
        # The `echo` prints an empty line, which shows that the login has finished.
        argv += [*_options(*_AGENT_SETTINGS, "LogLevel=ERROR"), "--", endpoint.alias, f"echo; {command}"]
        return await self._log_in(argv, endpoint, host.name, timeout_s)

    async def _log_in(self, argv: list[str], endpoint: Endpoint, name: str, timeout_s: float) -> Pipes:
        try:
            async with asyncio.timeout(timeout_s + _PROMPT_S * self._may_prompt):
                for attempt_number in range(1, logins.ATTEMPTS + 1):
                    pipes = await spawn(*argv, detach=not self._may_prompt)
                    try:
                        if await pipes.has_output() or await pipes.exit_status() != 255:
                            return pipes
                        output = (await pipes.stderr_tail()).decode(errors="replace")
                    except BaseException:
                        pipes.close()
                        raise
                    pipes.close()
                    failure = self._explain(output, endpoint, name)
                    if not isinstance(failure, logins.Dropped) or attempt_number == logins.ATTEMPTS:
                        break
                    await logins.wait_before_retry(attempt_number)
        except TimeoutError:
            raise logins.no_answer(timeout_s) from None
        raise failure

    def _explain(self, output: str, endpoint: Endpoint, name: str) -> FleetError:
        """Classify a failure by ssh's stderr. ssh exits with 255 for every failure, so its text is the only clue."""
        if "IDENTIFICATION HAS CHANGED" in output or "REVOKED" in output:
            where = re.search(r"Offending \S+ key in (.*):\d+", output)
            if where and where[1] != str(self._pins.path):
                return changed_key(keygen_command(where[1], endpoint.known_as))
            return changed_key(forget_command(name))
        if "Host key verification failed" in output:
            return unknown_key()
        if "Permission denied (" in output or "authentication failures" in output:
            return logins.refused(endpoint.user, endpoint.key)
        if "Could not resolve" in output:
            return logins.unresolved()
        if failed := _NOT_CONNECTED.search(output):
            return Unreachable(excerpt(failed[failed.lastindex or 0]).lower())
        if _DROPPED.search(output) or not output.strip():
            return logins.Dropped()
        return FleetError("ssh", f"ssh failed: {excerpt(output)}", "check that `ssh HOST true` works")

    async def _jump_command(self, chain: str, login: Login) -> list[str]:
        """The ssh command that goes through the jump host's one shared connection."""
        key = logins.jump_key(chain, login)
        if key not in self._jump_commands:
            self._jump_commands[key] = asyncio.create_task(self._open_jump(*key))
        try:
            return await asyncio.shield(self._jump_commands[key])
        except FleetError as error:
            raise logins.at_jump_host(chain, error) from None

    async def _open_jump(self, chain: str, login: Login) -> list[str]:
        hop = await logins.jump_endpoint(self._resolver, chain, login, 0)
        argv = await self.arguments(hop, login, None, hops=1)
        # The length of a socket's path is limited, and TMPDIR may be too long.
        self._folder = self._folder or tempfile.mkdtemp(prefix="fleetctl-", dir="/tmp")
        socket = self._masters.setdefault((chain, login), f"{self._folder}/{len(self._masters)}")
        # Prefer the user's own master connection, which may have needed a second factor to open.
        for shared in ([], ["-S", socket]):
            with contextlib.closing(await spawn(*argv, *shared, "-O", "check", hop.alias)) as check:
                if await check.exit_status() == 0:
                    return [*argv, *shared, hop.alias]
        # ControlPersist ends the master soon after its last use, even if fleetctl is killed.
        master = ["-S", socket, "-fN", *_options("ControlMaster=yes", "ControlPersist=30", *_AGENT_SETTINGS)]
        (await self._log_in([*argv, *master, hop.alias], hop, chain, login.timeout_s)).close()
        return [*argv, "-S", socket, hop.alias]

    def close(self) -> None:
        for task in self._jump_commands.values():
            task.cancel()
        for socket in filter(os.path.exists, self._masters.values()):
            subprocess.run(["ssh", "-F", os.devnull, "-S", socket, "-O", "exit", "gate"], capture_output=True)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
