"""Merging experts: limpet with a damping of 0.1, against rivals tuned on validation data.

Run it from the project's root, as `python -m benchmarks.experts`.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch

import limpet
from benchmarks.experts import images
from benchmarks.memory import fresh_processes


def mean_and_error(values: list[float], digits: int, sign: str = "") -> str:
    mean = f"{statistics.fmean(values):{sign}.{digits}f}"
    if len(values) < 2:
        return mean
    return f"{mean} ± {statistics.stdev(values) / len(values) ** 0.5:.{digits}f}"


def run_images(view: str, arguments: argparse.Namespace) -> dict:
    seeds = {seed: images.compare(view, seed, arguments.data_dir) for seed in arguments.seeds}
    print(f"\n| {view} MNIST | Test accuracy | Less limpet's |\n|---|---|---|")
    runs = list(seeds.values())
    means = {name: [statistics.fmean(run[name]["test"]) for run in runs] for name in runs[0]}
    for name, own in means.items():
        gaps = [a - b for a, b in zip(own, means["limpet"], strict=True)]
        print(f"| {name} | {mean_and_error(own, 1)} | {mean_and_error(gaps, 1, '+')} |")
    return {"seeds": seeds}


def run_texts(arguments: argparse.Namespace) -> dict:
    from benchmarks.experts import texts

    folder, ranks = arguments.cache, [rank or None for rank in arguments.ranks]
    folder.mkdir(parents=True, exist_ok=True)
    with fresh_processes() as fresh:
        jobs = [
            fresh.submit(texts.prepare, k, arguments.wikitext, folder, ranks) for k in texts.KINDS
        ]
        costs, merged = {}, {}
        for rank, *files in zip(ranks, *(job.result() for job in jobs), strict=True):
            name = f"limpet, rank={rank}"
            merged[name] = folder / f"merged-{rank}.safetensors"
            costs[name] = fresh.submit(texts.measured_merge, files, merged[name]).result()
            print(name, costs[name])
    results = texts.compare(arguments.wikitext, folder, merged)
    print(f"\n| | {' | '.join(texts.KINDS)} | Mean | Less the last row's |\n|{'---|' * 6}")
    ours = torch.tensor(results[name]["test"])
    for method, result in results.items():
        losses = torch.tensor(result["test"])
        means = " | ".join(f"{loss:.3f}" for loss in [*losses.mean(1), losses.mean()])
        gaps = (losses - ours).flatten().tolist()
        print(f"| {method} | {means} | {mean_and_error(gaps, 3, '+')} |")
    return {"model": texts.MODEL, "texts": texts.KINDS, "results": results, "costs": costs}


def main() -> None:
    parts = [*images.VIEWS, "texts"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="for MNIST")
    parser.add_argument("--data-dir", type=Path, help="holds MNIST; by default it is downloaded")
    parser.add_argument("--wikitext", type=Path, help="the validation text of WikiText-2")
    parser.add_argument("--ranks", nargs="+", type=int, default=[32], help="0 for dense factors")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "limpet-experts"))
    parser.add_argument("--out", type=Path, default=Path("results/merging"))
    arguments = parser.parse_args()
    if "texts" in arguments.only and arguments.wikitext is None:
        parser.error("the texts need --wikitext FILE. To go without: --only rotated permuted")
    torch.set_flush_denormal(True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    versions = {"limpet": limpet.__version__, "torch": torch.__version__}
    for part in sorted(arguments.only, key=lambda part: part != "texts"):
        record = run_texts(arguments) if part == "texts" else run_images(part, arguments)
        record = versions | {"threads": torch.get_num_threads()} | record
        (arguments.out / f"{part}.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
