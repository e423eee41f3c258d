"""limpet's part of a Lightning checkpoint, and the checkpoints that a run leaves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from limpet.integrations.protection import Checkpoint, Protection

PENALTY_KEY = "limpet_penalty"
LIMIT_KEY = "limpet_limit"
_RELEASED_LIMIT_KEY = "limpet_budget"  # of version 0.2, with the old examples in it


def write(protection: Protection, checkpoint: dict[str, Any]) -> None:
    if protection.penalty is not None:
        checkpoint[PENALTY_KEY] = protection.penalty.state_dict()
    if protection.limit is not None:
        checkpoint[LIMIT_KEY] = protection.limit.state_dict()


def read(trainer: Trainer, checkpoint: Mapping[str, Any]) -> Checkpoint:
    state = checkpoint.get(PENALTY_KEY)
    return Checkpoint(
        f"The checkpoint {trainer.ckpt_path}",
        None if state is None else lambda penalty: penalty.load_state_dict(state),
        checkpoint.get(LIMIT_KEY, checkpoint.get(_RELEASED_LIMIT_KEY)),
    )


def selects_best(trainer: Trainer) -> bool:
    return any(saver.monitor is not None for saver in _savers(trainer))


def save_last(
    trainer: Trainer, saved: Mapping[str, tuple[int, float | None]], drift: float
) -> None:
    """Bring each `ModelCheckpoint`'s latest files up to the final weights, which have `drift`.

    `saved` has the step of each file that this run wrote, and its drift if that was measured.
    """
    step = trainer.global_step
    for saver in _savers(trainer):
        latest = saver.best_model_path if saver.monitor is None else ""
        if latest and saved.get(latest, [None])[0] != step:
            progress = {"step": step, "epoch": max(trainer.current_epoch - 1, 0)}
            metrics = trainer.callback_metrics | {k: torch.tensor(v) for k, v in progress.items()}
            saver.best_model_path = saver.format_checkpoint_name(metrics)
        for path in filter(None, [latest and saver.best_model_path, saver.last_model_path]):
            if saved.get(path) != (step, drift):
                if trainer.is_global_zero and Path(path).is_symlink():  # of `save_last="link"`
                    Path(path).unlink()
                trainer.save_checkpoint(path, saver.save_weights_only)
        if saver.save_top_k == 1 and latest in saved and latest != saver.best_model_path:
            trainer.strategy.remove_checkpoint(latest)


def save_interrupted(trainer: Trainer) -> Path:
    """The weights alone, for a step may be half done."""
    folder = next((saver.dirpath for saver in _savers(trainer)), None) or trainer.default_root_dir
    path = Path(folder, f"interrupted-step={trainer.global_step}.ckpt")
    with patch.object(trainer.strategy, "barrier"):  # the other processes may be gone
        trainer.save_checkpoint(path, weights_only=True)
    return path


def _savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
