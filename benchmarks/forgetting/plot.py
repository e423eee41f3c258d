"""Print the tables of docs/language-model.md from the records, and draw its picture."""

import argparse
import json
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from statistics import mean

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

ROOT = Path(__file__).parents[2]
MAIN = ("distilgpt2", "python", "lora", 60)
LIMIT = 0.05
WAYS = {
    "": ("Free", "#000000", "X"),
    "rate": ("A lower rate", "#777777", "s"),
    "l2": ("L2", "#E69F00", "v"),
    "diagonal": ("Diagonal EWC", "#56B4E9", "^"),
    "kronecker": ("Kronecker, rank 32", "#0072B2", "o"),
    "replay": ("Replay", "#CC79A7", "P"),
    "distil": ("Distillation", "#009E73", "D"),
    "kronecker distil": ("Kronecker and distillation", "#7B3294", "h"),
    "max_drift": ("max_drift", "#D55E00", "*"),
}


def read(folder: Path, split: str) -> dict[tuple, dict[tuple, list[dict]]]:
    """By setting and by way, each run with its share of the gain of its seed's free run."""
    records = [json.loads(file.read_bytes()) for file in sorted(folder.glob(f"*-{split}.json"))]

    def setting(record):
        return tuple(record[key] for key in ("model", "text", "tuning", "steps"))

    free = {(setting(r), r["seed"]): r["gain"] for r in records if not r["way"]}
    grouped = defaultdict(lambda: defaultdict(list))
    for record in sorted(records, key=lambda r: list(WAYS).index(" ".join(r["way"]))):
        if (gain := free.get((setting(record), record["seed"]))) is not None:
            run = record | {"share": 100 * record["gain"] / gain}
            grouped[setting(record)][tuple(record["way"].items())].append(run)
    return grouped


def chosen(ways: dict[tuple, list[dict]]) -> list[tuple]:
    """Of each way's settings, that of the most gain within the limit, or else the least drift."""

    def merit(way):
        gain, drift = (mean(run[key] for run in ways[way]) for key in ("gain", "drift"))
        return -max(drift, LIMIT), gain

    by_name = groupby(ways, key=lambda way: list(dict(way)))
    return [max(settings, key=merit) for _, settings in by_name]


def table(ways: dict[tuple, list[dict]]) -> str:
    def cell(runs, key, form):
        values = [run[key] for run in runs]
        spread = f" ({min(values):{form}} to {max(values):{form}})"
        return f"{mean(values):{form}}" + spread * (max(values) - min(values) > 1e-9)

    lines = ["| Way | Setting | Seeds | Gain | % of free | Drift | WikiText-2's rise |"]
    lines.append("|---|--:|--:|--:|--:|--:|--:|")
    for way, runs in ways.items():
        cells = [WAYS[" ".join(dict(way))][0], ", ".join(f"{value:g}" for _, value in way)]
        cells += [str(len(runs)), f"{mean(run['gain'] for run in runs):.3f}"]
        cells += [cell(runs, "share", ".1f"), cell(runs, "drift", ".3f")]
        lines.append(f"| {' | '.join([*cells, cell(runs, 'wikitext_rise', '.3f')])} |")
    return "\n".join(lines)


def picture(ways: dict[tuple, list[dict]]) -> Figure:
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    own, other = figure.subplots(1, 2, sharey=True)
    for axes, key in ((own, "drift"), (other, "wikitext_rise")):
        for way, runs in ways.items():
            label, colour, marker = WAYS[" ".join(dict(way))]
            places = [run[key] for run in runs], [run["share"] for run in runs]
            size = 130 if marker == "*" else 36
            axes.scatter(*places, s=size, c=colour, marker=marker, label=label, linewidths=0)
        axes.axhline(95, color="#BBBBBB", linestyle=":", zorder=0)
        axes.spines[["top", "right"]].set_visible(False)
    own.axvline(LIMIT, color="#BBBBBB", linestyle=":", zorder=0)
    own.set(xscale="log", xlabel="Drift on fresh own text, nats a token")
    own.set_xticks([0.01, 0.02, 0.05, 0.1, 0.2, 0.5])
    own.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    own.set_ylabel("Gain on the new text, % of free's")
    other.set_xlabel("Rise of WikiText-2's loss, nats a token")
    handles = dict(zip(*own.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(handles.values(), handles, loc="outside right center", frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=Path, default=ROOT / "results/forgetting")
    parser.add_argument("--out", type=Path, default=ROOT / "docs/forgetting.svg")
    given = parser.parse_args()
    settings, tuning = read(given.records, "test"), read(given.records, "valid")[MAIN]
    print("On validation data", table(tuning), sep="\n\n", end="\n\n")
    tuned = {way: settings[MAIN][way] for way in chosen(tuning)}
    for name, found in (settings | {MAIN: tuned}).items():
        print(*name, "steps\n")
        print(table(found), "\n")
    with rc_context({"svg.hashsalt": "limpet", "svg.fonttype": "none"}):
        picture(settings[MAIN]).savefig(given.out, metadata={"Date": None})
