"""The base class of every structure of curvature, and the registry of their tags."""

from dataclasses import dataclass
from inspect import get_annotations
from typing import Any, ClassVar, Self

from limpet.errors import ExtensionError
from limpet.terms.defaults import Accumulation, Fitting, Inverses, Products, Storage

TAGS: dict[str, type["Term"]] = {}
"""Every structure that has been defined. A file can name only these, and causes no import."""


@dataclass(frozen=True, eq=False)
class Term(Products, Accumulation, Fitting, Storage, Inverses):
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

    tag: ClassVar[str]
    """The structure's name in saved files. By default, that of the class."""

    def __init_subclass__(cls) -> None:
        cls.tag = vars(cls).get("tag", cls.__name__)
        known = TAGS.get(cls.tag, cls)
        is_builtin = known.__module__.startswith("limpet.") and known.__module__ != cls.__module__
        if is_builtin or known.__name__ != cls.__name__:  # a notebook may define its class again
            raise ExtensionError(
                f"The tag {cls.tag!r} of {cls.__name__} belongs to {known.__module__}."
                f"{known.__name__}, and saved files could not tell them apart. Set another `tag`."
            )
        TAGS[cls.tag] = cls

    def __new__(cls, *fields: Any, **named_fields: Any) -> Self:
        if "__dataclass_fields__" not in vars(cls) and get_annotations(cls):
            raise ExtensionError(f"{cls.__name__} needs `@dataclass(frozen=True, eq=False)`.")
        return super().__new__(cls)

    @property
    def structure(self) -> "type[Term]":
        """Its class, or that of the term that it wraps."""
        return type(self)
