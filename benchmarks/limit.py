"""What `max_drift` costs in time and memory, beside a plain `Trainer` with the same LoRA.

    python benchmarks/limit.py [--model smollm2] [--steps 240] [--device cuda]

Each run is a process of its own, and learns software licences in steps of 4 × 64 tokens. The second
limited run finds the first one's cache. On a CPU the times are the processor's.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers
from memory import fresh_processes, peak_bytes

from limpet.integrations.transformers import PenaltyTrainer

sys.path.append(str(Path(__file__).parent / "forgetting"))
from ways import BATCH, LORA, MODELS, RATE, Setting


def now() -> float:
    if not torch.cuda.is_initialized():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


class Marks(transformers.TrainerCallback):
    """The limit's own callback comes first, and ends the last step with its final measurement."""

    def __init__(self, stop_after: int):
        self.begins, self.stop_after = [], stop_after

    def on_step_begin(self, args, state, control, **kwargs):
        self.begins.append(now())
        control.should_training_stop = len(self.begins) >= self.stop_after


def run(name: str, device: torch.device, planned: int, taken: int, limited: bool):
    """The seconds of a step and of all else, and the peak memory in bytes."""
    setting, marks = Setting(name, "licences", planned, 0, Path()), Marks(taken)
    transformers.set_seed(0)
    model = peft.get_peft_model(setting.base(), peft.LoraConfig(**LORA)).to(device)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            max_steps=planned,
            learning_rate=RATE,
            warmup_steps=4,
            per_device_train_batch_size=BATCH,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            dataloader_drop_last=True,
            use_cpu=device.type == "cpu",
        )
        parts = setting.collate, setting.examples()
        options = {"processing_class": setting.corpora.tokenizer, "callbacks": [marks]}
        kind = PenaltyTrainer if limited else transformers.Trainer
        start = now()
        kind(model, arguments, *parts, **options, **{"max_drift": 0.05} if limited else {}).train()
    step = (marks.begins[-1] - marks.begins[0]) / (taken - 1)
    return step, now() - start - taken * step, peak_bytes(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--device", type=torch.device, default="cpu")
    given = parser.parse_args()
    # A plain step's time needs no long run, and nor does the second run's set-up.
    runs = {"plain": (24, False), "cold cache": (given.steps, True), "warm cache": (2, True)}
    with tempfile.TemporaryDirectory() as cache, fresh_processes() as pool:
        os.environ["LIMPET_CACHE_DIR"] = cache
        found = {
            name: pool.submit(run, given.model, given.device, given.steps, *how).result()
            for name, how in runs.items()
        }
    step, _, memory = found["plain"]
    print(f"A plain step takes {step:.3f} s, and the run {memory / 2**20:.0f} MB. In those units:")
    print(f"outside the steps, cold cache: {found['cold cache'][1] / step:.0f}")
    print(f"outside the steps, warm cache: {found['warm cache'][1] / step:.0f}")
    print(f"a step, over {given.steps}: {found['cold cache'][0] / step:.2f}")
    print(f"peak memory: {found['cold cache'][2] / memory:.2f}")


if __name__ == "__main__":
    main()
