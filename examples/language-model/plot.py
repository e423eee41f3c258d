"""Plot what finetune.py's runs gained on the new text against what they lost on the old."""

import argparse
import json
from itertools import pairwise
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

SHARE = 0.95
STYLES = {
    "Stopping early": {"color": "#777777", "marker": "."},
    "A lower rate": {"color": "#E69F00", "marker": "s"},
    "L2": {"color": "#009E73", "marker": "^"},
    "EWC": {"color": "#0072B2", "marker": "o"},
}


def curves(records):
    """For each way to forget less, (fall of the new loss, rise of the old, label), mildest first.

    Each starts at free fine-tuning: the run without a penalty that has the highest rate.
    """

    def runs(method, order):
        chosen = [record for record in records if record["settings"]["method"] == method]
        return sorted(chosen, key=lambda record: record["settings"][order])

    if not (plain := runs("none", "rate")[::-1]):
        raise SystemExit("There is nothing to compare with. Add a run with --method none.")
    start, *on_the_way = plain[0]["losses"]

    def point(losses, label=""):
        return start["new"] - losses["new"], losses["old"] - start["old"], label

    def ends(chosen, setting):
        return [point(run["losses"][-1], f"{run['settings'][setting]:g}") for run in chosen]

    free = point(on_the_way[-1])
    return {
        "Stopping early": [point(losses) for losses in reversed(on_the_way)],
        "A lower rate": [free, *ends(plain[1:], "rate")],
        "L2": [free, *ends(runs("l2", "strength"), "strength")],
        "EWC": [free, *ends(runs("ewc", "strength"), "strength")],
    }


def least_rise(curve, wanted):
    """Where the curve, straight between its points, has gained `wanted` or more."""
    rises = [rise for gain, rise, _ in curve if gain >= wanted]
    for (gain, rise, _), (next_gain, next_rise, _) in pairwise(curve):
        if min(gain, next_gain) < wanted < max(gain, next_gain):
            rises.append(rise + (next_rise - rise) * (wanted - gain) / (next_gain - gain))
    return min(rises)


def draw(axes, title, ways):
    free_gain, free_rise, _ = ways["EWC"][0]
    if free_gain <= 0:
        raise SystemExit(f"{title} did not learn the new text. Lower --rate, or add --steps.")
    print(f"{title}: free, the new loss falls by {free_gain:.3f}, the old rises by {free_rise:.3f}")
    for name, curve in ways.items():
        if len(curve) == 1:
            continue
        rise = least_rise(curve, SHARE * free_gain)
        print(f"  {name}: the old loss rises by {rise:.3f} at {SHARE:.0%} of the gain")
        places = [(100 * gain / free_gain, rise) for gain, rise, _ in curve]
        axes.plot(*zip(*places, strict=True), label=name, **STYLES[name])
        for place, (_, _, label) in zip(places, curve, strict=True):
            text = {"color": STYLES[name]["color"], "fontsize": 8, "textcoords": "offset points"}
            axes.annotate(label, place, xytext=(4, -10), **text)
    axes.axvline(100 * SHARE, color="#BBBBBB", linestyle=":", zorder=0)
    axes.set(title=title, xlabel="Gain on the new text, % of free fine-tuning's")
    axes.set_ylabel("Rise of the old text's loss, nats a token")
    axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, nargs="+", help="of one model and one pair of texts")
    parser.add_argument("--out", type=Path, default=Path("trade-off.svg"))
    options = parser.parse_args()
    panels = {}
    for file in sorted(options.records):
        record = json.loads(file.read_text(encoding="utf-8"))
        rank = record["settings"].get("lora")
        panels.setdefault(f"LoRA, rank {rank}" if rank else "Full fine-tuning", []).append(record)
    figure = Figure(figsize=(4.5 * len(panels), 3.6), layout="constrained")
    for place, (title, records) in enumerate(panels.items(), start=1):
        draw(figure.add_subplot(1, len(panels), place), title, curves(records))
    with rc_context({"svg.hashsalt": "limpet"}):
        figure.savefig(options.out)


if __name__ == "__main__":
    main()
