"""Fine-tune a language model on a text file with LoRA, under a limit on what it forgets.

python under_a_limit.py distilbert/distilgpt2 my-text.txt
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import peft
import torch
import transformers

import limpet
from limpet.integrations.transformers import PenaltyTrainer

MOST_CHARACTERS = 5_000_000
LEAST_SEQUENCES, MOST_HELD_OUT = 5, 32


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", help="a causal language model's name or folder")
    add("text", type=Path, help="the text to learn; its last part is held out")
    add("--max-drift", type=float, default=0.05, help="in nats a token (default: 0.05)")
    add("--steps", type=positive, default=60)
    add("--rate", type=float, default=2e-3)
    add("--rank", type=positive, default=8)
    add("--batch-size", type=positive, default=4)
    add("--length", type=positive, default=64, help="tokens a sequence")
    add("--out", type=Path, help="a folder to save the adapter in")
    return parser.parse_args()


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def read_text(file):
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(MOST_CHARACTERS)
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {file}: {error}. Give a text file in UTF-8.") from error
    if "\0" in text:
        raise SystemExit(f"{file} holds zero bytes, so it is no text in UTF-8. Save it as such.")
    if len(text) == MOST_CHARACTERS:
        print(f"Using the first {MOST_CHARACTERS:,} characters of {file}.")
    return text


def train_and_held_out(text, tokenizer, length):
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = [{"input_ids": r, "labels": r} for r in tokens.split(length) if len(r) == length]
    if len(rows) < LEAST_SEQUENCES:
        needed = LEAST_SEQUENCES * length
        raise SystemExit(f"The text has {len(tokens)} tokens. Give one of {needed} or more.")
    held_out = min(len(rows) // LEAST_SEQUENCES, MOST_HELD_OUT)
    return rows[:-held_out], rows[-held_out:]


def where_it_hurt(penalty):
    """Each layer's part of the penalty, the largest first."""
    penalty.strength = 1.0  # it is zero if the limit was never neared
    layers = Counter()
    for name, share in penalty.shares().items():
        layer = name.rpartition(".")[0].removeprefix("base_model.model.")
        layers[layer.removesuffix(".base_layer")] += share
    return [(layer, share / (layers.total() or 1)) for layer, share in layers.most_common()]


def fine_tune(options, folder):
    text = read_text(options.text)
    transformers.set_seed(0)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        new, held_out = train_and_held_out(text, tokenizer, options.length)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {options.model} as a causal model: {error}") from error
    lora = {"r": options.rank, "lora_alpha": 2 * options.rank, "target_modules": "all-linear"}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=options.steps,
        learning_rate=options.rate,
        lr_scheduler_type="constant",
        per_device_train_batch_size=options.batch_size,
        logging_steps=10,
        save_strategy="no",
        dataloader_pin_memory=False,
    )

    trainer = PenaltyTrainer(
        model, arguments, train_dataset=new, processing_class=tokenizer, max_drift=options.max_drift
    )
    before = trainer.evaluate(held_out)["eval_loss"]
    drift = trainer.train().metrics["drift"]
    after = trainer.evaluate(held_out)["eval_loss"]
    if options.out:
        trainer.save_model(str(options.out))

    print(
        f"\nGain:  {before - after:.3f} nats a token on held-out text ({before:.3f} to {after:.3f})"
    )
    print(f"Drift: {drift:.3f} nats a token on the model's own text (limit {options.max_drift:g})")
    print("Where the change hurt most:")
    for layer, share in where_it_hurt(trainer.penalty)[:5]:
        print(f"  {share:4.0%}  {layer}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        try:
            fine_tune(parse(), scratch)
        except limpet.LimpetError as error:
            raise SystemExit(str(error)) from error
