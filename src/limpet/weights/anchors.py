"""A weight's value when a task ended, and its change since."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from limpet.support.precision import wide_dtype
from limpet.support.tensors import corner, laid_out_like
from limpet.weights.adapters import Adapter, matrices
from limpet.weights.changes import Thin
from limpet.weights.fingerprints import Fingerprint


@dataclass(frozen=True, eq=False)
class PastAdapter:
    """An adapter as it was, with the names of its factors."""

    names: tuple[str, str]
    up: Tensor
    down: Tensor
    scale: float
    transposed: bool

    def matrices(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """With the scale in the left one."""
        left, right = matrices(self.up, self.down, self.transposed, like)
        return self.scale * left, right


@dataclass(frozen=True, eq=False)
class Anchor:
    """The weight `values + Σ scale · up @ down`, plus the frozen base if there is a fingerprint.

    A base that is not copied cancels from every change, so long as it matches its fingerprint.
    """

    values: Tensor | None
    adapters: tuple[PastAdapter, ...] = ()
    base: Fingerprint | None = None

    @staticmethod
    def at(
        weight: Tensor, adapters: Sequence[Adapter], names: Mapping[Tensor, str], *, copy: bool
    ) -> "Anchor":
        """The weight as the model runs with it now."""
        past = tuple(
            PastAdapter(
                (names[adapter.up], names[adapter.down]),
                _snapshot(adapter.up),
                _snapshot(adapter.down),
                float(adapter.scale),
                bool(adapter.transposed),
            )
            for adapter in adapters
            if adapter.up.any() and adapter.down.any()
        )
        if copy:
            return Anchor(_snapshot(weight), past)
        return Anchor(None, past, Fingerprint.of(weight))

    @property
    def copied(self) -> bool:
        return self.base is None

    def with_copy(self, base: Tensor) -> "Anchor":
        """The same anchor, with a copy of the base, which may then change."""
        values = _snapshot(base)
        return Anchor(values if self.values is None else values.add_(self.values), self.adapters)

    def without_copy(self, base: Tensor) -> "Anchor":
        """The same anchor, relative to a base that will not change."""
        assert self.values is not None
        rest = self.values - base
        return Anchor(rest if rest.any() else None, self.adapters, Fingerprint.of(base))

    @property
    def tensors(self) -> list[Tensor]:
        own = [self.values, None if self.base is None else self.base.rows]
        factors = [factor for past in self.adapters for factor in (past.up, past.down)]
        return [tensor for tensor in own if tensor is not None] + factors

    def thin_change(self, weight: Tensor, adapters: Sequence[Adapter]) -> Thin | None:
        """The change if the adapters alone have made it, or else None."""
        if self.values is not None:
            unchanged = self.base is None and not weight.requires_grad
            if not (unchanged and torch.equal(weight.to(self.values.dtype), self.values)):
                return None
        return self._adapters_change(weight, adapters)

    def change(
        self, weight: Tensor, adapters: Sequence[Adapter], out: Tensor | None = None
    ) -> Tensor:
        """The dense change, in `out` if that is given."""
        if self.values is None:
            change = _zeros(weight) if out is None else out.zero_()
        elif self.base is None:
            change = torch.sub(weight, self.values, out=out)
        else:
            change = torch.neg(self.values, out=out)
        if adapters or self.adapters:
            self._adapters_change(weight, adapters).add_to(change)
        return change

    def _adapters_change(self, weight: Tensor, adapters: Sequence[Adapter]) -> Thin:
        """`B A − B₀ A₀` as `(B − B₀) A + B₀ (A − A₀)`, in which nothing large cancels."""
        shape, parts = tuple(weight.shape), []
        past = [adapter.matrices(weight) for adapter in self.adapters]
        for adapter in adapters:
            left, right = matrices(*adapter.factors, adapter.transposed, weight)
            left = adapter.scale * left
            if (index := _nearest(right, [old for _, old in past])) is None:
                parts.append(Thin(left, right, shape))
            else:
                old_left, old_right = past.pop(index)
                parts.append(Thin(left - old_left, right, shape))
                parts.append(Thin(old_left, right - old_right, shape))
        parts += [Thin(-left, right, shape) for left, right in past]
        if not parts:
            none = weight.new_zeros(0, dtype=wide_dtype(weight))
            return Thin(none.view(shape[0], 0), none.view(0, weight.shape[1:].numel()), shape)
        return Thin.sum(parts)

    def flattened(self, like: Tensor) -> Tensor:
        """`values` with the adapters' products added. The base is left out if it is not copied."""
        values = self.values
        if values is not None and not self.adapters:
            return values
        total = _zeros(like) if values is None else values.clone()
        for past in self.adapters:
            Thin(*past.matrices(total), tuple(total.shape)).add_to(total)
        return total

    def fitted(self, weight: Tensor) -> "Anchor":
        """On the weight's device and in its dtype. Its new entries count as unchanged."""
        device, dtype = weight.device, wide_dtype(weight)
        values, adapters = self.values, self.adapters
        if values is not None and values.shape != weight.shape:
            old, values, adapters = self.flattened(values), _snapshot(weight), ()
            values[corner(old.shape)] = old
        return Anchor(
            None if values is None else laid_out_like(weight, values),
            tuple(
                replace(past, up=past.up.to(device, dtype), down=past.down.to(device, dtype))
                for past in adapters
            ),
            self.base and replace(self.base, rows=self.base.rows.to(device)),
        )


def _snapshot(weight: Tensor) -> Tensor:
    return weight.detach().to(wide_dtype(weight), copy=True, memory_format=torch.preserve_format)


def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=wide_dtype(like))


def _nearest(factor: Tensor, past: list[Tensor]) -> int | None:
    """Any pairing gives the same change. Pairing an adapter with its own past rounds least."""
    fitting = [index for index, old in enumerate(past) if old.shape == factor.shape]
    if len(fitting) < 2:
        return next(iter(fitting), None)
    return min(fitting, key=lambda index: float(torch.dist(factor.detach(), past[index])))
