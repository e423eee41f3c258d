"""A kind's reference predictions, from its cache where it has one."""

import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from limpet.data.batches import Batch
from limpet.data.huggingface import causal_model
from limpet.data.nesting import tensors
from limpet.distributed.fsdp import is_sharded
from limpet.drift import Drift
from limpet.drift import drift as source
from limpet.limit.keep import Keep
from limpet.weights.base_model import runs_as_base


def new_drift(model: nn.Module, keep: Keep, batches: list[Batch] | None, group: Any) -> Drift:
    return Drift(
        model,
        batches,
        likelihood=keep.likelihood,
        forward=keep.forward,
        whole_batches=keep.whole_batches,
        group=group,
    )


def cached_drift(
    model: nn.Module, keep: Keep, batches: list[Batch], digest: Callable[[], str], group: Any = None
) -> Drift:
    """Call it with `model` as the reference. `digest` gives its `model_digest`, and may memoise."""
    new = partial(new_drift, model, keep, group=group)
    is_plain = not (keep.forward or keep.likelihood or keep.whole_batches or group)
    if keep.cache is None or keep.private or not is_plain or causal_model(model) is None:
        return new(batches)
    if is_sharded(model) or not runs_as_base(model):  # a tuned adapter holds the user's data
        return new(batches)
    # A few predictions show what no weight does: autocast, hooks and kernels.
    probe = new([{"input_ids": torch.arange(4, device="cpu")[None]}]).state_dict()
    code = [path.read_bytes() for path in sorted(Path(source.__file__).parent.glob("*.py"))]
    key = _hash(
        [digest(), *code, *probe.values(), repr([list(b) for b in batches]), *tensors(batches)]
    )
    if (state := keep.cache.get(key)) is not None:
        drift = new(None)
        drift.load_state_dict(state)
    else:
        drift = new(batches)
        keep.cache.put(key, drift.state_dict())
    return drift


def _hash(parts: Iterable[Tensor | str | bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        text = repr((part.dtype, part.tolist())) if isinstance(part, Tensor) else repr(part)
        digest.update(text.encode())
    return digest.hexdigest()
