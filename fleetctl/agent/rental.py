"""What a provider tells an instance about itself. sshd drops a container's variables, but PID 1 still has them."""

from __future__ import annotations

import os
import re

from . import procs

_IDS = (
    ("vast", "CONTAINER_ID", r"([0-9]{1,20})"),
    ("vast", "VAST_CONTAINERLABEL", r"C\.([0-9]{1,20})"),
    ("runpod", "RUNPOD_POD_ID", r"([A-Za-z0-9_-]{1,64})"),
)


def instance_in(environments: list[dict[str, str]]) -> str | None:
    """Such as `vast-9000048`. It is None if the variables disagree, as they may on a copy of another instance."""
    matches = ((who, re.fullmatch(form, found.get(name, ""))) for who, name, form in _IDS for found in environments)
    named = {f"{provider}-{match[1]}" for provider, match in matches if match}
    return named.pop() if len(named) == 1 else None


def own_instance() -> str | None:
    return instance_in([procs.environ_of(1), dict(os.environ)])
