"""Frozen values that the layers share: where a host is, and what its agent saw there."""

from typing import Annotated

from msgspec import Meta, Struct

from fleetctl.report import Problem

Amount = Annotated[int, Meta(ge=0, le=1 << 40)]
Short = Annotated[str, Meta(max_length=300)]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,199}$")]
MAX_SEEN = 4000
"""Workers or tasks that one host may report."""
Count = Annotated[float, Meta(ge=0, le=1e16)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class Login(Struct, frozen=True, kw_only=True):
    """How to log in. What is None is left to ssh's config, then to the defaults."""

    user: str | None = None
    key: str | None = None
    config: str | None = None
    known_hosts: str | None = None
    host_keys: str | None = None
    jump: str | None = None
    via: str | None = None
    timeout: float | None = None
    python: str | None = None

    def over(self, weaker: "Login") -> "Login":
        pairs = ((name, getattr(self, name), getattr(weaker, name)) for name in Login.__struct_fields__)
        return Login(**{name: theirs if mine is None else mine for name, mine, theirs in pairs})

    @property
    def timeout_s(self) -> float:
        return self.timeout or 15.0


class Store(Struct, frozen=True):
    """A place to look for secrets: keyring, env, file or command, with the path or the command."""

    kind: str
    argument: str | None = None


DEFAULT_STORES = (Store("keyring"), Store("file"), Store("env"))


class Route(Struct, frozen=True):
    address: str
    port: int | None = None


class Host(Struct, frozen=True, kw_only=True):
    name: str
    routes: tuple[Route, ...] = ()
    """In the order to try."""
    local: bool = False
    login: Login = Login()
    tags: tuple[str, ...] = ()
    gpus: tuple[int, ...] | None = None
    """The cards that we may use; None is all."""
    usd_per_hour: float | None = None
    instance: str | None = None
    """The provider and its id, such as `vast-9000048`. Addresses are recycled, so host keys are pinned by this."""
    source: str = "inventory"
    listed_gpus: str | None = None
    skipped: str | None = None
    """Why a listed host cannot be used."""


class Card(Struct, frozen=True, kw_only=True):
    index: Amount
    uuid: Annotated[str, Meta(pattern=r"^[\w/-]{1,100}$")] | None = None
    name: Short | None = None
    total_mib: Amount | None = None
    used_mib: Amount | None = None
    free_mib: Amount | None = None
    util: Amount | None = None
    mode: str = "default"
    """default, exclusive, prohibited or mig."""
    processes: Amount | None = None
    fault: Short | None = None
    shared: bool = False
    """Its memory is the CPU's."""


class Seen(Struct, frozen=True, kw_only=True):
    """A worker, as its host describes it."""

    name: Name
    pool: Name | None
    state: Short
    gpus: Annotated[tuple[Amount, ...], Meta(max_length=256)] = ()
    pid: Amount | None = None
    port: Amount | None = None
    place: Amount | None = None
    """Its number among the pool's workers on this host."""
    age_s: Seconds | None = None
    launched_at: Seconds | None = None
    """By the host's clock, so it only orders that host's workers."""
    restarts: Amount = 0
    failures: Amount = 0
    """In a row."""
    exit_code: int | None = None
    count: Count | None = None
    first_count: Count | None = None
    """The `progress` counter: its latest value in this run, and its first."""
    vram_mib: Amount | None = None
    used_mib: Amount | None = None
    recipe: str | None = None
    revision: str | None = None
    adopted: bool = False
    fits: tuple[str, ...] = ()
    """The pools that an adopted process could belong to, when its arguments do not decide."""
    guessed: bool = False
    """Nothing shows which card this adopted process uses."""
    stranded: bool = False
    """Its card has left the host, and `gpus` is where that card used to be."""
    leftovers: bool = False
    """It is dead, but processes that it started are not."""

    # A task has these too. Its `pool` is its job's name.
    key: Annotated[str, Meta(pattern=r"^[\w@]{1,64}$")] | None = None
    owner: str | None = None
    claim: str | None = None
    shares_mib: tuple[Amount, ...] = ()
    """Where its `vram` is spread over a group of cards: the part of each."""
    began: bool = True
    """Its command was run. A launch can be cut off before that."""
    ran_s: Seconds | None = None
    cut_short: str | None = None
    log_path: str | None = None
    log: tuple[str, ...] = ()

    @property
    def holds_cards(self) -> bool:
        return self.present or self.leftovers

    @property
    def running(self) -> bool:
        return self.state in ("starting", "running")

    @property
    def present(self) -> bool:
        """It has processes, or a keeper that will start some."""
        return self.state in ("starting", "running", "stopping", "backoff")


class Snapshot(Struct, frozen=True, kw_only=True):
    account: str = ""
    """Equal for two entries that reach one account on one machine."""
    cards: Annotated[tuple[Card, ...], Meta(max_length=256)] | None
    cards_problem: Problem | None = None
    workers: Annotated[tuple[Seen, ...], Meta(max_length=MAX_SEEN)] = ()
    tasks: Annotated[tuple[Seen, ...], Meta(max_length=MAX_SEEN)] = ()
    claim: str | None = None
    """Whose the job that was asked about is, as far as this host knows."""
    locked: bool = False
    drained: bool = False
    no_workdir: tuple[str, ...] = ()
    """The pools whose folder is missing."""
