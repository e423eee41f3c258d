"""Fine-tune a language model in some ways, and record what each gained and what it forgot.

A way is `base`, `free`, or settings joined by commas, such as `max_drift=0.05,rate=2e-3`.
Adapters and scores are kept, so that nothing is computed twice.
"""

import argparse
import json
import tempfile
import time
from importlib.metadata import version
from itertools import product
from pathlib import Path

import transformers
from corpora import TASKS
from scoring import Judge
from ways import AFTERWARDS, MODELS, NAMES, Setting, train

RESULTS = Path(__file__).parents[2] / "results/forgetting"
# Each method of the judge, and one score that it gives.
SCORES = {"gain": "gain", "documents": "documents", "requests": "first_token", "abilities": "arc"}


def read_way(text: str) -> dict | None:
    if text in ("base", "free"):
        return None if text == "base" else {}
    parts = dict(part.split("=") for part in text.split(","))
    if not parts.keys() <= set(NAMES):
        raise argparse.ArgumentTypeError(f"{text}: the settings are {', '.join(NAMES)}")
    return {n: parts[n] if n == "tag" else float(parts[n]) for n in NAMES if n in parts}


def name_of(setting: Setting, way: dict | None) -> str:
    label = "base" if way is None else "-".join(f"{n}{v}" for n, v in way.items()) or "free"
    return f"{setting.model}-{setting.task}-{setting.steps}-{label}-seed{setting.seed}"


def read(file: Path) -> dict:
    return json.loads(file.read_bytes()) if file.exists() else {}


def write(record: dict, file: Path) -> None:
    short = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.4g}"))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(short) + "\n", encoding="utf-8")


def adapter(setting: Setting, way: dict, work: Path, again: bool = False) -> Path:
    """The folder of a way's adapter, with the record of how it was made in `made.json`."""
    folder = work / "adapters" / name_of(setting, way)
    if (folder / "made.json").exists() and not again:
        return folder
    if change := next((name for name in way if name in AFTERWARDS), None):
        rest = {name: value for name, value in way.items() if name not in (change, "tag")}
        model = setting.tuned(adapter(setting, rest, work))
        start = time.process_time()
        made = AFTERWARDS[change](setting, model, way[change])
        made = {"seconds": {"afterwards": time.process_time() - start}} | made
        model.save_pretrained(folder)
    else:
        made = train(setting, way, folder)
    versions = {name: version(name) for name in ("torch", "transformers", "peft")}
    write(made | {"versions": versions}, folder / "made.json")
    return folder


def run(setting: Setting, way: dict | None, given: argparse.Namespace) -> None:
    out = given.out or (RESULTS if given.split == "test" else given.work / "validation")
    file = out / f"{name_of(setting, way)}.json"
    folder = None if way is None else adapter(setting, way, given.work, given.again)
    made = read(folder / "made.json") if folder else {}
    record = {name: getattr(setting, name) for name in ("model", "task", "steps", "seed")}
    record |= {"way": way, "split": given.split} | made
    earlier = read(file)
    scores = earlier["scores"] if record.items() <= earlier.items() else {}

    cache = given.work / "base" / setting.model
    judge = Judge(setting.corpora, setting.task, given.split, setting.base, cache)
    wanted = {"gain", "documents" if setting.task == "licences" else "requests", *given.also}
    start = time.process_time()
    if missing := [name for name, key in SCORES.items() if name in wanted and key not in scores]:
        model = setting.tuned(folder) if folder else setting.base()
        for name in missing:
            scores |= getattr(judge, name)(model)
        write(record | {"scores": scores}, file)

    shown = {name: value for name, value in scores.items() if not name.endswith("_error")}
    if free := read(out / f"{name_of(setting, {})}.json"):
        shown = {"gain_of_free": scores["gain"] / free["scores"]["gain"]} | shown
    shown |= {f"reported[{name}]": kind["drift"] for name, kind in made.get("reported", {}).items()}
    spent = made.get("seconds", {}) | {"scoring": time.process_time() - start}
    shown |= {f"{name}_s": value for name, value in spent.items()}
    print(
        file.stem, *(f"{n}={v:.3g}" for n, v in shown.items()), *made.get("notes", []), flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("ways", nargs="+", type=read_way)
    add("--data", type=Path, required=True, help="the folder of the data sets")
    add("--tasks", choices=TASKS, nargs="+", default=["licences"])
    add("--model", choices=MODELS, default="smollm2")
    add("--steps", type=int, default=60)
    add("--seeds", type=int, nargs="+", default=[0])
    add("--split", choices=["validation", "test"], default="validation")
    add("--also", choices=SCORES, nargs="+", default=[], help="scores beyond the task's own")
    add("--again", action="store_true", help="make the adapters anew")
    add("--work", type=Path, default=Path(tempfile.gettempdir(), "limpet-forgetting"))
    add("--out", type=Path, help="for records: results/forgetting, or for validation, in --work")
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for seed, task, way in product(given.seeds, given.tasks, given.ways):
        run(Setting(given.model, task, given.steps, seed, given.data), way, given)


if __name__ == "__main__":
    main()
