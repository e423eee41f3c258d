"""What a Lightning `Trainer` says of its run: the model, the device, and the batches."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer, strategies
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from limpet import Keep
from limpet.data.huggingface import is_text
from limpet.errors import UnsupportedError
from limpet.integrations import training
from limpet.integrations.protection import Run
from limpet.support.seeding import seeded
from limpet.text.preparing import prepare

_NEW_BATCHES = 8
_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


def run_of(trainer: Trainer, model: nn.Module, tokenizer: Any, group: Any) -> Run:
    loader = trainer.train_dataloader  # None until `fit`
    batch_size = getattr(loader, "batch_size", None)
    steps = None if loader is None else trainer.estimated_stepping_batches

    def prepared(kind: Keep) -> Keep:
        if tokenizer is not None and not isinstance(kind.examples, DataLoader):
            return prepare(model, tokenizer, kind, group=group)
        examples, held_out = (_sampled(trainer, each) for each in (kind.examples, kind.held_out))
        return replace(kind, examples=examples, held_out=held_out)

    return Run(
        model,
        tokenizer,
        prepared,
        group=group,
        seed=0,  # Lightning has none, and a resumed run must draw the same
        autocast=_AUTOCAST.get(trainer.precision),
        steps=int(steps) if steps is not None and 0 < steps < float("inf") else None,
        batch_size=batch_size and batch_size * trainer.accumulate_grad_batches,
        new=None if tokenizer is None else _some_texts(trainer, loader),
    )


def group_of(trainer: Trainer) -> Any:
    return training.whole_group(trainer.world_size)


def language_model(module: LightningModule) -> nn.Module:
    """The outermost one inside it, with its adapters."""
    inside = (each for each in module.modules() if each is not module)
    return next((each for each in inside if hasattr(each, "generation_config")), module)


@contextmanager
def on_device(trainer: Trainer, model: nn.Module) -> Iterator[None]:
    home = next(model.parameters()).device  # the CPU, once `fit` has returned
    if home == trainer.strategy.root_device:  # `to` would still swap a sharded model's tensors
        yield
        return
    try:
        model.to(trainer.strategy.root_device)
        yield
    finally:
        model.to(home)


def require_known_strategy(trainer: Trainer) -> None:
    if isinstance(trainer.strategy, strategies.FSDPStrategy | strategies.DeepSpeedStrategy):
        raise UnsupportedError(
            f"The callback does not support {type(trainer.strategy).__name__}. Use "
            'strategy="ddp", or ModelParallelStrategy with `fully_shard`. Under DeepSpeed '
            "ZeRO-1 or ZeRO-2, you can add `penalty()` to the loss in `training_step` instead."
        )


def require_no_transfer_hook(trainer: Any) -> None:
    for hook in ("on_before_batch_transfer", "on_after_batch_transfer"):
        if any(
            is_overridden(hook, each) for each in (trainer.lightning_module, trainer.datamodule)
        ):
            raise UnsupportedError(
                f"The penalty was measured on batches that skipped `{hook}`, because the trainer "
                "had not run yet. Call `trainer.validate` before `callback.consolidate`. If the "
                "batches need no hook, call `penalty.consolidate` instead."
            )


def transferred(trainer: Trainer, batches: Any) -> Any:
    """Batches as `training_step` gets them, each made when it is read and left on the CPU."""
    return None if batches is None else _Transferred(trainer, batches)


def _some_texts(trainer: Trainer, loader: Any) -> list[Any]:
    """A few training batches, if they are plain tokens. A stream is not read."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return []
    rows, size = loader.dataset, loader.batch_size
    with seeded():
        first = islice(DataLoader(rows, size, collate_fn=loader.collate_fn), _NEW_BATCHES)
        return list(filter(is_text, transferred(trainer, first))) if size else []


def _sampled(trainer: Trainer, batches: Any) -> Any:
    """A loader stays one, so that the limit can draw from it whatever its sampler's state."""
    is_plain = type(batches) is DataLoader and not isinstance(batches.dataset, IterableDataset)
    if not is_plain or batches.batch_size is None:
        return transferred(trainer, batches)
    return DataLoader(
        batches.dataset,
        batches.batch_size,
        sampler=batches.sampler,
        collate_fn=lambda rows: _transfer(trainer, batches.collate_fn(rows)),
    )


def _transfer(trainer: Trainer, batch: Any) -> Any:
    module, strategy = trainer.lightning_module, trainer.strategy
    batch = module._on_before_batch_transfer(strategy.precision_plugin.convert_input(batch))
    return move_data_to_device(strategy.batch_to_device(batch, strategy.root_device), "cpu")


class _Transferred:
    def __init__(self, trainer: Trainer, batches: Iterable[Any]) -> None:
        self._trainer, self._batches = trainer, batches
        self.generator = getattr(batches, "generator", None)

    def __iter__(self) -> Iterator[Any]:
        return (_transfer(self._trainer, batch) for batch in self._batches)
