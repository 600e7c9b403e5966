"""Commands as people write them, and how each one must end."""

from typing import NamedTuple


class Case(NamedTuple):
    command: str
    own: int = 0
    """Its status by the shell's own rule."""
    unset: int | None = None
    """Its status when `strict` is not set, if that differs."""
    strict: int | None = None
    """Its status under `strict: true`, if that differs from `unset`."""
    note: str | None = None
    """A part of its note when `strict` is not set. If this is None, it has no note."""
    activate: str | None = None
    posix: bool = True
    """It means the same in sh."""


LEFT = -1
"""In place of a status: the shell exited with 0, but left its work in the background."""

# `fail N` is a program that exits with status N. `say` prints its arguments.
PROGRAMS = {"fail": 'exit "$1"', "say": 'echo "$@"', "serve": "exec sleep 600"}
FILES = {
    "data": "a\nb\n",
    "hook.sh": "false\nconda() { fail 4; [ -n '' ] && say no; say activated; }\nfail 5 | cat\n",
}


def bash(*arguments, **keys):
    return Case(*arguments, **keys, posix=False)


def earlier(command, status, note="line 1 of `command`", **keys):
    """A line that fails, and that is not the last."""
    return Case(command, strict=status, note=note, **keys)


def left(command, **keys):
    return Case(command, unset=LEFT, note="keep the command in the foreground", **keys)


CASES = {
    # Exit statuses.
    "a program": Case("say hi"),
    "a failing program": Case("fail 3", 3),
    "exec": Case("say a\nexec fail 3", 3),
    "exit": Case("say a\nexit 7\nsay b", 7),
    "not found": Case("say a; no-such-program", 127),
    "not executable": Case("say a\n./data", 126),
    "killed": Case("say a\nsh -c 'kill -USR1 $$'", 138),
    "killed in a pipeline": bash("sh -c 'kill -USR1 $$' | cat", unset=138, note="status 138"),
    "a syntax error": Case("if say a; then", 2, note="not understood"),
    # The last pipeline.
    "tee": Case("fail 3 | tee /dev/null", unset=3, note="stage 1 of line 1 of `command` (fail 3 | tee /dev/null)"),
    "tee with errors": Case("cd . && A=1 fail 3 2>&1 | tee -a /dev/null", unset=3, note="status 3"),
    "pipe with errors": bash("fail 3 |& cat", unset=3, note="status 3"),
    "tee that succeeds": Case("say a | tee /dev/null"),
    "a middle stage": Case("say a | fail 4 | cat >/dev/null; exit", unset=4, note="stage 2"),
    "a missing stage": Case("no-such-program | cat", unset=127, note="status 127"),
    "tee, then more": Case("fail 3 | cat && true", unset=3, note="status 3"),
    "tee or exit": Case("fail 3 | cat || exit 9", unset=9, note="status 3"),
    "tee or complain": Case("fail 3 | cat || { true; exit 9; }", unset=9, note="status 3"),
    "tee or complain and exit": Case("fail 3 | cat || { true && exit 9; }", unset=9, note="status 3"),
    "tee or exit, in a subshell": Case("fail 3 | cat || (true; exit 9)", unset=9, note="status 3"),
    "tee or false": Case("fail 3 | cat || false", unset=1, note="status 3"),
    "tee or die": Case("die() { true; exit 9; }\nfail 3 | cat || die now", unset=9, note="status 3"),
    "tee or warn": Case('warn() { say "$1"; }\nfail 3 | cat || warn now'),
    "a filter, then more": Case("{ say a; fail 3; } | grep -v x && true", unset=3, note="status 3"),
    "a filter or exit": Case("sh -c 'echo a; exit 3' | grep --line-buffered a || exit 9", unset=9, note="status 3"),
    "a filter that passes nothing": Case("say a | grep -v a && say no\n(say a | grep -v a && say no)\nsay b"),
    "a quiet filter": Case("sh -c 'echo a; exit 3' | grep -vq x && say b"),
    "tee and its status": Case("fail 3 | cat; rc=$?; exit $rc", unset=3, note="status 3"),
    "tee in a condition's body": Case("if true; then\n  fail 3 | cat\nfi", unset=3, note="line 2"),
    "tee in a subshell": Case("(cd . && fail 3 | cat)", unset=3, note="status 3"),
    "a loop into tee": Case("for n in 0 3; do fail $n; done | cat", unset=3, note="status 3"),
    "timed": bash("TIMEFORMAT=; time fail 3 | cat", unset=3, note="status 3"),
    "a stage on each line": Case("fail 3 |\n  # why\n  cat \\\n  | cat", unset=3, note="status 3"),
    "yes": Case("yes | head -1", note="SIGPIPE"),
    "head": Case("seq 1000000 | head -1", note="SIGPIPE"),
    "yes in an earlier line": Case("yes | head -1\nsay b"),
    "a loop into head": Case("for n in 1 2; do seq 1000000; done | head -1\nsay b"),
    "grep in the middle": Case("say a | grep x | tee /dev/null"),
    "grep with a buffer": Case("say a | LC_ALL=C stdbuf -oL /bin/grep x | cat"),
    "grep that breaks": Case("grep -s x missing | cat", unset=2, note="status 2"),
    "grep at the end": Case("say a | grep x", 1, note="stage 2"),
    "grep hides nothing": Case("fail 3 | grep -v x | cat", unset=3, note="stage 1"),
    "a filtering loop": Case('for f in data no; do [ -f "$f" ] && say "$f"; done | sort'),
    "a searching loop": Case("for w in a x; do grep $w data; done | sort"),
    "a reading loop": Case('cat data | while read w; do [ "$w" = a ] && say found; done\nsay b'),
    # Earlier lines.
    "a line": earlier("fail 3\nsay b", 3, "line 1 of `command` (fail 3) exited with status 3"),
    "a semicolon": earlier("fail 3; say b", 3),
    "a missing folder": earlier("# first\n\ncd missing 2>/dev/null\nsay b", 1, "line 3"),
    "a pipeline": earlier("fail 3 | cat\nsay b", 3),
    "and": earlier("fail 3 && say a\nsay b", 3),
    "and, in the middle": earlier("true && fail 3 && say a\nsay b", 3),
    "and, at the end": earlier("[ -f data ] && fail 3\nsay b", 3),
    "and, on two lines": earlier("true &&\n  fail 3\nsay b", 3, "line 2"),
    "an assignment": earlier("x=$(fail 3)\nsay b", 3),
    "a loop": earlier("for n in 0 3 0; do\n  fail $n\ndone", 3, "line 2"),
    "a case": earlier("case a in\n  (a|b) fail 3;;\n  *) say no\nesac\nsay b", 3, "line 2"),
    "a group": earlier("{ fail 3; say a; } 2>&1\nsay b", 3),
    "a subshell": earlier("(cd . && fail 3)\nsay b", 3),
    "a function's status": earlier("f() { return 3; }\nf\nsay b", 3, "line 2"),
    "a failing alternative": earlier("fail 2 || fail 3\nsay b", 3),
    "a loop's missing input": earlier("exec 2>/dev/null; while read x; do :; done <missing\nsay b", 1),
    "a bare test": earlier("test -f missing\nsay b", 1),
    "a line before exit 0": earlier("fail 3\nexit 0", 3),
    "a status that is read": earlier("fail 3\necho $?", 3),
    "a here-document's reader": earlier("fail 3 <<EOF\ntext\nEOF\nsay b", 3),
    "many failures": earlier("for n in $(seq 30); do fail $n; done; say b", 1, "status 30"),
    # What is no failure.
    "or": Case("fail 3 || true\nfail 3 && say a || say b\nsay c"),
    "if": Case("if fail 3; then say a; elif fail 3 | cat; then say b; else say c; fi\nsay d"),
    "while": Case("while fail 3; do :; done; until true; do :; done; say a"),
    "not": Case("! fail 3\n! true\nsay a"),
    "a tested group": Case("{ fail 3; fail 4; } || say a\nsay b"),
    "tests": Case("[ -f no ] && say a\ntest -f no && say b\ncommand -v no && say c\ngrep -q x data && say d\nsay e"),
    "a piped test": Case("say a | grep -q x && say b\ncd . && [ -f no ] && say c\n(cd .; [ -f no ] && say d)\nsay e"),
    "bash's tests": bash("[[ a =~ ^(b|c)$ && 1 < 2 ]] && say a\n(( 1 > 2 )) && say b\ni=0; ((i++))\nsay c"),
    "a false test at the end": Case("say a\n[ -f no ] && say b", 1),
    "a function's lines": Case("f() {\n  fail 3\n  fail 4 | cat\n}\nf\nsay b"),
    "bash's functions": bash("function f {\n fail 3; say a; }\nfunction g() ( fail 3; say b )\nf; g"),
    "a sourced file": Case(". ./hook.sh\nconda activate x\nsay b"),
    # The script's own settings.
    "set -e": Case("set -e\nsay a\nfail 3\nsay b", 3),
    "set -e and tests": Case("set -eu\n[ -f no ] && say a\nfor n in 1; do [ -f no ] && say b; done >&1\nsay c"),
    "set +e": Case("set +e\nfail 3\nsay $?\nset -e\nsay b", note="status 3"),
    "set +e, undone": Case("set +e; fail 3; set -e; fail 4 && say a\nsay b", strict=4, note="status 4"),
    "pipefail": bash("set -euo pipefail\nfail 3 | cat\nsay b", 3),
    "pipefail and yes": bash("set -o pipefail\nyes | head -1", 141, note="SIGPIPE"),
    "no pipefail": bash("set +o pipefail\nfail 3 | cat"),
    "set -x": bash("set -x\nsay a\ntrue && say b\nfor n in 1; do say c; done\nsay d"),
    "set -a": Case("set -a; A=1; set +a; sh -c 'echo $A'"),
    "an exit trap": Case("trap 'echo bye $? >&2' EXIT\nsay a\nfail 3", 3),
    "an error trap": bash("trap 'echo caught $LINENO' ERR\nset +e\nfail 3\nsay b", note="line 3"),
    "a debug trap": bash("trap : DEBUG\nfail 3 | cat", unset=3, note="status 3"),
    "a signal trap": Case("trap 'say caught; exit 5' USR1\nkill -USR1 $$\nsay b", 5),
    "redirected output": earlier("exec >/dev/null 2>&1 3>&1 9>&1\nfail 3\nsay b", 3, "line 2"),
    "read-only names": earlier("readonly stage=dev status=new\nfail 3\nsay b", 3, "line 2"),
    "no PATH": earlier("IFS=0; PATH=/nowhere\nfalse\necho b", 1, "line 2"),
    "PIPESTATUS": bash('set +e; fail 3 | fail 4 | cat\necho "${PIPESTATUS[@]}"', note="status 4"),
    "exit with PIPESTATUS": bash("fail 3 | cat; exit ${PIPESTATUS[0]}", 3, note="status 3"),
    "PIPESTATUS in a chain": bash('say a | cat && echo "${PIPESTATUS[@]}"'),
    "PIPESTATUS in a function": bash("set -u; f() { echo ${PIPESTATUS[1]}; }\nsay a | cat\nf"),
    "PIPESTATUS elsewhere": bash("echo ${PIPESTATUS[0]}; fail 3 | cat; exit", unset=3, note="status 3"),
    "the last argument": bash('mkdir -p data.d; echo "$_"; true x && echo $_\necho $LINENO $# $0'),
    # Syntax.
    "here-documents": Case("cat <<EOF; cat <<-'END' | cat\nfail 3; $((1+1)) ' )\nEOF\n\tfail 3 && $x\n\tEND\nsay b"),
    "a here-document and more": Case("cat <<EOF && say a\nx\nEOF\nx=$(cat <<EOF\ny\nEOF\n)\nsay $x"),
    "continuations": Case("say a \\\n  b \\\n  && say c # it's; fail 3\nsay d#e \\; f"),
    "quotes": Case("""say 'a; fail 3\n' "b | $(say ")" '"'; say c) `say d`" ${x:-"e; }"}\nsay f"""),
    "words of the shell": Case("say if then done { }\nfor do in do done; do say $do; done\nsay fi"),
    "a case in a substitution": Case("x=$(case a in a) say b;; esac)\nsay $x"),
    "arrays": bash("a=(1 # it's one\n  '2)' $(say 3))\nfor ((i=0; i<${#a[@]}; i++)); do say ${a[i]}; done"),
    "bash's words": bash("shopt -s extglob\nsay @(data|x) $'a\\'; b' {1..2} &>/dev/stdout\ncat <(say c) <<<d; say e"),
    "awk and find": Case("awk '{print $1; exit}' data\nfind data -exec say {} \\;\nsay b"),
    "no semicolon before done": Case("for d in . .; do (cd $d && say a) done; for n in 1; do say b | (cat) done"),
    "no semicolon before fi": Case("if (true) then (say a) else (say b) fi; { (say c) }; case a in a) (say d) esac"),
    "break": Case("for n in 1 2 3; do [ $n = 1 ] && continue; say $n; break; done\nsay b"),
    # Background jobs.
    "nohup": left("nohup serve >/dev/null 2>&1 &"),
    "nohup and its pid": left("cd . && nohup serve >/dev/null 2>&1 & echo $! >/dev/null\nsleep 0.1; kill -0 $!"),
    "disown": left("say a\nserve &\ndisown; exit 0", posix=False),
    "jobs in a loop": left("for n in 1 2; do serve & done"),
    "a job in a subshell": left("(serve &)"),
    "a group as a job": left("{ say a >/dev/null; serve; } &\nsleep 0.2"),
    "a piped job": left("serve | cat &"),
    "wait": Case("fail 0 & fail 0 & wait"),
    "wait for one": Case("fail 3 & pid=$!\nserve &\nwait $pid", 3),
    "wait for the work alone": Case("say a & pid=$!\nserve &\nwait $pid"),
    "a helper": Case("serve & say a"),
    "a helper, then exec": Case("serve &\nsleep 0.1\nexec say a"),
    "a helper and a loop": Case("(serve &)\nfor n in 1 2; do say $n; done; echo done"),
    "a helper that is killed": Case("serve & sleep 0.1; kill $!"),
    "a helper and a failure": Case("serve & fail 3", 3),
    # Activation.
    "a venv": Case("say $VIRTUAL_ENV", activate=". venv/bin/activate"),
    "conda": Case("say b", activate='eval "$(cat hook.sh)" && conda activate x'),
    "a failing activate": Case("say b", 3, activate="true && fail 3"),
    "activate's first line": earlier("say b", 3, "line 1 of `activate`", activate="fail 3\nA=1"),
    "activate's pipeline": Case("true", unset=3, note="of `activate`", activate="fail 3 | cat"),
    "lines in both": earlier("true\nfail 3\ntrue", 3, "line 2 of `command`", activate="A=1\nB=2 # both"),
}
