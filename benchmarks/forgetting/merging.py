"""Merge a tickets adapter and a WikiSQL adapter of SmolLM2, and score each way of doing it.

A way with settings takes those under which the smaller share of an expert's gain is largest on the
validation split. `limpet merge` runs at its defaults. Scores are kept, so nothing is run twice.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import torch
import transformers
from run import adapter, read, write
from scoring import Judge
from ways import Setting

RECORD = Path(__file__).parents[2] / "results/merging/adapters.json"
TASKS = ("tickets", "wikisql")
MEASURED = 32
GRIDS = {
    "cat": [{"weight": weight} for weight in (0.5, 0.75, 1.0, 1.25)],
    "linear": [{"weight": weight} for weight in (0.35, 0.5, 0.75, 1.0)],
    "ties": [{"weight": w, "density": d} for w, d in product((0.75, 1.0, 1.25, 1.5), (0.5, 0.8))],
    "library": [{"damping": damping} for damping in (0.1, 0.01)],
    "command": [{}],
}


class Experiment:
    def __init__(self, data: Path, work: Path):
        self.work, self.folder = work, work / "merging"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.settings = {task: Setting("smollm2", task, 60, 0, data) for task in TASKS}
        self.adapters = {task: adapter(each, {}, work) for task, each in self.settings.items()}
        self.first = self.settings[TASKS[0]]

    def model(self, way: str, **options):
        if way in TASKS:
            return self.first.tuned(self.adapters[way])
        if way in ("library", "command"):
            return getattr(self, way)(**options)
        return self.combined(way, **options)

    def combined(self, way: str, weight: float, **options):
        model = self.first.tuned(self.adapters[TASKS[0]])
        for task in TASKS[1:]:
            model.load_adapter(self.adapters[task], task)
        names = ["default", *TASKS[1:]]
        model.add_weighted_adapter(names, [weight] * len(names), "merged", way, **options)
        model.set_adapter("merged")
        return model.eval()

    def library(self, damping: float):
        import limpet
        from limpet.integrations.peft import lora_adapters

        files = [self.folder / f"{task}.safetensors" for task in TASKS]
        for (task, setting), file in zip(self.settings.items(), files, strict=True):
            if not file.exists():
                fisher, rows = limpet.KroneckerFisher("sample", rank=32), setting.examples()
                held = limpet.Penalty(self.model(task), fisher, strength=1, adapters=lora_adapters)
                batches = [dict(setting.collate(rows[i : i + 4])) for i in range(0, MEASURED, 4)]
                held.consolidate(batches, generator=torch.Generator().manual_seed(0))
                held.save(file)
        if not (saved := self.folder / f"library-{damping}").exists():
            limpet.merge(model := self.first.base(), files, damping=damping)
            model.save_pretrained(saved)
        return transformers.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.bfloat16)

    def command(self):
        out, pairs = self.folder / "command", []
        if not (out / "report.json").exists():
            for task, setting in self.settings.items():
                rows = [
                    {"prompt": prompt, "completion": completion}
                    for prompt, completion in setting.corpora.pairs(task, "train")
                ]
                file = self.folder / f"{task}.jsonl"
                file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
                pairs.append(f"{self.adapters[task]}={file}")
            before = os.times().children_user
            command = [sys.executable, "-m", "limpet", "merge", *pairs, "--out", out]
            subprocess.run([*command, "--dtype", "bfloat16"], check=True)
            write({"seconds": os.times().children_user - before}, self.folder / "command.json")
        return self.first.tuned(out)

    def scores(self, way: str, options: dict, split: str) -> dict:
        """By task: the gain and the right answers; on everyday requests, the leak and the KL."""
        name = "-".join([way, *(f"{key}{value}" for key, value in options.items()), split])
        if not (file := self.folder / f"{name}.json").exists():
            start, model, found = time.process_time(), self.model(way, **options), {}
            for task in [way] if way in TASKS else TASKS:
                cache = self.work / "base" / self.first.model
                judge = Judge(self.first.corpora, task, split, self.first.base, cache)
                found[task] = judge.gain(model)
                if split == "test" or way == "command":
                    found[task] |= judge.requests(model)
            if split == "test" and way == "command":
                found["documents"] = judge.documents(model)["documents"]
            write(found, file)
            print(name, read(file), f"{time.process_time() - start:.0f} s", flush=True)
        return read(file)

    def with_shares(self, way: str, options: dict, split: str) -> dict:
        found = self.scores(way, options, split)
        for task in found.keys() & TASKS:
            found[task]["share"] = found[task]["gain"] / self.scores(task, {}, split)[task]["gain"]
        return found

    def tuned(self, way: str, split: str) -> dict:
        tried = [
            {"settings": options, "validation": self.with_shares(way, options, "validation")}
            for options in GRIDS[way]
        ]
        best = max(tried, key=lambda each: min(each["validation"][t]["share"] for t in TASKS))
        record = {"settings": best["settings"], "tried": tried}
        record[split] = self.with_shares(way, best["settings"], split)
        if way == "command":
            record |= read(self.folder / "command.json")
            record["report"] = read(self.folder / "command/report.json")
        return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=GRIDS, default=list(GRIDS))
    parser.add_argument("--data", type=Path, required=True, help="the folder of the data sets")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument(
        "--work", type=Path, default=Path(tempfile.gettempdir(), "limpet-forgetting")
    )
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    experiment = Experiment(given.data, given.work)
    record = {task: {given.split: experiment.with_shares(task, {}, given.split)} for task in TASKS}
    record |= {way: experiment.tuned(way, given.split) for way in given.ways}
    for way, result in record.items():
        print(way, result.get("settings", ""), json.dumps(result[given.split]))
    if given.split == "test":
        write(read(RECORD) | record, RECORD)


if __name__ == "__main__":
    main()
