"""Fine-tune in one way, and record the gain, the drift and the rise of WikiText-2's loss.

A way is one or more of rate=, l2=, diagonal=, kronecker=, replay=, distil= and max_drift=, joined
by commas, or `free`. Runs that have a record are not repeated.
"""

import argparse
import json
import platform
import tempfile
import time
from collections import Counter
from itertools import cycle, product
from pathlib import Path

import peft
import torch
import transformers
from setting import BATCH, ESTIMATORS, MODELS, TEXTS, Setting

import limpet
from limpet.integrations.transformers import BUDGET_FILE, PENALTY_FILE, PenaltyTrainer
from limpet.support import headers

RATES = {"lora": 2e-3, "full": 1e-4}


def rival(setting: Setting, model, way: dict[str, float]):
    """What a way adds to the gradient at each step. Replay and distillation take one own text."""
    parts = [setting.penalty(model, name, way[name]).backward for name in ESTIMATORS if name in way]
    if "replay" in way:
        own = setting.own(128, 1000)
        texts = cycle({k: v[[i]] for k, v in b.items()} for b in own for i in range(BATCH))
        parts.append(lambda: (way["replay"] * model(**next(texts)).loss).backward())
    if "distil" in way:
        teacher = limpet.Drift(model, setting.own(128, 1000))
        parts.append(lambda: (way["distil"] * teacher.loss()).backward())

    def add_gradients():
        with torch.random.fork_rng():  # so that all ways see the same dropout on the new text
            for part in parts:
                part()

    return add_gradients


def share_preparation(trainer: PenaltyTrainer, folder: Path) -> None:
    """A seed's own text and curvature serve all its runs, as those of a checkpoint do."""

    class Keep(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            folder.mkdir(parents=True, exist_ok=True)
            trainer.penalty.save(folder / PENALTY_FILE)
            headers.write(trainer.budget.state_dict(), folder / BUDGET_FILE)

    if (folder / BUDGET_FILE).exists():
        trainer._resume(folder)
    else:
        trainer.add_callback(Keep())


def trainer_for(setting: Setting, way: dict[str, float], steps: int, seed: int, folder: str):
    model = setting.trainable(seed)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=way.get("rate", RATES[setting.tuning]),
        lr_scheduler_type="constant",
        per_device_train_batch_size=BATCH,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        seed=seed,
    )
    data = {"train_dataset": setting.training_data(steps, seed)}
    if "max_drift" in way:
        limit = {"processing_class": setting.tokenizer, "max_drift": way["max_drift"]}
        trainer = PenaltyTrainer(model, arguments, **data, **limit)
        share_preparation(trainer, setting.cache / f"{setting.model}-{setting.tuning}-limit-{seed}")
        return trainer
    add_gradients = rival(setting, model, way)

    class Trainer(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            add_gradients()
            return loss

    return Trainer(model, arguments, **data)


def record_of(setting: Setting, way: dict[str, float], trainer) -> dict:
    record = {name: getattr(setting, name) for name in ("model", "text", "tuning")}
    record |= {"steps": trainer.args.max_steps, "seed": trainer.args.seed, "way": way}
    if "max_drift" in way:
        record["history"] = [tuple(entry) for entry in trainer.budget.history]
        record["state_bytes"] = trainer.penalty.state_bytes + trainer.budget.state_bytes
    versions = {each.__name__: each.__version__ for each in (torch, transformers, peft)}
    return record | {"versions": versions | {"python": platform.python_version()}}


def run(setting: Setting, way: dict[str, float], steps: int, seed: int):
    """The trained model, and its record so far."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(setting, way, steps, seed, folder)
        spent = clocks(trainer) if "max_drift" in way else None
        trainer.train()
    record = record_of(setting, way, trainer)
    if spent is not None:
        plain = spent.pop("whole") - spent.total()
        record["added_time"] = {name: seconds / plain for name, seconds in spent.items()}
    return trainer.model, record


def clocks(trainer: PenaltyTrainer) -> Counter:
    """The processor's seconds in training, and in each part of it that `max_drift` adds."""
    spent = Counter()

    def clocked(name, work):
        def call(*args, **kwargs):
            start = time.process_time()
            work(*args, **kwargs)
            spent[name] += time.process_time() - start

        return call

    class Whole(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            spent["whole"] -= time.process_time()

        def on_train_end(self, *args, **kwargs):
            spent["whole"] += time.process_time()

    trainer.add_callback(Whole())
    trainer.penalty.backward = clocked("penalty", trainer.penalty.backward)
    for name in ("distil", "step", "finish"):
        setattr(trainer._guard, name, clocked(name, getattr(trainer._guard, name)))
    return spent


def read_way(text: str) -> dict[str, float]:
    parts = [] if text == "free" else [part.split("=") for part in text.split(",")]
    way = {name: float(value) for name, value in parts}
    if not way.keys() <= {"rate", "replay", "distil", "max_drift", *ESTIMATORS}:
        raise ValueError(text)
    return way


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("ways", nargs="+", type=read_way)
    add("--wikitext", type=Path, required=True, help="a folder with valid.txt and test.txt")
    add("--model", choices=MODELS, default="distilgpt2")
    add("--text", choices=TEXTS, default="python")
    add("--tuning", choices=RATES, default="lora")
    add("--splits", choices=["test", "valid"], nargs="+", default=["test"])
    add("--steps", type=int, default=60)
    add("--seeds", type=int, nargs="+", default=[0])
    add("--cache", type=Path, default=Path(tempfile.gettempdir(), "limpet-forgetting"))
    add("--out", type=Path, default=Path(__file__).parents[2] / "results/forgetting")
    given = parser.parse_args()
    names = (given.model, given.text, given.tuning)
    setting = Setting(*names, given.wikitext, given.cache)
    given.out.mkdir(parents=True, exist_ok=True)
    for seed, way in product(given.seeds, given.ways):
        label = "-".join(f"{name}{value:g}" for name, value in way.items()) or "free"
        stem = f"{'-'.join(names)}-{given.steps}-{label}-seed{seed}"
        files = {split: given.out / f"{stem}-{split}.json" for split in given.splits}
        if not all(file.exists() for file in files.values()):
            model, record = run(setting, way, given.steps, seed)
            for split, file in files.items():
                scores = setting.scores(model, split)
                text = json.dumps(record | {"split": split} | scores)
                file.write_text(text + "\n", encoding="utf-8")
                print(file.stem, *(f"{name} {score:.3f}" for name, score in scores.items()))


if __name__ == "__main__":
    main()
