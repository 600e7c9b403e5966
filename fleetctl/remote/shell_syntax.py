"""Finding where the statements, pipelines and commands of a bash script begin and end. Words are left as text."""

import re
from dataclasses import dataclass, field

_BLANK = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_RESERVED = re.compile(r"(?:[a-z]+|[{}!]|\[\[|\]\])(?=[ \t\n;&|()<>]|\\\n|\Z)")
_REDIRECTION = re.compile(r"(?:\d+|\{\w+\})?(<<<|<<-|<<|<>|<&|>&|>>|>\||[<>](?!\())|&>>?")
_FUNCTION = re.compile(r"function[ \t]+[^\s(]+(?:[ \t]*\([ \t]*\))?|[^\s;&|()<>=$'\"`]+[ \t]*\([ \t]*\)")
_CLOSERS = {"then", "elif", "else", "fi", "do", "done", "esac", "}"}


class Unreadable(Exception):
    """The script has a syntax error, or syntax that this module does not know."""


@dataclass
class Command:
    kind: str
    """`simple`, `function`, `subshell`, `compound`, or `expression` for [[ ]] and (( ))."""
    start: int
    end: int = 0
    words: list[str] = field(default_factory=list)
    conditions: list["Script"] = field(default_factory=list)
    """The scripts after `if`, `elif`, `while` and `until`."""
    bodies: list["Script"] = field(default_factory=list)
    body_end: int = 0
    """Where a compound command ends, without its redirections."""
    defines: tuple[str, "Pipeline"] | None = None
    """A function's name and body."""


@dataclass
class Pipeline:
    start: int
    negated: bool
    stages: list[Command]
    operator: str | None = None
    """The `&&` or `||` that follows it."""

    @property
    def end(self) -> int:
        return self.stages[-1].end


@dataclass
class Statement:
    pipelines: list[Pipeline]
    after_ampersand: int | None = None
    """Set if it runs in the background."""

    @property
    def start(self) -> int:
        return self.pipelines[0].start

    @property
    def end(self) -> int:
        return self.pipelines[-1].end


Script = list[Statement]


def parse(text: str) -> Script:
    reader = _Reader(text)
    try:
        script = reader.script()
    except RecursionError:
        raise Unreadable from None
    if reader.at < len(text):
        raise Unreadable
    return script


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self._documents: list[tuple[str, bool]] = []
        """The here-documents that begin on the next line: each one's end marker, and whether tabs may precede it."""

    def script(self) -> Script:
        statements: Script = []
        while True:
            self._skip_lines()
            if self.at >= len(self.text) or self._sees(")", ";;", ";&") or self._reserved() in _CLOSERS:
                return statements
            statement = Statement([self._pipeline()])
            while operator := self._take("&&", "||"):
                statement.pipelines[-1].operator = operator
                self._skip_lines()
                statement.pipelines.append(self._pipeline())
            if self._take("&"):
                statement.after_ampersand = self.at
            elif not self._sees(";;", ";&"):
                self._take(";")
            statements.append(statement)

    def _pipeline(self) -> Pipeline:
        start, negated = self.at, False
        while (word := self._reserved()) in ("!", "time"):
            self._expect(word)
            self._take("-p ")
            negated ^= word == "!"
        stages = [self._command()]
        while not self._sees("||") and self._take("|&", "|"):
            self._skip_lines()
            stages.append(self._command())
        return Pipeline(start, negated, stages)

    def _command(self) -> Command:
        word = self._reserved()
        command = Command("compound", self.at)
        if header := _FUNCTION.match(self.text, self.at):
            self.at = header.end()
            self._skip_lines()
            body = self._command()
            name = header[0].replace("(", " ").replace(")", " ").split()[-1]
            return Command("function", command.start, body.end, defines=(name, Pipeline(body.start, False, [body])))
        if self._take("(("):
            command.kind = "expression"
            self._skip_to(")")
            self._expect(")")
        elif self._take("("):
            command.kind, command.bodies = "subshell", [self.script()]
            self._expect(")")
        elif word == "[[":
            command.kind = "expression"
            self._conditional()
        elif word == "{":
            command.bodies.append(self._between("{", "}"))
        elif word == "if":
            self._if(command)
        elif word in ("while", "until"):
            self._expect(word)
            command.conditions.append(self.script())
            command.bodies.append(self._between("do", "done"))
        elif word in ("for", "select"):
            self._for(command)
        elif word == "case":
            self._case(command)
        else:
            command.kind = "simple"
        command.end = command.body_end = self.at
        self._arguments(command)
        if command.end == command.start:
            raise Unreadable
        return command

    def _arguments(self, command: Command) -> None:
        while True:
            self._skip_blanks()
            if redirection := _REDIRECTION.match(self.text, self.at):
                self.at = redirection.end()
                target = self._word()
                if redirection[1] in ("<<", "<<-"):
                    self._documents.append((re.sub(r"""['"\\]""", "", target), redirection[1] == "<<-"))
            elif command.kind == "simple" and (word := self._word()):
                command.words.append(word)
            else:
                return
            command.end = self.at

    def _between(self, opener: str, closer: str) -> Script:
        self._expect(opener)
        script = self.script()
        self._expect(closer)
        return script

    def _conditional(self) -> None:
        while self._reserved() != "]]":
            if not self._word() and not self._take(*"&|()<>\n"):
                raise Unreadable
        self._expect("]]")

    def _if(self, command: Command) -> None:
        while self._take("if", "elif"):
            command.conditions.append(self.script())
            self._expect("then")
            command.bodies.append(self.script())
            if self._reserved() != "elif":
                break
        if self._take("else"):
            command.bodies.append(self.script())
        self._expect("fi")

    def _for(self, command: Command) -> None:
        self._word()
        if self._take("("):
            self._skip_to(")")
        else:
            self._word()
            self._skip_lines()
            if self._reserved() == "in":
                while self._word():
                    pass
        self._take(";")
        self._skip_lines()
        command.bodies.append(self._between("{", "}") if self._sees("{") else self._between("do", "done"))

    def _case(self, command: Command) -> None:
        self._expect("case")
        self._word()
        self._skip_lines()
        self._expect("in")
        self._skip_lines()
        while self._reserved() != "esac":
            self._take("(")
            while self._word() and self._take("|"):
                pass
            self._expect(")")
            command.bodies.append(self.script())
            self._take(";;&", ";;", ";&")
            self._skip_lines()
        self._expect("esac")

    def _word(self) -> str:
        self._skip_blanks()
        start, text = self.at, self.text
        while self.at < len(text):
            if text.startswith(("<(", ">("), self.at):
                self._substitution()
            elif text[self.at] == "(" and self.at > start and text[self.at - 1] in "=?*+@!":
                # An array, or an extended glob.
                self.at += 1
                self._skip_to(")", comments=True)
            elif text[self.at] in " \t\n;&|()<>":
                break
            else:
                self._piece(quoted=False)
        return text[start : self.at]

    def _piece(self, quoted: bool) -> None:
        """Pass one character, or the whole of a quotation or an expansion."""
        text, start = self.text, self.at
        if text.startswith("$(", start) and not text.startswith("$((", start):
            self._substitution()
        elif text.startswith(("$(", "${"), start):
            self.at += 2
            self._skip_to(")" if text[start + 1] == "(" else "}")
        elif text[start] == "`":
            self._match(r"`(?:\\.|[^\\`])*`")
        elif not quoted and text.startswith(("'", "$'"), start):
            self._match(r"'[^']*'|\$'(?:\\.|[^\\'])*'")
        elif text[start] == '"':
            self.at += 1
            self._skip_to('"')
        else:
            self._match(r"\\.|\$\$|[^\\]")

    def _substitution(self) -> None:
        self.at += 2
        outer, self._documents = self._documents, []
        self.script()
        self._expect(")")
        self._documents = outer

    def _skip_to(self, closer: str, comments: bool = False) -> None:
        while not self.text.startswith(closer, self.at):
            if self.at >= len(self.text):
                raise Unreadable
            if closer == ")" and self.text[self.at] == "(":
                self.at += 1
                self._skip_to(")")
            elif comments and self.text[self.at] == "#" and self.text[self.at - 1] in " \t\n(":
                self._skip_blanks()
            else:
                self._piece(quoted=closer == '"')
        self.at += 1

    def _skip_blanks(self) -> None:
        self._match(_BLANK)

    def _skip_lines(self) -> None:
        while self._take("\n"):
            for marker, indented in self._documents:
                tabs = r"\t*" if indented else ""
                end = re.compile(rf"^{tabs}{re.escape(marker)}$\n?|\Z", re.MULTILINE).search(self.text, self.at)
                assert end
                self.at = end.end()
            self._documents = []

    def _match(self, pattern: str | re.Pattern[str]) -> None:
        compiled = re.compile(pattern, re.DOTALL) if isinstance(pattern, str) else pattern
        if not (found := compiled.match(self.text, self.at)):
            raise Unreadable
        self.at = found.end()

    def _reserved(self) -> str:
        """The next word, if it looks like one of the shell's own. It is not passed."""
        self._skip_blanks()
        found = _RESERVED.match(self.text, self.at)
        return found[0] if found else ""

    def _sees(self, *tokens: str) -> str | None:
        self._skip_blanks()
        return next((token for token in tokens if self.text.startswith(token, self.at)), None)

    def _take(self, *tokens: str) -> str | None:
        token = self._sees(*tokens)
        self.at += len(token or "")
        return token

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise Unreadable
