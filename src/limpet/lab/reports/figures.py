"""The figures of a report. Each is None while there is nothing to draw."""

import math
from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from limpet.lab.records import Record
from limpet.lab.reports import drawing
from limpet.lab.reports.departures import published_table
from limpet.lab.reports.drawing import add_legend, draw_band, line_style, new_figure, tidy
from limpet.lab.sweeps.results import MethodResult

Methods = Sequence[MethodResult]

_MOST_TICKS = 8


def accuracy_against_strength(methods: Methods) -> Figure | None:
    tried = sorted({strength for method in methods for strength in method.tuning})
    if not any(runs.finished for method in methods for runs in method.tuning.values()):
        return None
    shown = {
        index: method for index, method in enumerate(methods) if method.tuning or method.accuracy
    }
    powers = [math.log10(strength) for strength in tried if strength > 0] or [0.0]
    low, high = math.floor(powers[0]), math.ceil(powers[-1])
    step = max(1, math.ceil((high - low + 1) / _MOST_TICKS))
    ticks = {float(power): f"$10^{{{power}}}$" for power in range(low, high + 1, step)}
    if tried[0] == 0:  # it has no place on a logarithmic axis, so it gets one to the left
        ticks[low - step] = "0"

    def place(strength: float) -> float:
        return math.log10(strength) if strength > 0 else low - step

    figure = new_figure(3.4, [method.name for method in shown.values()])
    panels = {"final_validation_accuracy": "Validation", "final_accuracy": "Test"}
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for index, method in shown.items():
            _draw_strengths(axes, method, index, key, place)
        axes.set(title=title, xlabel="Strength")
        axes.set_xticks(list(ticks), list(ticks.values()))
        tidy(axes)
    for index, method in shown.items():
        table = published_table(method)
        if table and method.tuning and (curve := table.curves.get(method.entry.settings.method)):
            style = line_style(index)
            style.update(linestyle="none", markersize=8, mfc="none")
            figure.axes[1].plot(list(map(place, curve)), list(curve.values()), **style)
            figure.axes[1].set_title("Test; open markers are published")
    figure.axes[0].set_ylabel("Final accuracy, %")
    add_legend(figure, {method.name: index for index, method in shown.items()})
    return figure


def _draw_strengths(
    axes: Axes, method: MethodResult, index: int, key: str, place: Callable[[float], float]
) -> None:
    style = line_style(index)
    colour = style["color"]
    if not method.tuning:
        if (level := method.final.estimate(key)) is not None:
            axes.axhline(level.mean, markevery=[1], clip_on=False, **style)
            spread = level.error or 0
            axes.axhspan(level.mean - spread, level.mean + spread, color=colour, alpha=0.15, lw=0)
        return
    curve = {strength: runs.estimate(key) for strength, runs in method.tuning.items()}
    draw_band(axes, [place(strength) for strength in curve], list(curve.values()), index)
    if method.strength is not None and (best := curve[method.strength]) is not None:
        axes.plot(place(method.strength), best.mean, "*", ms=12, color=colour)
    diverged = [place(strength) for strength, runs in method.tuning.items() if runs.diverged]
    floor = [0.03 + 0.03 * (index % 4)] * len(diverged)
    axes.plot(diverged, floor, "x", color=colour, transform=axes.get_xaxis_transform())


def accuracy_over_tasks(methods: Methods) -> Figure | None:
    runs = _final_runs(methods)
    return drawing.accuracy_over_tasks(runs) if any(runs.values()) else None


def accuracy_matrices(methods: Methods) -> Figure | None:
    runs = {name: records for name, records in _final_runs(methods).items() if records}
    return drawing.accuracy_matrices(runs) if runs else None


def accuracy_against_cost(methods: Methods) -> Figure | None:
    shown = {method.name: index for index, method in enumerate(methods) if method.accuracy}
    if not shown:
        return None
    figure = new_figure(3.2, list(shown))
    time, memory = figure.subplots(1, 2, sharey=True)
    held = []
    for index in shown.values():
        accuracy, seconds = methods[index].accuracy, methods[index].seconds
        state = methods[index].final.estimate("state_bytes")
        if not (accuracy and seconds):
            continue
        style = {**line_style(index), "markersize": 6}
        time.errorbar(seconds.mean, accuracy.mean, accuracy.error, seconds.error, **style)
        if state:
            memory.errorbar(state.mean, accuracy.mean, accuracy.error, **style)
            held.append(state.mean)
    time.set(xlabel="Seconds for a run", ylabel="Final test accuracy, %")
    time.set_xlim(0, 1.05 * time.get_xlim()[1])
    # Logarithmic, but with room at the left for methods that hold nothing.
    least = 10 ** math.floor(math.log10(min(filter(None, held), default=1)))
    memory.set_xscale("symlog", linthresh=least, linscale=0.7)
    most = 10 ** math.ceil(math.log10(1.2 * max([*held, 1])))
    memory.set(xlabel="Bytes kept from earlier tasks", xlim=(-0.25 * least, most))
    memory.xaxis.set_major_formatter(EngFormatter("B"))
    memory.xaxis.set_minor_formatter(NullFormatter())
    tidy(time)
    tidy(memory)
    add_legend(figure, shown)
    return figure


def _final_runs(methods: Methods) -> dict[str, list[Record]]:
    return {method.name: method.final.finished for method in methods}


FIGURES: dict[str, Callable[[Methods], Figure | None]] = {
    "strength": accuracy_against_strength,
    "tasks": accuracy_over_tasks,
    "matrices": accuracy_matrices,
    "cost": accuracy_against_cost,
}
