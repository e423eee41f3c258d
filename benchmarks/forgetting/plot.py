"""Print the tables of the docs from the records, and draw the picture of gain against drift."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

ROOT = Path(__file__).parents[2]
# By a way's last setting: its name, colour and marker.
WAYS = {
    "base": ("Base", "#BBBBBB", "."),
    "free": ("Free", "#000000", "X"),
    "rate": ("Lower learning rate", "#777777", "s"),
    "mix": ("Mixing in general data", "#CC79A7", "P"),
    "corda": ("CorDA", "#56B4E9", "^"),
    "scale": ("Scaling the adapter", "#E69F00", "v"),
    "intruder": ("reduce_intruder_dimension", "#7B3294", "h"),
    "through": ("Training through the projection", "#009E73", "D"),
    "penalty": ("Kronecker penalty", "#009E73", "d"),
    "max_drift": ("max_drift", "#D55E00", "*"),
    "repair": ("limpet.repair", "#0072B2", "o"),
    "compare": ("limpet.compare", "#BBBBBB", "."),
}
COLUMNS = {
    "share": ("Gain, of free's", ".1%"),
    "exact": ("Exactly right", ".0%"),
    "in_format": ("In the format", ".0%"),
    "documents": ("Worst document drift", ".3f"),
    "first_token": ("First-token KL", ".3f"),
    "leak": ("Leak", ".1%"),
    "reported": ("Reported drift", ".3f"),
    "lambada": ("LAMBADA", ".1%"),
    "lambada_flipped": ("Flipped", ".1%"),
    "arc": ("ARC-Easy", ".1%"),
    "arc_flipped": ("Flipped", ".1%"),
    "stops": ("Answers that stop", ".0%"),
    "cost": ("Time, in plain steps", ".0f"),
}
PANELS = {
    "licences": ("documents", "Worst drift on people's text", "share"),
    "tickets": ("first_token", "First-token KL on people's requests", "exact"),
}


def family(way: dict | None) -> str:
    names = [name for name in way or () if name in WAYS]
    return "base" if way is None else names[-1] if names else "free"


def read(folder: Path) -> dict[tuple, dict[tuple, list[dict]]]:
    """By setting and by way, each seed's scores. Gain and time are relative to its free run's."""
    records = [json.loads(file.read_bytes()) for file in sorted(folder.glob("*-seed*.json"))]

    def setting(record):
        return record["model"], record["task"], record["steps"]

    free = {(setting(r), r["seed"]): r for r in records if r["way"] == {}}
    grouped = defaultdict(lambda: defaultdict(list))
    for record in sorted(records, key=lambda r: list(WAYS).index(family(r["way"]))):
        way, scores = record["way"], dict(record["scores"])
        if plain := free.get((setting(record), record["seed"])):
            scores["share"] = scores["gain"] / plain["scores"]["gain"]
            if seconds := dict(record.get("seconds", {})):
                step = seconds.pop("plain_step", plain["seconds"]["steps"] / record["steps"])
                scores["cost"] = sum(seconds.values()) / step
        if kinds := record.get("reported"):
            scores["reported"] = max(kind["drift"] for kind in kinds.values())
        settings = ", ".join(f"{name}={value}" for name, value in (way or {}).items())
        grouped[setting(record)][family(way), settings].append(scores)
    return grouped


def table(ways: dict[tuple, list[dict]]) -> str:
    """Means over seeds, with their range."""
    keys = [key for key in COLUMNS if any(key in run for runs in ways.values() for run in runs)]

    def cell(runs, key):
        values, form = [run[key] for run in runs if key in run], COLUMNS[key][1]
        spread = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
        return f"{fmean(values):{form}}{spread}" if values else ""

    rows = [["Way", "Setting", "Seeds", *(COLUMNS[key][0] for key in keys)]]
    rows.append(["---", "---", *["--:"] * (1 + len(keys))])
    for (name, settings), runs in ways.items():
        rows.append([WAYS[name][0], settings, str(len(runs)), *(cell(runs, key) for key in keys)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def picture(settings: dict) -> Figure:
    figure, handles = Figure(figsize=(9.5, 3.9), layout="constrained"), {}
    for axes, (task, (x, title, y)) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for (name, _), runs in settings["smollm2", task, 60].items():
            if name not in ("base", "compare"):
                label, colour, marker = WAYS[name]
                places = [run[x] for run in runs], [100 * run[y] for run in runs]
                size = 130 if marker == "*" else 36
                handles[label] = axes.scatter(
                    *places, s=size, c=colour, marker=marker, linewidths=0
                )
        axes.axvline(0.05, color="#BBBBBB", linestyle=":", zorder=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(xscale="log", xlabel=f"{title}, nats", ylabel=f"{COLUMNS[y][0]}, %")
        axes.set_title(task.capitalize())
        axes.set_xticks([0.02, 0.05, 0.1, 0.2, 0.4] if x == "documents" else [0.05, 0.2, 1, 5, 25])
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(handles.values(), handles, loc="outside right center", frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=Path, default=ROOT / "results/forgetting")
    parser.add_argument("--out", type=Path, default=ROOT / "docs/forgetting.svg")
    given = parser.parse_args()
    found = read(given.records)
    for (model, task, steps), ways in found.items():
        print(f"{model}, {task}, {steps} steps", table(ways), sep="\n\n", end="\n\n")
    with rc_context({"svg.hashsalt": "limpet", "svg.fonttype": "none"}):
        picture(found).savefig(given.out, metadata={"Date": None})
