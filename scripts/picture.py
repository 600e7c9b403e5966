"""`.venv/bin/python scripts/picture.py` draws docs/ps.svg again, from a real `fleetctl ps` on the demo."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

TYPED = "fleetctl top-up >/dev/null; fleetctl stop nc-050d >/dev/null; echo BEGIN; fleetctl ps\n"

demo = subprocess.run(
    [sys.executable, "-m", "fleetctl", "demo", "--shell"],
    input=TYPED,
    env={**os.environ, "FORCE_COLOR": "1", "COLUMNS": "80", "NO_COLOR": ""},
    capture_output=True,
    text=True,
    check=True,
)
console = Console(record=True, width=80, file=io.StringIO())
console.print(Text.from_ansi("$ fleetctl ps\n" + demo.stdout.partition("BEGIN\n")[2].rstrip()))
svg = console.export_svg(title="fleetctl, on simulated GPUs", theme=MONOKAI, unique_id="ps")
# The picture should fetch nothing.
svg = re.sub(r"\s*@font-face \{.*?\}|\s*<!--.*?-->", "", svg, flags=re.DOTALL)
svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1)
(Path(__file__).parent.parent / "docs/ps.svg").write_text(svg.replace("Fira Code", "DejaVu Sans Mono, Menlo"))
