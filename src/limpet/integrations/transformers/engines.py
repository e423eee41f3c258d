"""What a `Trainer` does differently under FSDP and DeepSpeed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from limpet.errors import UnsupportedError
from limpet.extend import is_sharded

_REMEDY = "Use FSDP2, DeepSpeed's stage 1 or 2, or DistributedDataParallel."


def require_supported(trainer: Any) -> None:
    state = trainer.accelerator.state
    if trainer.is_fsdp_xla_enabled:
        raise UnsupportedError(f"limpet does not support XLA's FSDP. {_REMEDY}")
    if trainer.is_fsdp_enabled and getattr(state.fsdp_plugin, "fsdp_version", 1) != 2:
        raise UnsupportedError(f"limpet does not support FSDP1. {_REMEDY}")
    if trainer.is_deepspeed_enabled and state.deepspeed_plugin.zero_stage == 3:
        raise UnsupportedError(f"limpet does not support DeepSpeed ZeRO-3. {_REMEDY}")
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise UnsupportedError(
            f"limpet does not support tensor, context or sequence parallelism. {_REMEDY}"
        )


def shard_now(trainer: Any) -> None:
    """As `evaluate` does. Until then it is on the CPU, and may be empty in most processes."""
    if trainer.is_fsdp_enabled and not is_sharded(trainer.model):
        trainer.accelerator.prepare(trainer.model)


@contextmanager
def added_to_last_loss(trainer: Any, extra: Callable[[], Tensor]) -> Iterator[None]:
    """In the backward pass of an optimizer step's last batch, and not in the logged loss."""
    accelerator = trainer.accelerator
    plain = accelerator.backward

    def backward(loss: Tensor, **options: Any) -> None:
        plain(loss + extra() if accelerator.sync_gradients else loss, **options)

    accelerator.backward = backward
    try:
        yield
    finally:
        accelerator.backward = plain
