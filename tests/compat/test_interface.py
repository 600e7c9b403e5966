"""The commands, flags, public names, inventory keys, JSON documents and exit statuses of release 0.1.0."""

import json

import pytest

from fleetctl import Fleet, FleetError, UsageError
from tests.compat import interface, scenario
from tests.compat.release import FIXTURES


def promised(name):
    return json.loads((FIXTURES / name).read_text())


def test_every_command_flag_public_name_and_inventory_key_is_still_there():
    today = interface.describe()
    broken = [interface.breaks(facts, today[part]) for part, facts in promised("interface.json").items()]
    assert broken == [[], [], []]


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        ({"f": ["takes a", "takes b", "takes c"], "g": ["requires x"]}, []),
        ({"g": []}, ["f is gone"]),
        ({"f": ["takes a"]}, ["f: no longer true: takes b"]),
        ({"f": ["takes a", "takes b", "requires b"]}, ["f now requires b"]),
    ],
)
def test_additions_are_allowed_and_losses_and_new_demands_are_not(today, expected):
    assert interface.breaks({"f": ["takes a", "takes b", "requires a"]}, today) == expected


def test_every_json_document_and_exit_status_is_as_it_was(lab, ctl, dead_port):
    today = scenario.transcript_facts(scenario.play(ctl, lab.add(gpus=scenario.GPUS), dead_port))
    assert interface.breaks(promised("documents.json"), today) == []


async def test_the_examples_of_the_release_still_load(release):
    examples = sorted((release / "examples").glob("*.yaml"))
    assert len(examples) >= 4
    for path in examples:
        async with Fleet(path) as fleet:
            assert (await fleet.jobs()).to_dict()["jobs"] == []


def test_errors_keep_their_attributes():
    with pytest.raises(UsageError) as caught:
        Fleet("missing.yaml")
    assert caught.value.code == "inventory" and "missing.yaml" in caught.value.message
    error = FleetError("code", "message", "fix")
    problem = error.problem("host")
    assert (error.code, error.message, error.fix) == ("code", "message", "fix")
    assert (problem.code, problem.message, problem.host, problem.fix) == ("code", "message", "host", "fix")
