"""Learn licences in texts of 1,024 tokens, and score the drift on people's text by position."""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from corpora import DOCUMENTS, Corpora
from run import RESULTS, read, read_way, write
from scoring import each, fits, kl
from ways import LORA, RATE, Setting, reported

from limpet.integrations.transformers import PenaltyTrainer

RECORD = RESULTS / "long-texts.json"
TOKENS, STEPS, PIECES = 1024, 32, 2
POSITIONS = ((0, 64), (64, 256), (256, 512), (512, 1024))


def trained(setting: Setting, rows: list, **limit):
    transformers.set_seed(setting.seed)
    model = peft.get_peft_model(setting.base(), peft.LoraConfig(**LORA))
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),  # nothing is saved
        max_steps=STEPS,
        learning_rate=RATE,
        warmup_steps=4,
        per_device_train_batch_size=1,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    kind, tokenizer = PenaltyTrainer if limit else transformers.Trainer, setting.corpora.tokenizer
    trainer = kind(model, arguments, setting.collate, rows, processing_class=tokenizer, **limit)
    trainer.train()
    return model.eval(), reported(trainer.report()) if limit else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the data sets")
    setting = Setting("smollm2", "licences", STEPS, 0, parser.parse_args().data)
    corpora, base = Corpora(setting.data, setting.corpora.tokenizer, TOKENS), setting.base()
    held_out = corpora.task("licences", "test")[:4]
    # The novels come in shorter passages.
    texts = {n: corpora.documents(n, "test")[:PIECES] for n in DOCUMENTS if n != "novels"}
    before = {n: each(base, rows, lambda _, logits: logits.clone()) for n, rows in texts.items()}

    def loss(model) -> float:
        return sum(total for total, _, _ in fits(model, held_out)) / len(held_out) / (TOKENS - 1)

    def by_position(model, name: str) -> list[float]:
        def drifts(index, now):
            return [kl(before[name][index][a:b], now[a:b]) for a, b in POSITIONS]

        return torch.tensor(each(model, texts[name], drifts)).mean(0).tolist()

    record, first = {"positions": POSITIONS}, loss(base)
    for way in ["free", "max_drift=0.05", "max_drift=0.01"]:
        if way in (record := read(RECORD) | record):
            continue
        limit = read_way(way)
        model, record[way] = trained(setting, corpora.task("licences", "train"), **limit)
        record[way] |= {"gain": first - loss(model)} | {n: by_position(model, n) for n in texts}
        print(way, record[way], flush=True)
        write(record, RECORD)


if __name__ == "__main__":
    main()
