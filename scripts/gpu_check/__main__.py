"""Checks fleetctl against this machine's NVIDIA cards.

It compares the agent's two ways of reading the cards with nvidia-smi, then tops up small CUDA workers on `local` and
stops them. It works in a temporary home, so your own records and workers are not touched.

Exit status: 0 if every check passed, 1 if not, 2 if there is no NVIDIA card or the usage is wrong.
"""

import argparse
import os
import signal
import sys
from collections import Counter

import readings
import workers
from sandbox import Sandbox
from verdicts import Failure, Verdicts

IDLE_MIB = 1024


def indices(text):
    return sorted({int(index) for index in text.split(",")})


def reason_to_skip(card, users):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not any(
        name == str(card["index"]) or (name.startswith("GPU-") and card["uuid"].startswith(name))
        for name in map(str.strip, visible.split(","))
    ):
        return "it is not in CUDA_VISIBLE_DEVICES"
    if any(uuid == card["uuid"] for uuid, _ in users) or (card["used_mib"] or 0) > IDLE_MIB:
        return f"it is in use ({card['used_mib']} MiB)"
    return f"its mode is {card['mode']}" if card["mode"] != "Default" else None


def free_cards(cards, verdicts):
    users, free = readings.users(), []
    for card in cards:
        if reason := reason_to_skip(card, users):
            verdicts.skip(f"GPU {card['index']}", reason)
        else:
            free.append(card)
    if not free:
        raise Failure("no card is free for the workers; name one with --gpus")
    return free


def check(sandbox, named, verdicts):
    (host,) = sandbox.fleetctl("gpus")["hosts"]
    if host["gpus"] == [] and not readings.any_card():
        print("gpu-check: this machine has no NVIDIA card, or no driver for it. Nothing was checked.", file=sys.stderr)
        sys.exit(2)
    cards = readings.cards()
    if missing := sorted(set(named or ()) - {card["index"] for card in cards}):
        print(f"gpu-check: there is no GPU {missing[0]}. `nvidia-smi -L` lists them.", file=sys.stderr)
        sys.exit(2)
    models = ", ".join(f"{count} x {name}" for name, count in Counter(card["name"] for card in cards).items())
    verdicts.subject = f"{models}, driver {readings.driver_version()}"
    verdicts.check("NVML reading", readings.compare, readings.BY_NVML)
    verdicts.check("nvidia-smi reading", readings.compare, readings.BY_SMI)
    chosen = [card for card in cards if card["index"] in named] if named else free_cards(cards, verdicts)
    workers.check(sandbox, chosen, verdicts)


def main():
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "--gpus",
        type=indices,
        metavar="0,1",
        help="the cards for the workers, as nvidia-smi numbers them (default: those that nobody uses)",
    )
    named = parser.parse_args().gpus
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    verdicts = Verdicts()
    try:
        with Sandbox() as sandbox:
            check(sandbox, named, verdicts)
    except Failure as failure:
        verdicts.fail("cannot go on", failure)
    return verdicts.conclude()


sys.exit(main())
