"""Optuna chooses learning rates, and fleetctl runs a trial for each on the fleet's free GPUs.

Run it in the folder that has `inventory.yaml` and `train.py`. That script takes `--lr`, and ends with

    json.dump({"loss": loss}, open(os.environ["FLEETCTL_RESULT"], "w"))
"""

import argparse
import asyncio

import optuna

from fleetctl import Fleet


async def run_trial(fleet: Fleet, study: optuna.Study) -> None:
    trial = study.ask()
    lr = trial.suggest_float("lr", 1e-5, 1e-1, log=True)
    name = (await fleet.submit(["python3", "train.py", "--lr", lr])).jobs[0].name
    (task,) = (await fleet.wait(name)).jobs[0].tasks
    loss = (task.result or {}).get("loss")
    # A loss that is NaN or infinite arrives as text.
    if task.state == "done" and isinstance(loss, int | float):
        study.tell(trial, loss)
        print(f"{name}: lr {lr:.2g} gave {loss:.4g} on {task.host}")
    else:
        study.tell(trial, state=optuna.trial.TrialState.FAIL)
        print(f"{name}: lr {lr:.2g} gave no loss; see `fleetctl logs {name}`")


async def search(trials: int, at_once: int) -> optuna.Study:
    study, turns = optuna.create_study(direction="minimize"), asyncio.Semaphore(at_once)

    async def in_turn(fleet: Fleet) -> None:
        # Optuna is asked only when a trial can begin, so that it has learnt from those before.
        async with turns:
            await run_trial(fleet, study)

    async with Fleet() as fleet:
        await asyncio.gather(*(in_turn(fleet) for _ in range(trials)))
    return study


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Search for the best learning rate.")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--at-once", type=int, default=4, help="usually the number of GPUs")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    best = asyncio.run(search(options.trials, options.at_once)).best_trial
    print(f"The best lr is {best.params['lr']!r}, with a loss of {best.value!r}.")
