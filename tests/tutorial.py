"""Follows a tutorial as its reader would: saves its files, gives its commands, and compares what they print."""

import re
import subprocess

from tests.driver import ROOT

_BLOCK = re.compile(r"(?:Save \w+ as `(?P<file>[^`]+)`[^`]*?)?^```(?P<kind>\w+)\n(?P<text>.*?)^```$", re.M | re.S)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.M)


class Tutorial:
    """`shortcuts` replace text in the page's files, to save waiting. `varying` has patterns for what may differ."""

    def __init__(self, name, ctl, shortcuts, varying):
        self.ctl, self.varying = ctl, "|".join(varying)
        self.text = (ROOT / "docs" / name).read_text()
        self.commands = []
        files = {}
        for block in _BLOCK.finditer(self.text):
            if block["file"]:
                files[block["file"]] = block["text"]
            elif block["kind"] == "console":
                _, *parts = _COMMAND.split(block["text"])
                self.commands += zip(parts[::2], parts[1::2], strict=True)
        for file, old, new in shortcuts:
            assert files[file].count(old) == 1
            files[file] = files[file].replace(old, new)
        for file, text in files.items():
            (ctl.folder / file).write_text(text)

    def follow(self, until=None, **options):
        """Give the next commands, and stop before the one that begins with `until`. The options are the driver's."""
        count = [command.startswith(until) for command, _ in self.commands].index(True) if until else None
        for command, shown in self.commands[:count]:
            printed = self._give(command, options)
            assert self._matches(shown, printed), f"$ {command}\nThe page shows:\n{shown}\nIt printed:\n{printed}"
        del self.commands[:count]

    def _give(self, command, options):
        # A real shell reads each line. For fleetctl it only prints the arguments, which the driver then runs faster.
        script = "fleetctl() { printf '%s\\0' \"$@\"; }\n" + command
        said = subprocess.check_output(["bash", "-c", script], cwd=self.ctl.folder, text=True)
        return self.ctl(*said.split("\0")[:-1], **options).output if command.startswith("fleetctl ") else said

    def _matches(self, shown, printed):
        """Spacing does not count, and `...` on the page stands for any text."""
        shown, printed = (" ".join(re.sub(self.varying, "#", text, flags=re.M).split()) for text in (shown, printed))
        return re.fullmatch(".*".join(re.escape(part.strip()) for part in shown.split("...")), printed)
