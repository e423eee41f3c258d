"""What a `Trainer` does differently under FSDP, DeepSpeed and mixed precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from limpet.errors import UnsupportedError
from limpet.extend import is_sharded
from limpet.weights.parameters import unwrap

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
    if any(word in trainer.args.optim for word in ("lomo", "layerwise")):
        raise UnsupportedError(
            "The LOMO and layerwise optimizers step during the backward pass, before limpet's "
            "gradient can be added. Choose another `optim`."
        )
    if trainer.model_init is not None:
        raise UnsupportedError(
            "`model_init` makes a new model for each run, which limpet does not hold. Pass "
            "`model=`."
        )


def place_model(trainer: Any) -> None:
    """Shard and move the model, and checkpoint its activations, as `train` does only later."""
    args, model = trainer.args, trainer.model
    if trainer.is_fsdp_enabled and not is_sharded(model):
        trainer.accelerator.prepare(model)
    moves_late = args.fp16_full_eval or args.bf16_full_eval or trainer.is_deepspeed_enabled
    if moves_late and not (trainer.is_model_parallel or is_sharded(model)):
        trainer._move_model_to_device(model, args.device)
    is_on = any(getattr(part, "gradient_checkpointing", 0) is True for part in model.modules())
    if args.gradient_checkpointing and not is_on:
        enable = getattr(model, "activation_checkpointing_enable", None)  # its later name
        (enable or model.gradient_checkpointing_enable)()


def autocast_dtype(trainer: Any) -> torch.dtype | None:
    precision = trainer.accelerator.mixed_precision
    return {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision)


@contextmanager
def without_autocast(trainer: Any) -> Iterator[None]:
    """Once it has trained, Accelerate leaves the model's `forward` wrapped in autocast."""
    model = unwrap(trainer.model)
    with mock.patch.dict(vars(model)):
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        yield


@contextmanager
def added_to_last_loss(trainer: Any, extra: Callable[[], Tensor]) -> Iterator[None]:
    """In the backward pass of an optimizer step's last batch, and not in the logged loss."""
    accelerator = trainer.accelerator
    plain = accelerator.backward

    def backward(loss: Tensor, **options: Any) -> None:
        plain(loss + extra() if accelerator.sync_gradients else loss, **options)

    with mock.patch.object(accelerator, "backward", side_effect=backward) as replaced:
        yield
    if not replaced.called:
        raise UnsupportedError(
            f"{type(trainer).__name__}'s `training_step` does not call `accelerator.backward`, "
            "where limpet adds its loss under DeepSpeed. Use FSDP2 or DistributedDataParallel."
        )
