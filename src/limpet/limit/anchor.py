"""The weights that a kind is compared with, and a checksum of the present ones."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from limpet.distributed.fsdp import (
    Shard,
    Sharding,
    is_sharded,
    local,
    processes_of,
    shard_of,
    sharded_parameters,
)
from limpet.errors import MismatchError, UnsupportedError
from limpet.support.quantised import is_quantised
from limpet.support.tensors import corner
from limpet.weights.parameters import named_parameters
from limpet.weights.statistics import layers_with_statistics

Checksums = dict[str, tuple[float, float, float]]
"""Each weight's sum, its norm, and the precision of its dtype."""


class Anchor:
    """A copy on the CPU of all that training can change, or of this process's part of it."""

    def __init__(self, model: nn.Module, values: Mapping[str, Tensor] | None = None) -> None:
        """Of the present weights, or of stored whole `values`."""
        self._model = model
        self._values: dict[str, Tensor] = {}
        self._cuts: dict[str, tuple[Shard, torch.Size]] = {}
        """The shard that each value is the leading part of, and the value's unsharded shape."""
        weights = _weights(model)
        for name, stored in (values or {}).items():
            if name not in weights or not _fits(stored.shape, weights[name]):
                raise MismatchError(
                    f"The limit's state holds the weight {name!r} of shape {tuple(stored.shape)}, "
                    "which this model lacks. Resume with the model that the run began with."
                )
            self._hold(name, stored, shard_of(weights[name]))
        if values is None:
            self.extend()

    def extend(self) -> None:
        """Take in the weights that have begun to train, before they move."""
        for name, weight in _weights(self._model).items():
            is_statistic = not isinstance(weight, nn.Parameter)
            if name not in self._values and (weight.requires_grad or is_statistic):
                self._values[name] = local(weight).detach().to("cpu", copy=True)
                self._cuts[name] = shard_of(weight), weight.shape

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """This process's part of each weight of the model that it holds, with its value."""
        return [(local(weight), self._values[name]) for name, weight in self._held().items()]

    def origins(self) -> list[tuple[Tensor, Tensor]]:
        """As `pairs`, for a projection. A LoRA that began at zero is undone by its lower factor."""
        weights = {n: w for n, w in self._held().items() if w.shape == self._cuts[n][1]}
        values = {name: self._values[name] for name in weights}
        upper = [name for name in values if ".lora_B." in name]
        nonzero = processes_of(self._model).union({n: None for n in upper if values[n].any()})
        for name in [name for name in upper if name not in nonzero]:
            if (lower := name.replace(".lora_B.", ".lora_A.")) in values:
                values[lower] = torch.zeros_like(values[lower])
                del values[name]
        return [(weights[name], value) for name, value in values.items()]

    def is_present(self) -> bool:
        """Whether the model has these weights now, in every process that holds a part of it."""
        same = all(w.shape == v.shape and w.detach().cpu().equal(v) for w, v in self.pairs())
        return all(processes_of(self._model).gather(same))

    def equals(self, other: "Anchor") -> bool:
        mine, theirs = ({n: each._values[n] for n in each._held()} for each in (self, other))
        same = all(name in theirs and value.equal(theirs[name]) for name, value in mine.items())
        return all(processes_of(self._model).gather(same))

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The model has these weights in the block, and a head lacks the classes that it gained."""
        grew = [n for n, weight in self._held().items() if weight.shape != self._cuts[n][1]]
        if grew and is_sharded(self._model):
            raise UnsupportedError(
                f"{grew[0]!r} has grown since the limit began, and a sharded model cannot be run "
                "without its new rows. To resume, create the limit on the model as it first was, "
                "then grow the layer, and then load the limit's state."
            )
        pairs = [(weight, leading_part(weight, value), value) for weight, value in self.pairs()]
        present = [(weight.data, part.to("cpu", copy=True)) for weight, part, _ in pairs]
        try:
            with editing(self._model):
                for weight, part, value in pairs:
                    part.copy_(value)
                    if part.shape != weight.shape:
                        weight.data = part.contiguous()
            yield
        finally:
            with editing(self._model):
                for (weight, part, _), (grown, value) in zip(pairs, present, strict=True):
                    part.copy_(value)
                    if grown.shape != weight.shape:
                        weight.data = grown

    def whole(self) -> dict[str, Tensor]:
        """Unsharded copies of those that the model still has. If it is sharded, all call this."""
        return {name: self._joined(name).to("cpu", copy=True) for name in self._held()}

    def _held(self) -> dict[str, Tensor]:
        """Its weights by name. Values are cut again for those that were sharded or have grown."""
        weights, held = _weights(self._model), {}
        for name, (shard, shape) in self._cuts.items():
            if name in weights and _fits(shape, weights[name]):
                held[name] = weights[name]
                if shard != (present := shard_of(weights[name])):
                    self._hold(name, self._joined(name), present)
        return held

    def _hold(self, name: str, whole: Tensor, shard: Shard) -> None:
        self._values[name] = shard.cut(whole).to("cpu", copy=True)
        self._cuts[name] = shard, whole.shape

    def _joined(self, name: str) -> Tensor:
        shard, shape = self._cuts[name]
        return shard.join(self._values[name])[corner(shape)]


def leading_part(weight: Tensor, value: Tensor) -> Tensor:
    """A weight that has grown is held on its old part."""
    return weight.detach()[corner(value.shape)]


@contextmanager
def editing(model: nn.Module) -> Iterator[None]:
    """For writing to the model's weights."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if (sharding := Sharding.of(model)) is not None:
            sharding.reshard()
        stack.callback(torch.clear_autocast_cache)  # a caller's autocast would reuse the old ones
        yield


def checksums(model: nn.Module) -> Checksums:
    """They do not depend on how the model is sharded, up to rounding."""
    weights, sharding = _weights(model), Sharding.of(model)
    rows = []
    for weight in weights.values():
        part = local(weight).detach()
        counts = sharding is None or sharding.shard(weight).is_first_copy
        wide = torch.promote_types(part.dtype, torch.float32)
        norm = torch.linalg.vector_norm(part, dtype=wide)
        rows.append(torch.stack([part.sum(dtype=wide), norm.square()]).cpu().double() * counts)
    totals = processes_of(model).all_reduce(torch.stack(rows)).tolist()
    return {
        name: (total, square**0.5, torch.finfo(weight.dtype).eps)
        for (name, weight), (total, square) in zip(weights.items(), totals, strict=True)
    }


def first_difference(saved: Checksums, present: Checksums) -> str | None:
    """The name of a weight that differs by more than a change of dtype would explain."""
    for name, (total, norm, precision) in saved.items():
        if name not in present:
            return name
        tolerance = max(4 * precision, 4 * present[name][2], 1e-4) * norm + 1e-6 * abs(total)
        if max(abs(total - present[name][0]), abs(norm - present[name][1])) > tolerance:
            return name
    return None


def _weights(model: nn.Module) -> dict[str, Tensor]:
    with sharded_parameters(model):
        found = named_parameters(model)
    weights = {n: p for n, p in found.items() if p.is_floating_point() and not is_quantised(p)}
    for name, layer in layers_with_statistics(model).items():
        weights |= {f"{name}.{key}": getattr(layer, key) for key in ("running_mean", "running_var")}
    return weights


def _fits(shape: torch.Size, weight: Tensor) -> bool:
    sizes = zip(shape, weight.shape, strict=False)
    return len(shape) == weight.ndim and all(old <= new for old, new in sizes)
