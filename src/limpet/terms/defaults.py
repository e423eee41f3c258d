"""The optional methods of a `Term`, one class for each concern. All have defaults."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from limpet.errors import ExtensionError, MismatchError, NotFiniteError, UnsupportedError
from limpet.support.precision import wide_dtype
from limpet.support.tensors import all_finite
from limpet.terms.form import QuadraticForm
from limpet.weights.changes import Change, dense

Precondition = Callable[[Mapping[str, Tensor], Mapping[str, float]], None]
"""Preconditions gradients in place, given each weight's damping. Both are by name."""
Solve = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class Products(QuadraticForm):
    """Faster forms of `multiply`, for a training step."""

    takes_thin: ClassVar[bool] = False
    """`multiply_thin` is faster than `multiply` on the dense change."""

    def add_product(
        self, changes: Mapping[str, Tensor], weight: float, totals: dict[str, Tensor]
    ) -> None:
        """`totals += weight · C Δ` in place, by name. A name that `totals` lacks starts at zero."""
        for name, product in self.multiply(changes).items():
            if name in totals:
                totals[name].add_(product, alpha=weight)
            else:
                totals[name] = weight * product

    @classmethod
    def add_products(
        cls,
        terms: Sequence[Self],
        changes: Mapping[str, Tensor],
        weight: float,
        totals: dict[str, Tensor],
    ) -> None:
        """`add_product` for several terms on the same weights, which may share work."""
        for term in terms:
            term.add_product(changes, weight, totals)

    def multiply_thin(self, changes: Mapping[str, Change]) -> Mapping[str, Change]:
        """`C Δ` where adapters made the change: matrices are `Thin`, and biases dense."""
        return self.multiply({name: dense(change) for name, change in changes.items()})


class Accumulation(QuadraticForm):
    """Summing the terms of several tasks."""

    elementwise: ClassVar[bool] = False
    """C is diagonal, so terms with different anchors add up to one."""

    def decayed(self, decay: float) -> Self:
        """The term one task later. Unlike `scaled`, it also decays what `preconditioner` reads."""
        return self.scaled(decay)

    def absorb(self, newer: Self) -> Self | None:
        """One term in place of the sum of two on the same weights, or None to keep both."""
        return None

    def beside(self, newer: Self) -> tuple[Self, Self]:
        """Two terms that are both kept, with any data that they share stored once."""
        return self, newer


class Fitting(QuadraticForm):
    """Following weights that move to another device, grow, or are renamed or released."""

    def fitted(self, weights: Mapping[str, Tensor]) -> Self:
        """For weights on another device or in another dtype, or that have grown.

        Only their shapes, dtypes and devices may be read. By default, growth is refused.
        """
        for name, shape in self.shapes.items():
            if weights[name].shape != shape:
                raise MismatchError(
                    f"{name!r} grew from {shape} to {tuple(weights[name].shape)}, and a "
                    f"{type(self).__name__} term cannot grow. Restore its shape, or call "
                    f"`penalty.release({list(self.shapes)})`."
                )
        return self.moved(weights[self._first])

    def moved(self, like: Tensor) -> Self:
        """With its tensors on the device of `like`, and in its dtype or at least float32."""
        changed: dict[str, Any] = {
            name: value.to(like.device, wide_dtype(like) if value.is_floating_point() else None)
            for name, value in self._fields().items()
            if isinstance(value, Tensor)
        }
        return replace(self, **changed)

    def renamed(self, new_names: Mapping[str, str]) -> Self:
        """The same form on weights of other names."""
        return replace(self, shapes={new_names.get(n, n): s for n, s in self.shapes.items()})

    def without(self, names: Collection[str]) -> Self:
        """The form on the other weights, when some (but not all) are no longer held."""
        raise UnsupportedError(
            f"A {type(self).__name__} term holds {list(self.shapes)} together. Release them all."
        )


class Storage(QuadraticForm):
    """Saving, loading and validating."""

    copies_base: ClassVar[bool] = True
    """Under adapters, a copy of the frozen base is kept, so that the base may change later."""

    def encode(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What a file holds besides `shapes`: JSON values, and tensors."""
        own = self._fields()
        tensors = {name: value for name, value in own.items() if isinstance(value, Tensor)}
        return {name: own[name] for name in own if name not in tensors}, tensors

    @classmethod
    def decode(
        cls, shapes: dict[str, tuple[int, ...]], values: dict[str, Any], tensors: dict[str, Tensor]
    ) -> Self:
        """The term that `encode` described. It is checked afterwards."""
        return cls(shapes, **values, **tensors)

    def check(self) -> None:
        """Raise a `ValueError` that says what is invalid. Every estimate and load calls it.

        By default: all tensors are finite, and the diagonal fits the weights and is not negative.
        """
        plain, tensors = self.encode()
        try:
            json.dumps(plain)
        except TypeError as error:
            raise ExtensionError(
                f"a field of {type(self).__name__} is neither a tensor nor a JSON value, so it "
                f"could not be saved ({error}). For a tensor a weight, make a term a weight"
            ) from error
        if not all(map(all_finite, tensors.values())):
            raise NotFiniteError(f"the curvature of {self._first!r} holds NaN or infinity")
        diagonal = self.diagonal()
        found = {name: tuple(values.shape) for name, values in diagonal.items()}
        if found != self.shapes:
            raise ExtensionError(f"the curvature has the shapes {found}, and not {self.shapes}")
        for name, values in diagonal.items():
            least, most = values.aminmax() if values.numel() else (0.0, 0.0)
            if not most < torch.inf:
                raise NotFiniteError(f"the curvature of {name!r} holds NaN or infinity")
            if least < 0:
                raise ExtensionError(f"the curvature of {name!r} is negative")


class Inverses(QuadraticForm):
    """Approximate inverses of C, for `Penalty.precondition` and `limpet.merge`."""

    @classmethod
    def preconditioner(cls, terms: Sequence[Self]) -> Precondition:
        """What `Penalty.precondition` does for all the terms of this structure that are held."""
        raise UnsupportedError(
            f"{cls.__name__} terms cannot precondition gradients. Train without a damping, define "
            "their `preconditioner`, or use an estimator such as KroneckerFisher."
        )

    @classmethod
    def solver(cls, terms: Sequence[Self], damping: float) -> Solve:
        """Approximately `b → (Σ C + damping)⁻¹ b`, positive definite. The terms share weights."""
        diagonals = [term.diagonal() for term in terms]
        totals = {name: sum((d[name] for d in diagonals), damping) for name in diagonals[0]}
        return lambda b: {
            name: (b[name] / total).where(torch.as_tensor(total) > 0, 0)
            for name, total in totals.items()
        }

    def shrunk(self, amount: float) -> Self:
        """Interpolated by `amount` towards a multiple of the identity. By default, unchanged."""
        return self
