"""Whisper learns to answer a spoken ticket with its category, and keeps transcribing the news."""

import io
import json
import subprocess
import wave

import numpy as np
import torch
from common import data_folder, divergences, settings, show, shuffled_lines
from scipy import signal
from transformers import (
    Trainer,
    TrainingArguments,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

from limpet.integrations.transformers import PenaltyTrainer

NAME = "openai/whisper-tiny"
data = data_folder(__doc__)
processor = WhisperProcessor.from_pretrained(NAME, language="en", task="transcribe")


def spoken(text, transcript):
    command = ["espeak-ng", "--stdin", "--stdout", "-v", "en-us"]
    wav = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(wav)) as file:
        rate, frames = file.getframerate(), file.readframes(len(wav))
    samples = np.frombuffer(frames, np.int16)
    audio = signal.resample_poly(samples / 2**15, 16_000, rate)
    features = processor.feature_extractor(audio, sampling_rate=16_000).input_features[0]
    # The model puts the first token back.
    return {"input_features": features, "labels": processor.tokenizer(transcript).input_ids[1:]}


def collate(rows):
    labels = [torch.tensor(row["labels"]) for row in rows]
    return {
        "input_features": torch.stack([torch.as_tensor(row["input_features"]) for row in rows]),
        "labels": torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100),
    }


news = [line for line in shuffled_lines(data / "ntrex/newstest2019-src.eng.txt") if len(line) < 100]
old = [spoken(line, f" {line}") for line in news[:34]]
new = []
for row in shuffled_lines(data / "tickets/train.jsonl")[:24]:
    category = json.loads(row["completion"][0]["content"])["category"]
    new.append(spoken(row["prompt"][0]["content"], f" Ticket about {category}."))


@torch.no_grad()
def judged(model):
    """The logits on fresh news, and the loss on fresh tickets."""
    batch = collate(old[24:])
    return model.eval()(**batch).logits[batch["labels"] != -100], model(**collate(new[20:])).loss


before, loss = judged(WhisperForConditionalGeneration.from_pretrained(NAME))
show("start", new=loss)
for run in ("free", "limited"):
    model = WhisperForConditionalGeneration.from_pretrained(NAME)
    model.freeze_encoder()
    arguments = TrainingArguments(**settings(steps=10, learning_rate=1e-4, batch_size=2))
    if run == "free":
        trainer = Trainer(model, arguments, collate, new[:20])
    else:
        trainer = PenaltyTrainer(model, arguments, collate, new[:20], keep={"news": old[:24]})
    trainer.train()
    after, loss = judged(model)
    agreement = (after.argmax(1) == before.argmax(1)).float().mean()
    show(run, drift=divergences(before, after).mean(), old=agreement, new=loss)
print(trainer.report())
