"""Reading what ssh's config says about a host. The result must equal that of `ssh -G`.

asyncssh's reader rejects files that ssh accepts, and running `ssh -G` for each of 1,000 hosts is slow. So this module
handles `Host` and `Include` itself, and runs `ssh -G` only if `Match` or `CanonicalizeHostname` could affect the
result.
"""

import asyncio
import fnmatch
import glob
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from fleetctl import files, shell
from fleetctl.errors import FleetError
from fleetctl.model import Login, Route
from fleetctl.text import excerpt

SYSTEM_CONFIG = "/etc/ssh/ssh_config"
_REPEATED = ("identityfile", "certificatefile")
_WANTED = {
    *_REPEATED,
    "globalknownhostsfile",
    "hostkeyalias",
    "hostname",
    "identitiesonly",
    "identityagent",
    "port",
    "proxycommand",
    "proxyjump",
    "stricthostkeychecking",
    "user",
    "userknownhostsfile",
}
_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|[^\s"'\\])+""")
Options = dict[str, list[str]]
Patterns = tuple[str, ...]


class Endpoint(Struct, frozen=True, kw_only=True):
    """All settings for one login. The inventory overrides ssh's config, which overrides the defaults."""

    alias: str
    address: str
    port: int
    user: str
    key: str | None
    identity_files: tuple[str, ...]
    certificate_files: tuple[str, ...]
    identities_only: bool
    agent_socket: str | None
    jump: str | None
    proxy_command: str | None
    known_hosts: tuple[str, ...]
    known_as: str
    """The host's name in known_hosts files."""
    strict: bool


def _words(text: str) -> list[str]:
    words = []
    for word in _WORD.findall(text):
        if word.startswith("#"):
            break
        words.append(re.sub(r"""\\([\\"' ])|"([^"]*)"|'([^']*)'""", lambda m: m[1] or m[2] or m[3] or "", word))
    return words


def _matches(patterns: Patterns, alias: str) -> bool:
    hits = [p for p in patterns if fnmatch.fnmatchcase(alias, p.removeprefix("!").replace("[", "[[]"))]
    return bool(hits) and not any(hit.startswith("!") for hit in hits)


def _included(patterns: list[str], base: str) -> Iterator[str]:
    for pattern in patterns:
        yield from filter(os.path.isfile, sorted(glob.glob(files.under(glob.escape(base), pattern))))


class _Config:
    """The settings that fleetctl uses, each with the `Host` patterns under which it applies."""

    def __init__(self, path: str | None) -> None:
        self.needs_ssh = False
        self._count = 0
        # Settings for plain names are indexed, so that a file of 1,000 hosts is not scanned 1,000 times.
        self._by_name: dict[str | None, list[tuple[int, tuple[Patterns, ...], str, list[str]]]] = {}
        own = os.path.expanduser("~/.ssh/config")
        paths = [path] if path else filter(os.path.isfile, (own, SYSTEM_CONFIG))
        for file in paths:
            self._read(file, "/etc/ssh" if file == SYSTEM_CONFIG else os.path.dirname(own), (), False, 0)

    def _read(self, path: str, base: str, outer: tuple[Patterns, ...], outer_match: bool, depth: int) -> None:
        if depth > 16:
            raise FleetError("ssh_config", f"{path} includes itself", "correct its Include lines")
        try:
            text = Path(path).read_bytes().decode("utf-8-sig", errors="replace")
        except OSError as error:
            raise FleetError("ssh_config", f"cannot read {path}: {error.strerror}", "check `config:`") from None
        guards, in_match = outer, outer_match
        for line in text.splitlines():
            found = re.match(r"\s*([A-Za-z0-9]+)(?:\s*=\s*|\s+)(.*\S)", line)
            if not found:
                continue
            key, words = found[1].lower(), _words(found[2])
            if key == "host":
                guards, in_match = (*outer, tuple(words)), outer_match
            elif key == "match":
                guards, in_match = outer, True
            elif key == "include":
                for file in _included(words, base):
                    self._read(file, base, guards, in_match, depth + 1)
            elif key == "canonicalizehostname":
                self.needs_ssh |= words != ["no"]
            elif key in _WANTED and words:
                self.needs_ssh |= in_match
                self._add(guards, key, [found[2]] if key == "proxycommand" else words)

    def _add(self, guards: tuple[Patterns, ...], key: str, words: list[str]) -> None:
        self._count += 1
        literal = guards and not re.search(r"[*?!]", "".join(guards[-1]))
        names = set(guards[-1]) if literal else {None}
        for name in names:
            self._by_name.setdefault(name, []).append((self._count, guards, key, words))

    def options(self, alias: str) -> Options | None:
        """The options for a host, or None if only `ssh -G` can work them out."""
        if self.needs_ssh:
            return None
        options: Options = {}
        for _, guards, key, words in sorted(self._by_name.get(alias, []) + self._by_name.get(None, [])):
            if not all(_matches(patterns, alias) for patterns in guards):
                continue
            if key in _REPEATED:
                options.setdefault(key, []).append(words[0])
            elif key.startswith("proxy") and options.keys() & {"proxyjump", "proxycommand"}:
                return None  # Which of two proxies wins depends on ssh's version.
            else:
                options.setdefault(key, words)
        return options


def config_file(login: Login) -> str | None:
    """The file to give ssh with -F, if it would not find it by itself."""
    own = os.path.expanduser("~/.ssh/config")
    # ssh takes the home folder from the password file, while fleetctl follows $HOME.
    moved = own != os.path.expanduser(f"~{shell.user_name()}/.ssh/config") and os.path.isfile(own)
    return login.config or (own if moved else None)


async def ask_ssh(route: Route, login: Login) -> Options:
    given = {"-F": config_file(login), "-l": login.user, "-p": route.port}
    flags = [word for flag, value in given.items() if value for word in (flag, str(value))]
    outcome = await shell.run("ssh", "-G", *flags, "--", route.address, timeout_s=login.timeout_s)
    if outcome.status:
        raise FleetError("ssh_config", f"ssh rejects its config: {excerpt(outcome.stderr)}", "correct that line")
    options: Options = {}
    for line in files.decode(outcome.stdout, "ssh -G").splitlines():
        key, _, value = line.partition(" ")
        if key in _WANTED:
            options.setdefault(key, []).extend(value.split() if key.endswith("knownhostsfile") else [value])
    return options


def to_endpoint(route: Route, login: Login, options: Options) -> Endpoint:
    def first(key: str) -> str | None:
        return options[key][0] if options.get(key, ["none"])[0].lower() != "none" else None

    alias = route.address
    address = re.sub(r"%[h%]", lambda m: alias if m[0] == "%h" else "%", first("hostname") or "%h")
    address = address if ":" in address else address.lower()
    port_text = str(route.port or first("port") or 22)
    if not re.fullmatch(r"[0-9]{1,5}", port_text) or not 0 < int(port_text) < 65536:
        raise FleetError("ssh_config", f"ssh's config gives the port {port_text!r}", "correct that line")
    port = int(port_text)
    user = login.user or first("user") or shell.user_name()
    machine = socket.gethostname()
    tokens = {
        "%": "%",
        "d": os.path.expanduser("~"),
        "h": address,
        "i": str(os.getuid()),
        "k": first("hostkeyalias") or alias,
        "L": machine.partition(".")[0],
        "l": machine,
        "n": alias,
        "p": port_text,
        "r": user,
        "u": shell.user_name(),
    }

    def expand(text: str) -> str:
        return re.sub(r"%(.)", lambda match: tokens.get(match[1], match[0]), text)

    def paths(key: str, *defaults: str) -> tuple[str, ...]:
        given = (path for path in options.get(key, defaults) if path.lower() != "none")
        return tuple(dict.fromkeys(os.path.expanduser(os.path.expandvars(expand(path))) for path in given))

    def enabled(key: str) -> bool:
        return (first(key) or "").lower() in ("yes", "true")

    own_hosts = paths("userknownhostsfile", "~/.ssh/known_hosts", "~/.ssh/known_hosts2")
    shared_hosts = paths("globalknownhostsfile", "/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2")
    usual_agent = options.get("identityagent", ["SSH_AUTH_SOCK"]) == ["SSH_AUTH_SOCK"]
    jump = login.jump or expand(first("proxyjump") or "none")
    proxy_command = None if login.jump else first("proxycommand")
    return Endpoint(
        alias=alias,
        address=address,
        port=port,
        user=user,
        key=login.key,
        identity_files=paths("identityfile", "~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa"),
        certificate_files=paths("certificatefile"),
        identities_only=enabled("identitiesonly"),
        agent_socket=os.environ.get("SSH_AUTH_SOCK") if usual_agent else next(iter(paths("identityagent")), None),
        jump=None if jump == "none" else jump,
        proxy_command=proxy_command and expand(proxy_command),
        known_hosts=((login.known_hosts,) if login.known_hosts else own_hosts) + shared_hosts,
        known_as=first("hostkeyalias") or (address if port == 22 else f"[{address}]:{port}"),
        strict=login.host_keys == "strict" if login.host_keys else enabled("stricthostkeychecking"),
    )


class Resolver:
    """Turns routes into endpoints. Each config file is read once, and the results are cached."""

    def __init__(self) -> None:
        self._configs: dict[str | None, _Config] = {}
        self._endpoints: dict[tuple[Route, Login], Endpoint] = {}
        self._processes = asyncio.Semaphore(8)

    def forget(self) -> None:
        self._configs.clear()
        self._endpoints.clear()

    def learn(self, route: Route, login: Login, endpoint: Endpoint) -> None:
        """Take over what another process has resolved, in its own environment."""
        self._endpoints[route, login] = endpoint

    async def resolve(self, route: Route, login: Login) -> Endpoint:
        if (route, login) not in self._endpoints:
            if login.config not in self._configs:
                self._configs[login.config] = _Config(login.config)
            options = self._configs[login.config].options(route.address)
            if options is None:
                async with self._processes:
                    options = await ask_ssh(route, login)
            self._endpoints[route, login] = to_endpoint(route, login, options)
        return self._endpoints[route, login]
