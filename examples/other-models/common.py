"""The recipes' data, and a measure of drift that shares no code with limpet."""

import argparse
import json
import random
import tempfile
from pathlib import Path

import torch


def data_folder(description: str) -> Path:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="see docs/other-models.md")
    return parser.parse_args().data


def shuffled_lines(file: Path) -> list:
    """In one order for files of one length, so that translations stay aligned."""
    lines = file.read_text(encoding="utf-8").splitlines()
    random.Random(0).shuffle(lines)
    return [json.loads(line) for line in lines] if file.suffix == ".jsonl" else lines


def settings(steps: int, learning_rate: float, batch_size: int) -> dict:
    return {
        "output_dir": tempfile.gettempdir(),  # nothing is saved
        "max_steps": steps,
        "learning_rate": learning_rate,
        "per_device_train_batch_size": batch_size,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }


def divergences(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """KL(before ‖ after) from logits. Classes that `before` lacks had no probability."""
    before, after = before.log_softmax(-1), after.log_softmax(-1)
    return (before.exp() * (before - after[..., : before.shape[-1]])).sum(-1)


def show(run: str, **figures: float) -> None:
    print(
        f"{run}: " + ", ".join(f"{name} {float(value):.3f}" for name, value in figures.items()),
        flush=True,
    )
