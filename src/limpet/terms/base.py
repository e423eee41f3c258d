"""What every structure of curvature provides."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from inspect import get_annotations
from math import prod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from limpet.errors import ExtensionError, MismatchError, NotFiniteError, UnsupportedError
from limpet.support.precision import wide_dtype
from limpet.support.tensors import all_finite
from limpet.weights.changes import Change, dense

Turn = Callable[[Mapping[str, Tensor], Mapping[str, float]], None]
"""Preconditions gradients in place, given each weight's damping. Both go by name."""
Solve = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]

TAGS: dict[str, type["Term"]] = {}
"""Every structure that has been defined. A file can name these alone, so it imports nothing."""


@dataclass(frozen=True, eq=False)
class Term(ABC):
    """A positive semidefinite form C on a few named weights: a change Δ costs `Δᵀ C Δ / 2`.

    A subclass is a frozen dataclass whose fields are tensors or JSON values, and which defines
    `multiply`, `diagonal` and `scaled`. The rest has defaults. A term never writes to its tensors
    or to the changes that it is given, and keeps the names of its weights in `shapes` alone.

    Args:
        shapes: The name and shape of each weight.

    Example:
        >>> from dataclasses import dataclass, replace
        >>> from limpet.extend import Term, check_term
        >>> @dataclass(frozen=True, eq=False)
        ... class Uniform(Term):
        ...     size: torch.Tensor
        ...     def multiply(self, changes):
        ...         return {name: self.size * changes[name] for name in self.shapes}
        ...     def diagonal(self):
        ...         return {name: self.size.expand(shape) for name, shape in self.shapes.items()}
        ...     def scaled(self, factor):
        ...         return replace(self, size=factor * self.size)
        >>> check_term(Uniform({"weight": (3, 2)}, torch.tensor(0.5)))
    """

    shapes: dict[str, tuple[int, ...]]

    tag: ClassVar[str]
    """The structure's name in saved files. By default, that of the class."""
    elementwise: ClassVar[bool] = False
    """C is its own diagonal, so terms with different anchors add up to one."""
    takes_thin: ClassVar[bool] = False
    """`multiply_thin` is faster than multiplying the change out."""
    copies_base: ClassVar[bool] = True
    """Under adapters, a copy of the frozen base is kept, so that the base may change later."""

    def __init_subclass__(cls) -> None:
        cls.tag = vars(cls).get("tag", cls.__name__)
        known = TAGS.get(cls.tag, cls)
        ours = known.__module__.startswith("limpet.") and known.__module__ != cls.__module__
        if ours or known.__name__ != cls.__name__:  # a notebook may define its class again
            raise ExtensionError(
                f"The tag {cls.tag!r} of {cls.__name__} belongs to {known.__module__}."
                f"{known.__name__}, and saved files could not tell them apart. Set another `tag`."
            )
        TAGS[cls.tag] = cls

    def __new__(cls, *fields: Any, **named_fields: Any) -> Self:
        if "__dataclass_fields__" not in vars(cls) and get_annotations(cls):
            raise ExtensionError(f"{cls.__name__} needs `@dataclass(frozen=True, eq=False)`.")
        return super().__new__(cls)

    @abstractmethod
    def multiply(self, changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`C Δ` by name, in operations that autograd can follow."""

    @abstractmethod
    def diagonal(self) -> dict[str, Tensor]:
        """The diagonal of C, in the shape of each weight."""

    @abstractmethod
    def scaled(self, factor: float) -> Self:
        """The term of `factor · C`."""

    def check(self) -> None:
        """Raise a `ValueError` that says what is unsound. Every estimate and load passes this.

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

    def decayed(self, decay: float) -> Self:
        """The term one task later. Unlike `scaled`, it also fades what `preconditioner` reads."""
        return self.scaled(decay)

    def absorb(self, newer: Self) -> Self | None:
        """One term in place of the sum of two on the same weights, or None to keep both."""
        return None

    def beside(self, newer: Self) -> tuple[Self, Self]:
        """Two terms that are both kept, without what need not be stored twice."""
        return self, newer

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

    def resharded(self, move: Callable[[str, Tensor], Tensor]) -> Self | None:
        """With `move(name, tensor)` in place of each tensor that has the shape of a named weight.

        That cuts the term like its sharded weights, and joins it again. By default None: every
        process keeps it whole, as it must if the term mixes a weight's entries.
        """
        return None

    def renamed(self, new_names: Mapping[str, str]) -> Self:
        """The same form on weights of other names."""
        return replace(self, shapes={new_names.get(n, n): s for n, s in self.shapes.items()})

    def without(self, names: Collection[str]) -> Self:
        """The form on the other weights, when some (but not all) are no longer held."""
        raise UnsupportedError(
            f"A {type(self).__name__} term holds {list(self.shapes)} together. Release them all."
        )

    def encode(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What a file holds beside `shapes`: JSON values, and tensors."""
        own = self._fields()
        tensors = {name: value for name, value in own.items() if isinstance(value, Tensor)}
        return {name: own[name] for name in own if name not in tensors}, tensors

    @classmethod
    def decode(
        cls, shapes: dict[str, tuple[int, ...]], values: dict[str, Any], tensors: dict[str, Tensor]
    ) -> Self:
        """The term that `encode` described. It is checked afterwards."""
        return cls(shapes, **values, **tensors)

    @classmethod
    def preconditioner(cls, terms: Sequence[Self]) -> Turn:
        """What `Penalty.precondition` does for all the terms of this structure that are held."""
        raise UnsupportedError(
            f"{cls.__name__} terms cannot precondition gradients. Train without a damping, define "
            "their `preconditioner`, or use an estimator such as KroneckerFisher."
        )

    def shrunk(self, amount: float) -> Self:
        """Moved that far, from 0 to 1, towards a multiple of the identity; or left as it is."""
        return self

    @classmethod
    def solver(cls, terms: Sequence[Self], damping: float) -> Solve:
        """A rough, positive definite `b → (Σ C + damping)⁻¹ b` for terms on the same weights."""
        diagonals = [term.diagonal() for term in terms]
        totals = {name: sum((d[name] for d in diagonals), damping) for name in diagonals[0]}
        return lambda b: {
            name: (b[name] / total).where(torch.as_tensor(total) > 0, 0)
            for name, total in totals.items()
        }

    def flatten(self, values: Mapping[str, Tensor]) -> Tensor:
        """One vector from a tensor for each weight."""
        return torch.cat([values[name].flatten() for name in self.shapes])

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """The inverse of `flatten`."""
        pieces = vector.split([prod(shape) for shape in self.shapes.values()])
        return {n: p.view(s) for (n, s), p in zip(self.shapes.items(), pieces, strict=True)}

    @property
    def structure(self) -> "type[Term]":
        """Its class, or that of the term that it stands for."""
        return type(self)

    @property
    def _first(self) -> str:
        return next(iter(self.shapes))

    def _fields(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "shapes"}
