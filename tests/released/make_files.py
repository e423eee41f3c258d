"""Wrote `files/` with the code of the first release, commit c5d4c00. Later code must never do so.

mkdir release && git archive c5d4c00 src | tar -x -C release
PYTHONPATH=release/src python -m tests.released.make_files
"""

import json
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from limpet.lab import resolve, sweep
from tests.released import sweeps, trainers
from tests.released.penalties import CASES, FILES, learn, sequel

BENCHMARKS = (
    "split-mnist split-cifar10 permuted-mnist disjoint-mnist single-head-mnist permuted-digits"
)


def write_json(name, table):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    (FILES / name).write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def write_penalties():
    (FILES / "penalties").mkdir(exist_ok=True)
    expected = {}
    for name, case in CASES.items():
        penalty = case.consolidated()
        penalty.save(FILES / "penalties" / f"{name}.safetensors")
        expected |= {f"{name}/{key}": value for key, value in sequel(penalty, case).items()}
    torch.save(CASES["kronecker-each"].consolidated().state_dict(), FILES / "state-dict.pt")
    save_file(expected, FILES / "readings.safetensors")


def write_checkpoints():
    trainer = trainers.transformers_trainer("trained")
    for number in (1, 2):
        learn(trainer.penalty, number)
    trainer.train()
    unread = shutil.ignore_patterns("training_args.bin", "rng_state.pth")
    shutil.copytree(
        "trained/checkpoint-2", FILES / "checkpoint-2", ignore=unread, dirs_exist_ok=True
    )
    for epochs in (2, 4):
        module = trainers.Module()
        penalty = trainers.lightning_penalty(module)
        for number in (1, 2):
            learn(penalty, number)
        fitted = trainers.fit(module, penalty, epochs)
        if epochs == 2:
            fitted.save_checkpoint(FILES / "lightning.ckpt")
    ends = {"transformers": trainers.weights(trainer.model), "lightning": trainers.weights(module)}
    save_file(ends, FILES / "final-weights.safetensors")


def write_sweep(name):
    """The whole sweep's outcome, and its folder without the runs of seed 2."""
    shutil.rmtree(FILES / name / "out", ignore_errors=True)
    folder = Path(shutil.copytree(FILES / name, name))
    sweeps.write_own_data(folder)
    results = sweep(folder / "experiment.toml", folder / "out")
    assert results.missing == 0
    write_json(f"{name}/outcome.json", sweeps.outcome(results))
    shutil.copytree(
        folder / "out", FILES / name / "out", ignore=shutil.ignore_patterns("*_seed2_*")
    )
    return [row.entry.settings.method for row in results.methods]


def write_protocols(methods):
    """Each benchmark's settings without a penalty, and what each method changes in them."""
    table = {}
    for benchmark in BENCHMARKS.split():
        plain = table[f"{benchmark} none"] = resolve(benchmark, "none").to_dict()
        for method in sorted(set(methods) - {"none"}):
            found = resolve(benchmark, method, strength=1).to_dict()
            table[f"{benchmark} {method}"] = {k: v for k, v in found.items() if v != plain[k]}
    write_json("protocols.json", table)


def main():
    write_penalties()
    with TemporaryDirectory() as scratch, chdir(scratch):
        write_checkpoints()
        write_protocols(write_sweep("digits"))
        write_sweep("own")


if __name__ == "__main__":
    main()
