"""Adding checks to a bash script, so that a failing line or stage is not passed over.

The shell's own options cannot do this. `set -e` misses `a && b` and reaches into sourced files, `pipefail` fails
`yes | cmd`, and a trap is lost when the script sets its own and keeps bash from handing its pid to the last command.
So a call is inserted after each pipeline that is judged. It keeps `$?`, `$_`, PIPESTATUS and the line numbers, and
stays out of the trace of `set -x`. A script that needs no check, such as `cd x && python train.py`, is not changed.
"""

import functools
import os
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from fleetctl.agent.shell_report import DESCRIPTOR
from fleetctl.remote.shell_syntax import Command, Pipeline, Script, Statement, Unreadable, parse

# `_fleetctl_check LINE RULES OPTIONS` judges the pipeline that has just ended. RULES has a letter for each stage:
# x allows no status but 0, p also allows SIGPIPE, and g also allows SIGPIPE and 1. Among the OPTIONS, s returns the
# failure so that the caller exits, n reports SIGPIPE, z drops an allowed status, and r judges only a redirection.
# `_fleetctl_tell` writes from a subshell, so that the script survives if the keeper is gone. Even local names have a
# prefix, because the script may have made a variable read-only.
_FUNCTIONS = f"""
_fleetctl_return() {{ return "$1"; }};
_fleetctl_save() {{ _fleetctl_status=$?; }};
_fleetctl_resume() {{ return "$_fleetctl_status"; }};
_fleetctl_tell() {{ local _f_own=$?; (builtin echo "$1" >&{DESCRIPTOR}); return "$_f_own"; }};
_fleetctl_check() {{
    local _f_own=$? _f_stages=("${{PIPESTATUS[@]}}") _f_stage=0 _f_status _f_failed=0 _f_where;
    [[ $3 != *r* || $_f_own != 0 ]] || return 0;
    _fleetctl_stages=("${{_f_stages[@]}}");
    [[ $2 != ? ]] || _f_stages=("$_f_own");
    for _f_status in "${{_f_stages[@]}}"; do
        case ${{2:_f_stage++:1}}$_f_status in
            (?0 | g1) ;;
            ([pg]141) [[ $3 != *n* ]] || _fleetctl_tell "sigpipe $1 $_f_stage";;
            (*) _f_failed=$_f_status _f_where=$_f_stage;;
        esac;
    done;
    [[ $_f_own != 0 && $3 != *z* ]] && _fleetctl_status=$_f_own || _fleetctl_status=$_f_failed;
    [[ $_f_failed != 0 ]] || return 0;
    [[ $2 != ? ]] || _f_where=0;
    _fleetctl_tell "failed $1 $_f_where $_f_failed";
    [[ $3 != *s* ]] || return "$_f_failed";
}};
"""
PRELUDE = re.sub(r"\n *", " ", _FUNCTIONS).lstrip()
"""The functions that a checked script calls. They share its first line, so that no line's number changes."""

_MAX_BYTES = 60_000  # Linux allows an argument 128 KiB, and one argument holds both `activate` and the command.
_CLOSER = re.compile(r"(?:[ \t]|\\\n)*[a-z}]")
_GREPS = {"grep", "egrep", "fgrep", "zgrep"}
# These do no work of their own. `wait` and `kill` are missing because a script that uses them has seen to its jobs.
_IDLE = {":", "[", "alias", "break", "cd", "continue", "declare", "disown", "echo", "exit", "export", "false", "hash"}
_IDLE |= {"jobs", "let", "popd", "printf", "pushd", "pwd", "read", "readonly", "set", "shift", "shopt", "sleep"}
_IDLE |= {"test", "trap", "true", "type", "typeset", "ulimit", "umask", "unset"}


class Checked(NamedTuple):
    text: str
    lines: tuple[tuple[str, str], ...] = ()
    """For each number that the checks report, where the line is and what it says."""
    note: str | None = None


@functools.lru_cache(maxsize=256)
def add_checks(text: str, key: str, stops: bool, watch_jobs: bool, first_number: int = 0) -> Checked:
    """Add checks to the value of an inventory key, before its placeholders are filled in.

    With `stops`, a failing line ends the script. With `watch_jobs`, it also reports the jobs that it starts with `&`.
    """
    try:
        script = parse(text)
    except Unreadable:
        why = "its syntax was not understood"
    else:
        writer = _Writer(text, key, stops, first_number)
        writer.script(script, _Place(last=True, final=True, watched=watch_jobs and _has_jobs(script)))
        if len((checked := writer.result()).encode(errors="replace")) <= _MAX_BYTES:
            return Checked(checked, tuple(writer.lines))
        why = "it is too long"
    if stops:
        return Checked(f"set -eo pipefail; {text}", note=f"`{key}` runs under `set -eo pipefail`, because {why}")
    return Checked(text, note=f"the lines of `{key}` are not checked, because {why}")


@dataclass(frozen=True)
class _Place:
    """What surrounds a script or a statement."""

    judged: bool = True
    watched: bool = False
    """Its background jobs, and the commands that come after them, are reported."""
    last: bool = False
    """Its status is that of its shell or subshell, so that a plain command needs no check."""
    final: bool = False
    """It can be the last thing that the whole script runs."""
    piped: bool = False
    """A later stage reads its output."""
    judged_outside: bool = False
    """Its status is only for an outer check, which must not take a false test for a failure."""


class _Writer:
    def __init__(self, text: str, key: str, stops: bool, first_number: int) -> None:
        self.lines: list[tuple[str, str]] = []
        self._text, self._key, self._first_number = text, key, first_number
        self._strict = self._stops = stops
        self._judges_stages = True
        self._failing = {"false"}
        """The commands that always fail, with the script's own functions such as `die`."""
        self._insertions: list[tuple[int, str]] = []

    def result(self) -> str:
        pieces, done = [], 0
        for position, addition in sorted(self._insertions, key=lambda insertion: insertion[0]):
            pieces += [self._text[done:position], addition]
            done = position
        return "".join([*pieces, self._text[done:]])

    def script(self, script: Script, place: _Place) -> None:
        earlier = replace(place, last=False, final=False, judged_outside=False)
        for statement in script:
            self._statement(statement, place if statement is script[-1] else earlier)

    def _statement(self, statement: Statement, place: _Place) -> None:
        pipelines, background = statement.pipelines, statement.after_ampersand
        if place.watched and self._does_work(statement):
            # Older versions of bash hand their pid to the last command only if it has a line to itself.
            own_line = place.last and place.final and re.search(r"(?<!\\)\n\Z", self._text[: statement.start])
            self._insert(statement.start, _quietly('_fleetctl_tell work "$_"') + ("\n" if own_line else "; "))
        if background is not None:
            for stage in (stage for pipeline in pipelines for stage in pipeline.stages):
                self._inside(stage, _Place(judged=place.judged and len(pipelines) == 1, piped=True))
            if place.watched:
                report = f'_fleetctl_tell "job {self._number(statement)} $!" "$_"'
                self._insert(background, f" {_quietly(report)}; ")
            return
        # What stands before `||` is being tested, unless all that the script does about a failure is to exit with one.
        alternatives = [index for index, pipeline in enumerate(pipelines) if pipeline.operator == "||"]
        tested = alternatives[-1] + 1 if alternatives else 0
        gives_up = bool(alternatives) and alternatives[0] == tested - 1 and self._fails(pipelines[tested:])
        endings = ""
        for index, pipeline in enumerate(pipelines):
            is_test = pipeline.negated or (pipeline.operator is not None and self._is_test(pipeline.stages[-1]))
            as_condition = is_test and pipeline.operator and place.judged and place.judged_outside and not alternatives
            if as_condition:
                self._insert(pipeline.start, "if ")
            excused = not place.judged or (index < tested and not (gives_up and len(pipeline.stages) > 1))
            if excused or (is_test and not self._only_filters(pipeline)):
                for stage in pipeline.stages:
                    self._inside(stage, _Place(judged=False, watched=place.watched))
            else:
                here = replace(place, piped=True, judged_outside=False) if is_test else place
                self._pipeline(pipeline, here, alone=len(pipelines) == 1, may_stop=index >= tested)
            if as_condition:
                self._insert(pipeline.end, "; then :")
                endings += "; fi"
        # In `do (make) done`, the `done` needs a separator once a check stands before it.
        self._insert(statement.end, endings + ";" * bool(_CLOSER.match(self._text, statement.end)))

    def _pipeline(self, pipeline: Pipeline, place: _Place, alone: bool, may_stop: bool) -> None:
        stages, first = pipeline.stages, pipeline.stages[0]
        several = len(stages) > 1
        only_redirection = not several and first.kind == "compound"
        checked = several or self._needs_check(first, place)
        if checked and not alone:
            self._insert(pipeline.start, "{ ")
        if checked and only_redirection:
            self._insert(first.start, "{ ")
        if checked and all(re.fullmatch(r"\{[\w.-]+\}", word) for word in first.words or [""]):
            self._insert(first.start, "1>&1 ")  # The placeholders may stand for no words at all.
        for stage in stages:
            if only_redirection:
                self._inside(stage, replace(place, last=False, judged_outside=place.judged_outside and alone))
            else:
                piped = stage is not stages[-1]
                outside = piped or (alone and (place.judged_outside or not place.final))
                self._inside(stage, replace(place, piped=place.piped or piped, judged_outside=outside), forks=True)
        self._follow_options(first)
        if checked and only_redirection:
            self._insert(first.body_end, "; { _fleetctl_save; } 2>/dev/null; }")
        if checked:
            options = {
                "r": only_redirection,
                "s": self._stops and may_stop,
                "n": place.final,
                "z": place.judged_outside,
            }
            check = self._check(pipeline, place, "".join(letter for letter, on in options.items() if on))
            self._insert(pipeline.end, f"; {check}" if alone else f"; {check}; }}")

    def _needs_check(self, command: Command, place: _Place) -> bool:
        if command.kind == "compound":
            return command.end > command.body_end
        counts = command.kind == "expression" and re.fullmatch(r"\(\(.*(\+\+|--|[-+]=).*", self._source(command))
        return command.kind != "function" and not counts and (not place.last or place.piped)

    def _check(self, pipeline: Pipeline, place: _Place, options: str) -> str:
        stages = pipeline.stages
        rules = "".join("g" if _program(stage) in _GREPS else "p" for stage in stages)
        rules = (rules[:-1] if self._judges_stages else "") + (rules[-1] if place.piped else "x")
        call, resume = f'_fleetctl_check {self._number(pipeline)} {rules} -{options} "$_"', '_fleetctl_resume "$_"'
        check = f"{{ {call}; }} 2>/dev/null || exit; {_quietly(resume)}" if "s" in options else _quietly(call, resume)
        if len(stages) > 1 and "PIPESTATUS" in self._text:
            # This sets `$?` back to the shell's own too, so after a failure it is done only if PIPESTATUS decides.
            decides = "PIPESTATUS" in self._text[pipeline.end :] and not (pipeline.operator or place.final)
            replay = " | ".join(f'_fleetctl_return "${{_fleetctl_stages[{n}]}}"' for n in range(len(stages)))
            check += f"{';' if decides else ' &&'} {{ {replay}; }} 2>/dev/null"
        return check

    def _inside(self, command: Command, place: _Place, forks: bool = False) -> None:
        options = self._stops, self._judges_stages
        if command.defines and self._fails([command.defines[1]]):
            self._failing.add(command.defines[0])
        for condition in command.conditions:
            self.script(condition, _Place(judged=False, watched=place.watched))
        for body in command.bodies:
            self.script(body, replace(place, last=command.kind == "subshell"))
        if forks:
            self._stops, self._judges_stages = options

    def _follow_options(self, command: Command) -> None:
        """Obey `set +e` and `set +o pipefail` in the lines below them, until they are undone."""
        arguments = " ".join(command.words[1:]) if command.words[:1] == ["set"] else ""
        for sign, letters, name in re.findall(r"(?<!\S)([-+])([a-zA-Z]+)(?: (errexit|pipefail))?", arguments):
            if "e" in letters or name == "errexit":
                self._stops = self._strict and sign == "-"
            if name == "pipefail":
                self._judges_stages = sign == "-"

    def _is_test(self, command: Command) -> bool:
        finds_command = command.words[:2] in (["command", "-v"], ["command", "-V"])
        return command.kind == "expression" or finds_command or _program(command) in {"[", "test", *_GREPS}

    def _only_filters(self, pipeline: Pipeline) -> bool:
        """Whether it ends in a `grep` that tidies the output, as in `python train.py | grep -v Warning && ...`."""
        last = pipeline.stages[-1]
        options = " ".join(word for word in last.words if word.startswith("-"))
        tidies = re.search(r"(?<!\S)(-[a-zA-Z]*v|--invert-match|--line-buffered)", options)
        # Such a grep stops reading at its first match, and the stages before it may fail for that reason alone.
        leaves = re.search(r"(?<!\S)(-[a-zA-Z]*[qlm]|--quiet|--silent|--max-count)", options)
        leaves = leaves or re.search(r"(?<!2)> */dev/null", self._source(last))
        return len(pipeline.stages) > 1 and not pipeline.negated and bool(tidies) and not leaves

    def _fails(self, pipelines: list[Pipeline]) -> bool:
        """Whether these end with a failure on purpose, as `exit 1` and `{ echo failed && exit 1; }` do."""
        command = pipelines[-1].stages[-1]
        if command.bodies and command.bodies[-1] and command.kind in ("compound", "subshell"):
            return self._fails(command.bodies[-1][-1].pipelines)
        name = command.words[0] if command.words else None
        return name in self._failing or (name == "exit" and command.words[1:] != ["0"])

    def _does_work(self, statement: Statement) -> bool:
        if "PIPESTATUS" in self._source(statement):
            return False  # A report would overwrite it, and the pipeline that it describes has been reported.
        for stage in (stage for pipeline in statement.pipelines for stage in pipeline.stages):
            if stage.bodies and statement.after_ampersand is not None:
                return True
            idle = _program(stage) in {None, *_IDLE} or stage.words[:2] == ["kill", "-0"] or stage.words == ["exec"]
            if not idle or any(re.search(r"\$\((?!\()|`", word) for word in stage.words):
                return True
        return False

    def _number(self, part: Pipeline | Statement) -> int:
        line = self._text.count("\n", 0, part.start) + 1
        self.lines.append((f"line {line} of `{self._key}`", " ".join(self._source(part).replace("\\\n", "").split())))
        return self._first_number + len(self.lines) - 1

    def _source(self, part: Command | Pipeline | Statement) -> str:
        return self._text[part.start : part.end]

    def _insert(self, position: int, addition: str) -> None:
        self._insertions.append((position, addition))


def _quietly(*calls: str) -> str:
    """Calls that `set -x` does not show, and whose status sets off neither `set -e` nor an ERR trap."""
    return "{ " + " && ".join([*calls, ': "$_"']) + "; } 2>/dev/null"


def _program(command: Command) -> str | None:
    """The name of the program or builtin that a simple command runs."""
    words = [word for word in command.words if not re.match(r"\w+(\[.*\])?\+?=", word)]
    if words[:1] in (["stdbuf"], ["env"]):
        words = [word for word in words[1:] if not word.startswith("-")] or words
    return os.path.basename(words[0].lstrip("\\")) if words else None


def _has_jobs(script: Script) -> bool:
    stages = (stage for statement in script for pipeline in statement.pipelines for stage in pipeline.stages)
    inner = (body for stage in stages for body in (*stage.conditions, *stage.bodies))
    return any(statement.after_ampersand is not None for statement in script) or any(map(_has_jobs, inner))
