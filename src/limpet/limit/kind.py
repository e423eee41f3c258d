"""A named set of inputs with the reference model's predictions for them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from limpet.distributed.fsdp import processes_of
from limpet.distributed.processes import Processes
from limpet.drift import Drift
from limpet.errors import BadValueError
from limpet.limit.anchor import Anchor
from limpet.limit.budget import Budget
from limpet.limit.caching import cached_drift
from limpet.limit.controller import TARGET
from limpet.limit.keep import Keep
from limpet.limit.sampling import Split
from limpet.support.seeding import seeded
from limpet.weights.base_model import as_reference
from limpet.weights.digest import model_digest

_FEW_PREDICTIONS = 4  # of an example
_LEAST_PREDICTIONS = 16  # of a step


@dataclass
class Kind:
    keep: Keep
    """Its settings. The examples are in `split`."""
    split: Split | None
    """None if a checkpoint of limpet 0.2 brought the inputs."""
    anchor: Anchor | None
    """The reference model's weights, if they are known."""
    budget: Budget


def recorded(
    model: nn.Module, keep: Keep, split: Split, group: Any, *, distils: bool
) -> tuple[Drift, Drift | None]:
    """The drift to measure and the one to distil on, each on this process's share."""
    processes = processes_of(model, group)
    held_out = split.held_out[processes.rank :: processes.size]
    train = split.train[processes.rank :: processes.size] or split.train
    digest = cache(partial(model_digest, model))
    with as_reference(model, keep.reference):
        drift = cached_drift(model, keep, held_out, digest, group)
        return drift, cached_drift(model, keep, train, digest) if distils else None


def pace(drift: Drift, batch_size: int, processes: Processes) -> float:
    """Examples to distil on in a step: more where each makes few predictions, for less noise."""
    sizes = processes.gather((drift.examples, drift.predictions))
    examples, predictions = map(sum, zip(*sizes, strict=True))
    if predictions < _FEW_PREDICTIONS * examples:
        return max(batch_size / 2, 2)
    return max(batch_size / 8, 0.5, _LEAST_PREDICTIONS * examples / predictions)


def probe(budget: Budget) -> float:
    """One example's drift. It shows changes that no checksum does, as of an adapter's scale."""
    with seeded():
        return budget.drift.measure(1).mean


def require_precision(
    name: str, keep: Keep, drift: Drift, limit: float, autocast: torch.dtype | None
) -> None:
    """Under a limit below the rounding noise, the only weights within it are the untrained ones."""
    dtypes = {p.dtype for p in drift.model.parameters() if p.is_floating_point()}
    dtype = max(dtypes | {autocast or torch.float32}, key=lambda each: torch.finfo(each).eps)
    if dtype.itemsize > 2 or limit > 2 * torch.finfo(dtype).eps:
        return
    with as_reference(drift.model, keep.reference), _rounded_differently(drift.model):
        noise = drift.measure(8).mean
    if noise > TARGET * limit:
        raise BadValueError(
            f"The limit of {limit:g} on {name!r} is below the precision of {dtype}, whose rounding "
            f"alone makes a drift of {noise:.2g} once any weight moves. Train in float32, or set "
            f"`max_drift` to {3 * noise:.1g} or more."
        )


@contextmanager
def _rounded_differently(model: nn.Module) -> Iterator[None]:
    """Each layer's outputs move by up to half a unit in the last place before they are rounded."""

    def dither(module: nn.Module, inputs: Any, outputs: Any) -> Any:
        if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
            return outputs
        wide = outputs.float()
        noise = (torch.rand_like(wide) - 0.5) * torch.finfo(outputs.dtype).eps
        return (wide * (1 + noise)).to(outputs.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_hook(dither))
        yield
