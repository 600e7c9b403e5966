"""Copies of the package that lack one safeguard, to show that the observer notices."""

import shutil

from tests.safeguards import PACKAGE, SAFEGUARDS, Patch

MUTANTS = {
    **{name: SAFEGUARDS[name] for name in ("host-lock", "start-time", "frozen-files", "expected-outputs")},
    "doubt-of-listings": [
        Patch("jobs/roster.py", ">= GONE_AFTER_LISTINGS and self._now - since >= GONE_AFTER_S", "> 0"),
        Patch("jobs/roster.py", "if not answers:", "if True:"),
    ],
}


def without(safeguard, folder):
    """The environment of controllers that run such a copy."""
    package = shutil.copytree(PACKAGE, folder / "mutant/fleetctl")
    for patch in MUTANTS[safeguard]:
        text = (package / patch.file).read_text()
        assert text.count(patch.text) == 1, f"the patch for {safeguard} no longer fits {patch.file}"
        (package / patch.file).write_text(text.replace(patch.text, patch.instead))
    return {"PYTHONPATH": str(folder / "mutant")}
