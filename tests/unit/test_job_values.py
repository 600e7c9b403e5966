"""Placeholders, ranges and variables: a value arrives as it was meant, or is refused with the reason."""

import itertools
import json
import os
import subprocess
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetctl import FleetError, Task, UsageError
from fleetctl.agent.environment import expanded
from fleetctl.cli.output import print_listing
from fleetctl.inventory.document import parse
from fleetctl.inventory.expansion import fill_path, fill_variable
from fleetctl.inventory.program import digest
from fleetctl.inventory.schema import read_inventory
from fleetctl.inventory.template import fill_command
from fleetctl.jobs import entries, reporting
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import Board
from fleetctl.jobs.outputs import distinct
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.lazy import LazySequence
from fleetctl.sources.formats import read_listing
from fleetctl.store.tasks import TaskEntry

SHELLS = st.sampled_from(["bash", "sh"])
WORDS = st.text("ab '\"\\$`*?~#;{}[]\n=-é", max_size=6)


def inventory(**sections):
    path = Path("inventory.yaml").absolute()
    return read_inventory(parse(json.dumps({"hosts": ["a"], **sections}, ensure_ascii=False), str(path)), path)


def resolve(given=None, command="true", **keys):
    return ResolvedJob(inventory(jobs={"j": {"command": command, **keys}}), "j", given or {})


def arguments(script, shell="bash", env=None):
    """The arguments that a real shell makes of the words after `show`."""
    script = "show() { for word; do printf '%s\\0' \"$word\"; done; }\n" + script
    printed = subprocess.run([f"/bin/{shell}", "-c", script], capture_output=True, check=True, env=env).stdout
    return os.fsdecode(printed).split("\0")[:-1]


def shown(words, given=None, shell="bash", **keys):
    """The arguments of each task."""
    job = resolve(given, f"show {words}", **keys)
    rows = job.rows()
    lists = {f"rows.{name}": tuple(found) for name, found in distinct(rows, job.job.listed_columns()).items()}
    values = [job.values(TaskEntry(number=number, values=row), len(rows), "a") for number, row in enumerate(rows)]
    return [arguments(fill_command(job.job.command, own | lists), shell) for own in values]


def refusal(action):
    with pytest.raises(UsageError) as caught:
        action()
    return f"{caught.value.message}; {caught.value.fix}"


@pytest.mark.parametrize(
    ("words", "each", "expected"),
    [
        ("{seed:03d} 'r_{seed:02}' {task_number:02d}", {"seed": 7}, ["007", "r_07", "01"]),
        ("{lr:.0e} {lr:.4f} {lr}", {"lr": "0.001"}, ["1e-03", "0.0010", "0.001"]),
        ("{learning-rate} {model.lr} {a.b.0}", {"learning-rate": 1, "model.lr": 2, "a.b.0": 3}, ["1", "2", "3"]),
        ("{rows.top-k} {top-k:02d}", {"top-k": 4}, ["4", "04"]),
        ("{{seed:03d}} {{top-k}}", {"seed": 7, "top-k": 1}, ["{seed:03d}", "{top-k}"]),
        ("a {flags} {rows.flags}", {"flags": [["--amp", "x y"]]}, ["a", "--amp", "x y", "--amp", "x y"]),
        ('a {flags} "{flags}"', [{"flags": []}], ["a", ""]),
        ("{r}", {"r": [["0..5"]]}, ["0..5"]),
    ],
)
def test_placeholders_as_people_write_them(words, each, expected):
    assert shown(words, each=each) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        "{a:b}",
        '{"k":1}',
        "{print $1}",
        "{n++}",
        "{epoch:02d}",
        "{{epoch:02d}}",
        "{a-b}",
        "{a.b.c}",
        "{seed:1}",
        "{seed:.seed}",
        "{host:03d}",
        'print(f"{seed:03d}")',
        "${seed:03}",
    ],
)
def test_braces_that_belong_to_another_program_stay(text):
    assert shown(f"{{seed}} '{text}'", each={"seed": 7}) == [["7", text]]


@settings(max_examples=60)
@given(
    st.from_regex(r"v[a-z_]{0,3}([.-][a-z0-9]{1,3}){0,3}", fullmatch=True),
    st.lists(WORDS, max_size=4),
    st.booleans(),
    SHELLS,
)
def test_a_list_is_that_many_arguments_under_any_name(name, words, as_row, shell):
    each = [{name: words}] if as_row else {name: [words]}
    assert shown(f'< /dev/null x {{{name}}} y "{{{name}}}"', shell=shell, each=each) == [
        ["x", *words, "y", " ".join(words)]
    ]


@settings(max_examples=100)
@given(
    st.integers(-(10**6), 10**17).map(str) | st.sampled_from(["0.5", "2.25", "1e-3", "", "x", "1,5", "nan", "1 2"]),
    st.sampled_from(["d", "03d", "5d", "+d", "012d", ".2f", "08.3f", ".1e", "g"]),
    st.sampled_from(["%s", "'%s'", '"%s"']),
)
def test_a_formatted_number_is_what_printf_gives_or_is_refused(value, spec, quotes):
    words = quotes % f"{{v:{spec}}}"
    whole = value.lstrip("-").isdigit()
    if whole or (value in ("0.5", "2.25", "1e-3") and spec[-1] != "d"):
        value = value if spec[-1] == "d" else value[:9]  # printf has more digits than a double.
        assert shown(words, each={"v": value}) == [arguments(f'show "$(LC_ALL=C printf %{spec} {value})"')]
    else:
        assert "number, and one value is" in refusal(lambda: shown(words, each={"v": value}))


@settings(max_examples=150)
@given(
    st.integers(-20, 20) | st.integers(10**15, 10**17),
    st.integers(-3, 30),
    st.none() | st.integers(-2, 40),
    st.sampled_from([0, 3]),
    st.booleans(),
)
def test_a_range_is_what_bash_makes_of_it_or_is_refused(first, length, step, width, from_params):
    ends = [str(number).zfill(width if first >= 0 else 0) for number in (first, first + length)]
    rest = "" if step is None else f"..{step}"
    written = "{first}..{last}" + rest if from_params else "..".join(ends) + rest
    try:
        job = resolve({"last": ends[1]}, params={"first": ends[0], "last": None}, each={"n": written})
        found = [row["n"] for row in job.rows()]
    except UsageError as error:
        reasons = {
            "runs backwards": length < 0 or (step or 0) < 0,
            "step of this range is 0": step == 0,
            "longer than the range": 0 < length < (step or 0),
        }
        assert error.fix and any(applies for words, applies in reasons.items() if words in error.message)
    else:
        assert found == arguments(f"show {{{'..'.join(ends)}{rest}}}")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"each": {"n": "0..1000000000000000"}}, "more than 1,000,000 tasks"),
        ({"each": {"n": "0.." + "9" * 5000}}, "more than 100 digits"),
        ({"each": {"n": "0..5..20"}}, "write 0..20..5"),
        ({"each": {"n": "20..0..-5"}}, "write 0..20..5"),
        ({"each": {"n": "0..{last}"}, "params": {"last": "4..2"}}, "a whole number"),
        ({"each": {"n": {"0..5": None}}}, "without braces: 0..5"),
        ({"each": {"n": [None, "--amp"]}}, "write [] for no argument"),
        ({"each": {"learning rate": 1}}, "learning-rate"),
        ({"each": {"rows.a": 1}}, "own placeholders"),
    ],
)
def test_a_refusal_gives_the_right_spelling(keys, words):
    assert words in refusal(lambda: resolve(**keys).rows())


def test_a_product_is_in_order_and_is_named_as_a_list_of_it_would_be():
    rows = resolve(each={"a": ["x", "08..10", "y"], "b": "0..3000..2"}).rows()
    pairs = itertools.product(["x", "08", "09", "10", "y"], range(0, 3001, 2))
    listed = [{"a": a, "b": str(b)} for a, b in pairs]
    assert list(rows) == listed and digest("c", None, rows) == digest("c", None, listed)


def test_a_job_that_began_with_a_range_as_text_keeps_its_tasks():
    job, stored = resolve(each={"n": "0..20..5"}), [TaskEntry(number=0, values={"n": "0..20..5"}, state="done")]
    assert list(rows := job.rows(stored)) == [{"n": "0..20..5"}]
    assert "keeps it until --fresh" in job.notes(rows, stored)[0]


def test_a_files_columns_take_formats_and_dashes_and_stay_the_same_tasks():
    Path("rows.csv").write_text("Learning-Rate,seed\n0.1,3\n")
    assert shown("{learning-rate} {seed:02d} {a-b}", each="rows.csv") == [["0.1", "03", "{a-b}"]]
    job = resolve(command="show {learning-rate}", each="rows.csv")
    board = Board([TaskEntry(number=0, values={"learning_rate": "0.1"}, state="done")])
    ActiveJob(job, entries.new(job), board).update_rows(job, job.rows())
    assert [(task.number, task.state) for task in board.listed()] == [(0, "done")]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"each": {"n": "1-3"}}, "written as 1..3"),
        ({"each": {"n": "0.1..0.5"}}, "whole numbers"),
        ({"each": [{"n": "0..5"}]}, "where `each` is a mapping"),
        ({"each": {"n": "1,2"}}, "write [1,2]"),
        ({"each": {"n": "--amp --compile"}}, "[--amp, --compile]"),
        ({"each": {"n": "~/data"}, "command": "ls {n}"}, "write ~/{n}"),
        ({"each": {"n": "{tag}/a"}, "params": {"tag": "x"}}, "only in a range"),
        ({"each": {"n": 1}, "command": "echo {n:>3}"}, "{n:>3} in `command` stays text"),
        ({"each": {"n": 1}, "then": "echo {n:03d}"}, "no one value of n"),
        ({"each": {"top_k": 1}, "command": "echo {top-k}"}, "write {top_k}"),
        ({"env": {"OUT": "/scratch/$USER"}}, "$USER in the value of OUT stays text"),
        ({"workdir": "/scratch/$USER"}, "$USER in `workdir` stays text"),
        ({"each": {"n": ["0..5", "../a", "2024-01-05", "2024-01"]}, "command": "awk '{print $1}' {n} {a:b}"}, None),
        ({"env": {"PATH": "~/bin:$PATH", "PRICE": "$5"}, "log": "$HOME/{task:03d}.log"}, None),
    ],
)
def test_text_that_may_be_a_mistake_gets_a_note(keys, words):
    job = resolve(**keys)
    assert [words in note for note in job.notes(job.rows(), [])] == ([True] if words else [])


def variable(name, template, inherited, **values):
    return expanded({name: fill_variable(name, template, values)}, inherited)[name]


ENTRIES = ["~", "~/bin", "$HOME", "${HOME}/a b", "$HOME.old", "/opt/x~", "/a/~/b", "$MY_PATH", "${MY_PATH}/sub", "."]


@settings(max_examples=80)
@given(st.lists(st.sampled_from(ENTRIES), min_size=1, max_size=4), WORDS.filter(bool), SHELLS)
def test_a_search_path_is_what_a_shell_would_assign(parts, before, shell):
    template, env = ":".join(parts), {"HOME": os.environ["HOME"], "MY_PATH": before}
    assignment = template.replace(" ", "\\ ")
    assert [variable("MY_PATH", template, env)] == arguments(f'MY_PATH={assignment}; show "$MY_PATH"', shell, env)


@given(st.sampled_from(["~", "~/x", "$HOME", "$V", "${V}"]) | WORDS)
def test_a_placeholders_value_is_never_expanded_in_a_variable(value):
    assert variable("V", "{x}:$V", {"V": "old"}, x=value) == (f"{value}:old")
    assert fill_path("$HOME/{x}", {"x": value}) == f"~/{value}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("/opt/lib:$V", "/opt/lib"),
        ("$V:/opt/lib", "/opt/lib"),
        ("/a:${V}:/b", "/a:/b"),
        ("--cache=$HOME/c -I$HOME/i", "--cache=HOME/c -IHOME/i"),
        *((text, text) for text in ["box:~/d", "box:$HOME/d", "~5", "a ~/b", "$VV", "$HOMES", "pa$$V", "${V:-x}"]),
    ],
)
def test_an_unset_variable_leaves_no_empty_entry_and_other_text_stays(template, expected, home):
    assert variable("V", template, {"VV": "x"}).replace(str(home), "HOME") == expected


@pytest.mark.parametrize("path", ["out/{n}*.pt", "out/*{n}.pt"])
def test_a_glob_that_would_match_another_tasks_output_is_refused(path):
    tasks = [TaskEntry(number=n, values={"n": str(n)}) for n in range(12)]
    assert "also matches" in refusal(lambda: resolve(each={"n": 1}, expect=path).check_outputs_differ(tasks))
    resolve(each={"n": 1}, expect="out/*_{n}_*.pt").check_outputs_differ(tasks)


@pytest.mark.parametrize(
    "text",
    [
        "name,address,port\n服务器,10.0.0.1,2222\n机器 7,10.0.0.2,\n",
        "[g]\n服务器 ansible_host=10.0.0.1 ansible_port=2222\n机器7 ansible_host=10.0.0.2\n",
    ],
)
def test_a_name_with_no_ascii_gives_way_to_the_address(text):
    assert [host.name for host in read_listing(text, "hosts", ".")] == ["10.0.0.1-2222", "7"]
    assert inventory(hosts=[{"name": "服务器", "address": "10.0.0.1:2222"}]).hosts[0].name == "10.0.0.1-2222"


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "text",
    ["a\n" * 3_000_000, "[g]\n" + "a\n" * 3_000_000, "ab " * 2_000_000, "[" + "{}," * 2_000_000 + "{}]"],
    ids=["lines", "ansible", "one line", "json"],
)
def test_an_oversized_host_list_is_refused_before_it_is_parsed(text):
    def read():
        with pytest.raises(FleetError, match="has more than"):
            read_listing(text, "hosts", ".")

    assert peak_bytes(read) < 4 * len(text)


def test_ansibles_json_is_limited_in_hosts_and_not_in_variables_that_are_ignored():
    with pytest.raises(FleetError, match="hosts, groups and settings"):
        read_listing(json.dumps({"g": {"hosts": ["a"] * 300_001}}), "hosts", ".")
    variables = {"ansible_port": 2222, "facts": [0] * 300_001}
    (host,) = read_listing(json.dumps({"g": {"hosts": ["a"]}, "_meta": {"hostvars": {"a": variables}}}), "hosts", ".")
    assert host.routes[0].port == 2222


def test_previewing_a_new_job_keeps_no_task_in_memory():
    job = resolve(each={"n": "1..20000"}, expect="out/{n}")

    def preview():
        active = ActiveJob(job, entries.new(job), Board([]))
        active.update_rows(job, job.rows())
        job.check_outputs_differ(active.board.view())
        report = reporting.job_report(active.entry, active.board, False, lazy=True)
        assert sum(int(task.params["n"]) for task in report.tasks) == 20000 * 20001 // 2

    assert peak_bytes(preview) < 20000 * 120


@pytest.mark.parametrize("size", [0, 1, 5001])
def test_a_lazy_sequence_prints_as_a_list_does(size, capsys):
    tasks = [
        Task(name="é", params={"n": str(n)}, state="", host=None, gpus=(), attempts=0, exit_code=None, reason=None)
        for n in range(size)
    ]
    print_listing(jobs=[{"tasks": tasks}, {"tasks": tasks[:1]}])
    whole = capsys.readouterr().out
    print_listing(jobs=[{"tasks": LazySequence(length, tasks.__getitem__)} for length in (size, min(size, 1))])
    assert capsys.readouterr().out == whole


@pytest.mark.parametrize("old", [{}, {"LIBS": "/old"}])
@pytest.mark.parametrize("text", ["/x${LIBS:+:${LIBS}}", "/x${LIBS:+:$LIBS}:/y", "${LIBS:+$LIBS:}/x", "-a ${LIBS:-}"])
def test_a_guarded_variable_is_what_bash_makes_of_it(text, old):
    by_bash = subprocess.check_output(["/bin/bash", "--norc", "-c", f'printf %s "{text}"'], env=old, text=True)
    assert expanded({"LIBS": fill_variable("LIBS", text, {})}, old) == {"LIBS": by_bash}
