"""What each way adds to a step's time, and what `max_drift` adds to the peak of memory."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from run import read_way, rival, trainer_for
from setting import BATCH, MODELS, Setting

sys.path.append(str(Path(__file__).parents[1]))
from memory import fresh_processes, peak_bytes
from timing import ratios

WAYS = ["l2=1", "diagonal=1", "kronecker=1", "replay=1", "distil=1", "kronecker=1,distil=1"]


def step_times(setting: Setting, rounds: int) -> None:
    model = setting.trainable(0).train()
    tokens = torch.stack([row["labels"] for row in setting.training_data(1, 0)[:BATCH]])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step():
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    additions = {way: rival(setting, model, read_way(way)) for way in WAYS}
    for way, ratio in ratios(step, additions, rounds).items():
        print(f"{way.replace('=1', '')}: a step takes {1 + ratio:.2f} plain steps")


def peak(setting: Setting, way: str, seed: int) -> float:
    """In MiB, over loading, writing, measuring and a few steps."""
    with tempfile.TemporaryDirectory() as folder:
        trainer_for(setting, read_way(way), 8, seed, folder).train()
    return peak_bytes() / 2**20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["steps", "memory"])
    parser.add_argument("--model", choices=MODELS, default="distilgpt2")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seed", type=int, default=1, help="for memory, one that has no cache yet")
    parser.add_argument(
        "--cache", type=Path, default=Path(tempfile.gettempdir(), "limpet-forgetting")
    )
    given = parser.parse_args()
    chosen = Setting(given.model, "python", "lora", Path(), given.cache)
    if given.part == "steps":
        step_times(chosen, given.rounds)
    else:
        with fresh_processes() as pool:
            plain, limited = pool.map(
                partial(peak, chosen, seed=given.seed), ["free", "max_drift=0.05"]
            )
        print(f"A peak of {limited:,.0f} MiB against {plain:,.0f}: {limited / plain:.2f} times")
