"""Wrote `files/` with the code of the second release, commit 933b4e5. Later code must never do so.

mkdir release && git archive 933b4e5 src | tar -x -C release
PYTHONPATH=release/src python -m tests.released.second.make_files
"""

import json
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import save_file

from limpet.lab import sweep
from tests.released import sweeps
from tests.released.penalties import readings, settle
from tests.released.second import penalties, trainers
from tests.released.second.penalties import FILES


def write_states():
    expected = {}
    for name, case in penalties.CASES.items():
        penalty = case.consolidated()
        penalty.save(FILES / f"penalty-{name}.safetensors")
        settle(penalty.model, 3)
        expected |= {f"{name}/{key}": value for key, value in readings(penalty).items()}
    for name in penalties.DRIFTS:
        drift = penalties.drift_of(name)
        torch.save(drift.state_dict(), FILES / f"drift-{name}.pt")
        settle(drift.model, 1)
        expected[f"drift-{name}"] = torch.tensor(drift())
    save_file(expected, FILES / "readings.safetensors")
    for name in ("alone", "teacher"):
        budget = penalties.budget_of(teacher=name == "teacher")
        penalties.train(budget, trainers.HALF)
        parts = {"model": budget.penalty.model, "penalty": budget.penalty, "budget": budget}
        saved = {key: part.state_dict() for key, part in parts.items()}
        saved |= {"drift": budget.drift(), "strength": budget.penalty.strength}
        saved |= {"history": [tuple(each) for each in budget.history]}
        torch.save(saved, FILES / f"budget-{name}.pt")


def write_checkpoints():
    unread = shutil.ignore_patterns("training_args.bin", "rng_state.pth", "README.md", "*token*")
    for run in trainers.RUNS:
        trainers.transformers_trainer(run, run).train()
        half = Path(run, f"checkpoint-{trainers.HALF}")
        shutil.copytree(half, FILES / half, ignore=unread, dirs_exist_ok=True)
    trainers.fit(
        ModelCheckpoint("lightning", "{step}", save_top_k=-1, every_n_epochs=trainers.HALF)
    )
    state = torch.load(f"lightning/step={trainers.HALF}.ckpt", weights_only=True)
    torch.save(state | {"callbacks": {}}, FILES / "lightning.ckpt")  # without the scratch paths


def write_sweep(name):
    """The whole sweep's outcome, and its folder without the runs of seed 2."""
    shutil.rmtree(FILES / name / "out", ignore_errors=True)
    folder = Path(shutil.copytree(FILES / name, name))
    sweeps.write_own_data(folder)
    results = sweep(folder / "experiment.toml", folder / "out")
    assert results.missing == 0
    (FILES / name / "outcome.json").write_text(json.dumps(sweeps.outcome(results)) + "\n")
    unfinished = shutil.ignore_patterns("*_seed2_*")
    shutil.copytree(folder / "out", FILES / name / "out", ignore=unfinished)


def main():
    torch.manual_seed(0)
    write_states()
    with TemporaryDirectory() as scratch, chdir(scratch):
        write_checkpoints()
        for name in sweeps.SWEEPS:
            write_sweep(name)


if __name__ == "__main__":
    main()
