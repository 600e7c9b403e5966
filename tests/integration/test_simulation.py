"""A sample of the seeds of tests/sim. `scripts/simulate SEED --trace` replays one."""

import subprocess
import sys

import pytest

from tests.driver import ROOT

FOUND_PLAIN = {
    226: "max_per_host went to a card with no room",
    735: "a sick card shifted the groups",
    27605: "a keeper restarted its worker and was killed, between the count and the start",
    36562: "a worker across two groups counted twice toward max_per_host",
    53119: "a dead worker's child was adopted while it was being stopped",
    55723: "a worker that outlived its stopping keeper had no age, and was loading for ever",
    55772: "such a child made a stopped worker surplus",
    57849: "restart signalled an adopted worker that was not running when it was chosen",
}
FOUND_WITH_RELEASES = {
    127: "the child of a dead task kept another job waiting for its files",
    621: "a failed canary was not put back, for lack of the room that it had just left",
    686: "workers ran a later pass's files, and so made a revision good that had never run",
    1124: "a canary was not put back on a host that a rollback had left on its rejected revision",
    2004: "a worker that had crashed once, long before, left a rollout nothing to put back",
}
FOUND_WITH_OUTAGES = {
    6327: "a canary was not put back, since nobody had kept the files of the newest good revision",
    19140: "a rollback succeeded onto a revision whose workers exit at once",
    4410: "a lease that a read-only disk had kept made a job wait for itself for ever",
    353: "a keeper crashed when it could not delete a surplus worker's record",
    1535: "rebalance replaced a lost worker whose stop had been waiting for a read-only disk",
}
FOUND_IN_SWEEPS = {
    120: "a task failed because the disk turned read-only before it could begin",
    924: "a job was given up because its only host was leaving the listing",
    79: "a new scheduler gave a job up because its first listing lacked the job's host",
    26: "a new scheduler could not read the job store, and told nobody",
}
FOUND_WITH_RENTALS = {
    35: "an output was written between the check of the outputs and the last check of the host",
    68: "a rental that listings lacked was reported as destroyed while it still answered",
    137: "the record of a task that had run again elsewhere kept its rental for ever",
    1002: "a record whose deletion was lost in a restart kept its rental for ever",
}
FOUND_WITH_A_QUEUE = {
    140: "a Ctrl-C that came together with a change was lost",
    159: "a suspended scheduler left for a handoff that had given up",
}
FOUND_IN_THE_MIX = {
    2148: "a cancelled job was shown as waiting once its silent host had come back",
    2221: "a job lost its place in the queue while its command waited for a dead host",
    3823: "a retry that came just before a setup left the earlier revision's files in place",
    5261: "a silent host was not notified while the journal was locked",
    9809: "a stop succeeded, although its keeper was killed and a restart had taken over",
    16607: "a run that waited for the job's lock undid the later cancel that freed it",
    17358: "a cancel counted as carried out, although a full disk had kept its result out of the store",
    23091: "a revision was rejected because a read-only disk had kept its canary from starting",
    23987: "a timer vouched for its revision, although a rollout had put earlier files back while its worker started",
    24158: "nobody was told that a job's last tasks were on a host that the listing lacked",
    25062: "a run and a cancel both succeeded with tasks left, since lost_after ran out during the cancel",
    26167: "a worker that had crashed once left nothing to put back, since its revision had changed no file",
    27874: "a setup counted as done, although it had run on another rollout's files",
    29325: "a stop succeeded, although its keeper was killed before it had recorded that",
    41480: "a canary that had crashed once was not put back on the rejected revision that its peers ran well",
    43476: "a rollout with nothing to go back to removed the files of workers that ran well",
    47201: "a cancel without the controller succeeded while a start was still on its way",
    51906: "a rollout went back to the oldest worker's revision, and not to the last good one",
    52027: "a cancel without the job store succeeded, although the listing had no host to ask",
    52859: "nobody was told that a new scheduler's first listing had no host for a job that had begun",
    56316: "rollouts of two revisions ran their setups in turn, without end",
    71167: "a worker that had yet to start made its crashing revision the one to go back to",
    81807: "a cancelled job with a lost task kept every rental from being released",
    82777: "a stop of a finished worker succeeded, although a read-only disk had kept it out of the record",
    85516: "a rollout missed an overwrite, since a third pass had then announced the same revision again",
    87600: "a rollout vouched for its revision, although another had put earlier files back while its worker started",
    91867: "a rollout vouched for its revision, although another rollout's files had arrived just before its start",
    95802: "a worker that a timer had started was stopped to be put back, and then found no room",
    99348: "a worker that had run for a moment made its crashing revision the one to go back to",
}
FOUND_FAULTS = {
    "--outages=some": FOUND_IN_THE_MIX,
    "--plain": FOUND_PLAIN,
    "--outages=none": FOUND_WITH_RELEASES,
    "--rentals=none": FOUND_WITH_OUTAGES,
    "--outages=only": FOUND_IN_SWEEPS,
    "--rentals=only": FOUND_WITH_RENTALS,
    "--queue=only": FOUND_WITH_A_QUEUE,
}
# The search begins at a seed that has noticed the missing safeguard, and goes on if its timing has shifted since.
NOTICED = [
    ("host-lock", "never too many", 15),
    ("start-time", "others are safe", 0),
    ("setup-again", "the setup comes first", 18),
    ("expected-outputs", "done means done", 100),
    ("frozen-files", "an edit changes no task", 43),
    ("changed-job", "old results are not passed off", 43),
    ("taking-turns", "an edit changes no task", 91),
    ("task-revision", "the revision is the one shown", 28),
    ("kept-requests", "a cancel stands", 90),
    ("kept-requests", "a retry is carried out", 114),
    ("must-stay", "restarted means restarted", 22),
    ("settle-after-ready", "restarted means restarted", 71),
    ("put-back", "a rollout costs no worker", 15),
    ("rejection", "a rejected revision stays out", 58),
    ("stop-stands", "a person's stop stands", 75),
]
NOTICED_IN_SWEEPS = [
    ("failed-listing", "an outage stops nothing", 9),
    ("doubted-listing", "an outage repeats no task", 0),
    ("held-result", "a result outlasts a read-only disk", 1),
    ("patient-saving", "a job finishes unattended", 28),
    ("unbegun-task", "a job finishes unattended", 120),
    ("leaving-host", "a job finishes unattended", 924),
    ("store-notice", "trouble is notified", 12),
    ("standstill-notice", "trouble is notified", 59),
    ("last-words", "trouble is notified", 78),
    ("beacon", "trouble shows in jobs", 12),
    ("late-events", "trouble is an event", 19),
    ("end-notice", "a job's end is told", 1),
    ("first-listing", "a job finishes unattended", 79),
    ("unread-store", "trouble is notified", 26),
]
NOTICED_WITH_RENTALS = [
    ("release-hold", "nothing in use is released", 14),
    ("second-check", "nothing in use is released", 23),
    ("recent-check", "nothing in use is released", 67),
    ("unchanged-outputs", "outputs are safe first", 16),
    ("outputs-last", "outputs are safe first", 35),
    ("same-instance", "the right instance is released", 4),
    ("keep", "keep holds", 3),
    ("confirmation", "released means released", 0),
    ("silent-host", "released means released", 68),
    ("lapsing-hold", "what is idle is released", 21),
    ("spent-records", "what is idle is released", 137),
]
NOTICED_WITH_A_QUEUE = [
    ("withdrawal", "a task once", 27),
    ("others-gpus", "max_gpus holds", 43),
    ("share-gpus", "max_gpus holds", 16),
    ("held-gpus", "no job waits for ever", 20),
    ("priority", "the order holds", 3),
    ("failed-after", "after waits for success", 58),
    ("runner", "a share needs no controller", 15),
    ("stopped-parts", "all hosts or none", 49),
    ("all-parts", "done means done", 110),
]
SEARCHES = [(*case, "--outages=none") for case in NOTICED] + [(*case, "--outages=only") for case in NOTICED_IN_SWEEPS]
SEARCHES += [(*case, "--rentals=only") for case in NOTICED_WITH_RENTALS]
SEARCHES += [(*case, "--queue=only") for case in NOTICED_WITH_A_QUEUE]


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.sim", "--processes", "1", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.heavy
@pytest.mark.parametrize("first", [0, 50])
def test_no_seed_breaks_a_promise(first):
    done = simulate(f"{first}..{first + 49}")
    assert done.returncode == 0 and "50 seeds, 0 broke" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("kind", FOUND_FAULTS)
def test_the_seeds_that_once_found_a_fault(kind):
    done = simulate(*FOUND_FAULTS[kind], kind)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("safeguard", "promise", "first", "kind"), SEARCHES)
def test_a_missing_safeguard_is_noticed(safeguard, promise, first, kind):
    done = simulate(f"{first}..{first + 999}", "--without", safeguard, "--until", promise, kind)
    assert done.returncode == 1 and f"breaks `{promise}`" in done.stdout, done.stdout + done.stderr


def test_a_seed_replays_exactly():
    first, second = (simulate("2..6", "--trace").stdout for _ in range(2))
    assert "is rented" in first and "scheduler" in first and first == second
