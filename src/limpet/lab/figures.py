"""Figures drawn from records. They use no pyplot, so they need no display and keep no state."""

from base64 import b64encode
from collections.abc import Mapping
from io import BytesIO

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from limpet.lab.records import Record, average_so_far

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#777777", "#E69F00", "#0072B2", "#009E73", "#D55E00", "#CC79A7", "#56B4E9")


def accuracy_over_tasks(records: Mapping[str, Record]) -> Figure:
    """As tasks go by: the mean over those trained so far, and the first task alone."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    mean, first = figure.subplots(1, 2, sharey=True)
    for index, (label, record) in enumerate(records.items()):
        accuracy = record["accuracy"]
        trained = range(1, len(accuracy) + 1)
        colour = _COLOURS[index % len(_COLOURS)]
        mean.plot(trained, average_so_far(accuracy), "o-", color=colour, ms=4, label=label)
        first.plot(trained, [row[0] for row in accuracy], "o-", color=colour, ms=4)
    for axes, title in ((mean, "All tasks so far"), (first, "The first task")):
        axes.set(title=title, xlabel="Tasks trained", ylim=(0, 100))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
    mean.set_ylabel("Test accuracy, %")
    for text in mean.legend(frameon=False, loc="lower left").get_texts():
        text.set_parse_math(False)
    return figure


def accuracy_matrices(records: Mapping[str, Record]) -> Figure:
    """Each task's accuracy after each task, from its own training on."""
    figure = Figure(figsize=(9, 3.1), layout="constrained")
    panels = figure.subplots(1, len(records), sharey=True, squeeze=False)[0]
    for axes, (label, record) in zip(panels, records.items(), strict=True):
        tasks = record["settings"]["tasks"]
        cells = np.full((tasks, tasks), np.nan)
        for trained, row in enumerate(record["accuracy"]):
            cells[trained, : trained + 1] = row[: trained + 1]
        edges = np.arange(tasks + 1) + 0.5
        mesh = axes.pcolormesh(edges, edges, cells, vmin=0, vmax=100)
        axes.set(xlabel="Task tested", ylim=(edges[-1], edges[0]), aspect="equal")
        axes.set_title(label, parse_math=False)
        axes.locator_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Tasks trained")
    figure.colorbar(mesh, ax=panels, label="Test accuracy, %", shrink=0.8)
    return figure


def data_url(figure: Figure) -> str:
    """The figure as the `src` of an image, for a page that must stand alone."""
    svg = BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"
