"""Draws the plots of the docs from the tables beside them, so that each figure stands once."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
OURS, PEER = "#2166ac", "#b8b8b8"
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False})


def tables(page, heading):
    """The page's tables whose first column has this heading, each as rows of cells."""
    for is_table, lines in itertools.groupby((DOCS / page).read_text().splitlines(), lambda line: line[:1] == "|"):
        rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]
        if is_table and rows[0][0] == heading:
            yield [rows[0], *rows[2:]]


def save(figure, name):
    figure.savefig(DOCS / name, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def performance():
    titles = [f"{work}, {fleet}" for fleet in ("20 hosts at 80 ms", "100 hosts") for work in ("ps", "top-up")]
    figure, panels = plt.subplots(2, 2, figsize=(9, 5.6), layout="constrained")
    for panel, title, (_, *rows) in zip(panels.flat, titles, tables("performance.md", "Tool"), strict=True):
        tools = [row[0] for row in rows]
        walls = [[float(word.strip("()")) for word in row[1].split() if word != "to"] for row in rows]
        spread = [[median - least for median, least, _ in walls], [most - median for median, _, most in walls]]
        colours = [OURS if tool.startswith("fleetctl") else PEER for tool in tools]
        bars = panel.barh(tools, [wall[0] for wall in walls], xerr=spread, color=colours, error_kw={"linewidth": 0.8})
        panel.bar_label(bars, [f"{row[-1]} x" for row in rows], padding=3, fontsize=8)
        panel.set(title=title, xlabel="seconds")
        panel.margins(x=0.15)
        panel.invert_yaxis()
    save(figure, "performance.svg")


def reliability():
    (((_, *agents), *rows),) = tables("reliability.md", "First promise broken")
    figure, panels = plt.subplots(1, len(agents), figsize=(9, 3.2), sharex=True, sharey=True, layout="constrained")
    for column, (panel, agent) in enumerate(zip(panels, agents, strict=True), 1):
        bars = panel.barh([row[0] for row in rows], [int(row[column]) for row in rows], color=OURS)
        panel.bar_label(bars, padding=3, fontsize=8)
        panel.set(title=agent, xlabel="seeds of 1,000")
        panel.margins(x=0.15)
    panels[0].invert_yaxis()
    save(figure, "reliability.svg")


performance()
reliability()
