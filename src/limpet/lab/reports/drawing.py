"""Figures drawn from records. They use no pyplot, so they need no display and keep no state."""

import math
import textwrap
from base64 import b64encode
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from limpet.lab.records import Record, average_so_far
from limpet.lab.sweeps.estimates import Estimate, estimate

Seeds = Mapping[str, Sequence[Record]]
"""By label, the records of runs that differ only in their seed."""

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#777777", "#E69F00", "#0072B2", "#009E73", "#D55E00", "#CC79A7", "#56B4E9")
_MARKERS = "os^DvP"  # fewer than the colours, so that no pair of the two comes back soon
_DASHES = ("-", "--", ":")
_INCHES_WIDE = 9
_MATRICES_IN_A_ROW = 4


def accuracy_over_tasks(runs: Seeds) -> Figure:
    """As tasks go by: the mean over those trained so far, and the first task alone."""
    shown = {label: index for index, label in enumerate(runs) if runs[label]}
    figure = new_figure(3.2, list(shown))
    mean, first = figure.subplots(1, 2, sharey=True)
    for label, index in shown.items():
        matrices = [record["accuracy"] for record in runs[label]]
        trained = range(1, len(matrices[0]) + 1)
        averages = zip(*map(average_so_far, matrices), strict=True)
        firsts = zip(*([row[0] for row in matrix] for matrix in matrices), strict=True)
        draw_band(mean, trained, [estimate(seeds) for seeds in averages], index)
        draw_band(first, trained, [estimate(seeds) for seeds in firsts], index)
    for axes, title in ((mean, "All tasks so far"), (first, "The first task")):
        axes.set(title=title, xlabel="Tasks trained")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        tidy(axes)
    mean.set_ylabel("Test accuracy, %")
    add_legend(figure, shown)
    return figure


def accuracy_matrices(runs: Seeds) -> Figure:
    """Each task's accuracy after each task, from its own training on."""
    rows = math.ceil(len(runs) / _MATRICES_IN_A_ROW)
    columns = math.ceil(len(runs) / rows)
    inches_high = rows * (3.1 if columns < _MATRICES_IN_A_ROW else 2.5)
    figure = Figure(figsize=(_INCHES_WIDE, inches_high), layout="constrained")
    means = {label: _mean_matrix(records) for label, records in runs.items()}
    lowest = min(np.nanmin(cells, initial=90) for cells in means.values()) // 10 * 10
    for index, (label, cells) in enumerate(means.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        edges = np.arange(len(cells) + 1) + 0.5
        # Thousands of cells as shapes would make the page megabytes long.
        is_large = len(cells) > 10
        mesh = axes.pcolormesh(edges, edges, cells, vmin=lowest, vmax=100, rasterized=is_large)
        axes.set(xlabel="Task tested", ylim=(edges[-1], edges[0]), aspect="equal")
        axes.set_ylabel("" if index % columns else "Tasks trained")
        axes.set_title(textwrap.fill(label, 24), parse_math=False, fontsize=10)
        axes.locator_params(integer=True, min_n_ticks=1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.colorbar(mesh, ax=figure.axes, label="Test accuracy, %", shrink=0.8 / rows)
    return figure


def _mean_matrix(records: Sequence[Record]) -> Any:
    tasks = records[0]["settings"]["tasks"]
    cells = np.full((len(records), tasks, tasks), np.nan)
    for seed, record in enumerate(records):
        for trained, row in enumerate(record["accuracy"]):
            cells[seed, trained, : trained + 1] = row[: trained + 1]
    return cells.mean(0)


def new_figure(inches_high: float, labels: Sequence[str]) -> Figure:
    """With room below for a legend of these labels."""
    legend_rows = math.ceil(len(labels) / _legend_columns(labels))
    return Figure(figsize=(_INCHES_WIDE, inches_high + 0.22 * legend_rows), layout="constrained")


def line_style(index: int) -> dict[str, Any]:
    """The look of the method with this number, the same in every figure."""
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _DASHES[index // len(_COLOURS) % len(_DASHES)],
        "markersize": 4,
    }


def draw_band(
    axes: Axes, places: Sequence[float], values: Sequence[Estimate | None], index: int
) -> None:
    """A line of means within one standard error either way, with gaps where there is no mean."""
    means = np.array([np.nan if each is None else each.mean for each in values])
    errors = np.array([(each and each.error) or 0.0 for each in values])
    style = line_style(index)
    axes.plot(places, means, markevery=1 + len(places) // 20, **style)
    axes.fill_between(places, means - errors, means + errors, color=style["color"], alpha=0.2, lw=0)


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)


def add_legend(figure: Figure, indices: Mapping[str, int]) -> None:
    lines = [Line2D([], [], **line_style(index)) for index in indices.values()]
    legend = figure.legend(
        lines,
        ["label"] * len(lines),
        loc="outside lower center",
        ncols=_legend_columns(list(indices)),
        frameon=False,
    )
    # Set afterwards, or matplotlib would drop a label that starts with _ and typeset one with $.
    for text, label in zip(legend.get_texts(), indices, strict=True):
        text.set(text=label, parse_math=False)


def _legend_columns(labels: Sequence[str]) -> int:
    return max(1, min(6, 125 // (9 + max(map(len, labels), default=0))))


def data_url(figure: Figure) -> str:
    """The figure as the `src` of an image, for a page that must stand alone."""
    svg = _saved(figure, "svg", {"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(svg).decode()}"


def as_pdf(figure: Figure) -> bytes:
    return _saved(figure, "pdf", {"CreationDate": None})


def _saved(figure: Figure, kind: str, metadata: dict[str, None]) -> bytes:
    content = BytesIO()
    # TrueType, because publishers refuse the default Type 3 fonts. The salt fixes the SVG's ids.
    with rc_context({"pdf.fonttype": 42, "svg.hashsalt": "limpet"}):
        figure.savefig(content, format=kind, dpi=300, metadata=metadata)
    figure.set_layout_engine("none")  # it is laid out now, and another format need not do it again
    return content.getvalue()
