"""Fine-tune a language model on new text, and measure its loss on the old text and the new."""

import argparse
import json
import math
import platform
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from texts import sequences, standard_library

import limpet
from limpet.integrations.peft import lora_adapters
from limpet.integrations.transformers import PenaltyTrainer

ESTIMATORS = {"ewc": limpet.DiagonalFisher("sample"), "l2": limpet.Identity()}


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add, files = parser.add_argument, {"type": Path, "nargs": "+", "metavar": "FILE"}
    add("--model", default="distilbert/distilgpt2", help="a causal model's name or folder")
    add("--old", **files, required=True, help="text like that which the model should keep")
    add("--old-held-out", **files, required=True)
    add("--new", **files, help="text to learn; by default Python's standard library")
    add("--new-held-out", **files)
    add("--method", choices=["none", *ESTIMATORS], default="ewc")
    add("--strength", type=float, default=10.0)
    add("--lora", type=int, metavar="RANK", help="train an adapter on every linear layer")
    add("--rate", type=float, help="by default 1e-4, or 2e-3 with --lora")
    add("--steps", type=int, default=60)
    add("--batch-size", type=int, default=4)
    add("--length", type=int, default=64, help="tokens a sequence")
    add("--old-sequences", type=int, default=128, help="how many to consolidate on")
    add("--held-out-sequences", type=int, default=48)
    add("--score-every", type=int, metavar="STEPS", help="also score on the way")
    add("--seed", type=int, default=0)
    add("--penalty", type=Path, help="a file that keeps the penalty, for runs at other strengths")
    add("--record", type=Path, help="a JSON file to write, for plot.py")
    options = parser.parse_args()
    if bool(options.new) != bool(options.new_held_out):
        parser.error("give both --new and --new-held-out, or neither")
    if not options.new:
        options.new, options.new_held_out = standard_library()
    options.rate = options.rate or (2e-3 if options.lora else 1e-4)
    options.strength = 0.0 if options.method == "none" else options.strength
    return options


def build_trainer(options, folder):
    transformers.set_seed(options.seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    if options.lora:
        config = {"r": options.lora, "lora_alpha": 2 * options.lora, "task_type": "CAUSAL_LM"}
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **config))
    penalty = limpet.Penalty(
        model,
        ESTIMATORS.get(options.method, limpet.Identity()),
        strength=options.strength,
        adapters=lora_adapters if options.lora else None,
    )

    def read(files, count):
        return sequences(tokenizer, files, options.length, count)

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=options.steps,
        learning_rate=options.rate,
        lr_scheduler_type="constant",
        per_device_train_batch_size=options.batch_size,
        eval_strategy="steps",
        eval_steps=options.score_every or options.steps,
        eval_on_start=options.method == "none",
        save_strategy="no",
        seed=options.seed,
    )
    trainer = PenaltyTrainer(
        model,
        arguments,
        train_dataset=read(options.new, options.steps * options.batch_size),
        eval_dataset={
            "old": read(options.old_held_out, options.held_out_sequences),
            "new": read(options.new_held_out, options.held_out_sequences),
        },
        penalty=penalty,
    )
    if options.penalty and options.penalty.exists():
        penalty.load(options.penalty)
    elif options.method != "none":
        trainer.consolidate(read(options.old, options.old_sequences))
        if options.penalty:
            penalty.save(options.penalty)
    return trainer


def held_out_losses(trainer):
    by_step = {}
    for entry in trainer.state.log_history:
        for text in ("old", "new"):
            if (loss := entry.get(f"eval_{text}_loss")) is not None:
                by_step.setdefault(entry["step"], {"step": entry["step"]})[text] = loss
    return list(by_step.values())


def main():
    options = parse()
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(options, folder)
        trainer.train()
    losses = held_out_losses(trainer)
    for row in losses:
        old, new = math.exp(row["old"]), math.exp(row["new"])
        print(f"Step {row['step']}: perplexity {old:.1f} on the old text, {new:.1f} on the new")
    if options.record:
        settings = {k: v for k, v in vars(options).items() if isinstance(v, int | float | str)}
        versions = {each.__name__: each.__version__ for each in (torch, transformers, peft)}
        versions["python"] = platform.python_version()
        record = {"settings": settings, "losses": losses, "versions": versions}
        options.record.parent.mkdir(parents=True, exist_ok=True)
        options.record.write_text(json.dumps(record) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
