"""Testing every method of a term against the matrix that its `multiply` applies."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from math import prod

import torch
from safetensors.torch import load, save
from torch import Tensor

from limpet.errors import BadTypeError, ExtensionError, MismatchError, UnsupportedError
from limpet.support.tensors import corner, pad_to
from limpet.terms import Term
from limpet.weights.changes import Change, Thin, dense

_MOST_ENTRIES = 256
_TOLERANCE = 1e-3


def check_term(term: Term) -> None:
    """Raise an `ExtensionError` that names the method, if a term breaks its contract.

    `multiply` must be linear, symmetric, positive semidefinite and differentiable. Every other
    method is compared with it, and none may write to the term or to what it is given. A term of up
    to 256 weights is tested as a full matrix, and a larger one on 256 of them.

    Example:
        >>> from limpet.extend import Diagonal, check_term
        >>> check_term(Diagonal.of("weight", torch.tensor([1.0, 2.0])))
    """
    if not isinstance(term, Term):
        raise BadTypeError(f"`check_term` takes an instance of a Term, but got {term!r}.")
    for name in vars(type(term)).keys() - set(dir(Term)):
        public = not name.startswith("_") and callable(getattr(term, name))
        if public and (meant := get_close_matches(name, _CHECKS, 1, 0.85)):
            raise ExtensionError(
                f"`{type(term).__name__}.{name}` is never called. Did you mean `{meant[0]}`? If it "
                "is a method of your own, give it a name that is less alike."
            )
    with _attributed_to(term, "check"):
        term.check()
    before = {key: tensor.clone() for key, tensor in term.encode()[1].items()}
    for method, check in _CHECKS.items():
        with _attributed_to(term, method):
            check(_Case(term))
            untouched = all(torch.equal(term.encode()[1][key], old) for key, old in before.items())
            _require(untouched, "it wrote to the term's own tensors")


@contextmanager
def _attributed_to(term: Term, method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, ExtensionError) else f"it raised {error!r}"
        raise ExtensionError(
            f"`{type(term).__name__}.{method}` breaks the contract of a Term: {cause}"
        ) from error


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ExtensionError(problem)


def _require_close(found: Tensor, right: Tensor, problem: str) -> None:
    _require(torch.dist(found.to(right), right) <= _TOLERANCE * right.norm(), problem)


class _Case:
    """A term, a random change, and their product."""

    def __init__(self, term: Term) -> None:
        self.term = term
        self._like = next(iter(term.diagonal().values()))
        self._generator = torch.Generator().manual_seed(0)
        self.size = sum(map(prod, term.shapes.values()))
        self.vector = self.random(self.size)
        self.product = self.times(term, self.vector)

    @property
    def change(self) -> dict[str, Tensor]:
        return self.term.unflatten(self.vector.clone())

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self._like)

    def times(self, term: Term, vector: Tensor) -> Tensor:
        given = vector.clone()
        product = term.multiply(term.unflatten(given))
        found = {name: tuple(values.shape) for name, values in product.items()}
        _require(found == term.shapes, f"its products have the shapes {found}, not {term.shapes}")
        _require(torch.equal(given, vector), "it wrote to the changes")
        return term.flatten(product)

    def require_form(self, terms: list[Term], factor: float, problem: str) -> None:
        for term in terms:
            term.check()
        total = torch.stack([self.times(term, self.vector) for term in terms]).sum(0)
        _require_close(total, factor * self.product, problem)

    def minor(self) -> tuple[Tensor, Tensor]:
        """Some entries' places, and the part of C between them."""
        places = torch.randperm(self.size, generator=self._generator, device="cpu")[:_MOST_ENTRIES]
        units = (
            torch.zeros_like(self.vector).index_fill_(0, p.to(self._like.device), 1) for p in places
        )
        return places, torch.stack([self.times(self.term, unit)[places] for unit in units]).cpu()


def _multiply(case: _Case) -> None:
    other = case.random(case.size)
    mixed = case.times(case.term, case.vector - 2 * other)
    _require_close(mixed, case.product - 2 * case.times(case.term, other), "it is not linear")
    matrix = case.minor()[1].double()
    _require_close(matrix.T, matrix, "it is not symmetric")
    values = torch.linalg.eigvalsh(matrix)
    _require(values[0] >= -_TOLERANCE * values[-1], f"it has the eigenvalue {values[0]:.3g}")
    with torch.enable_grad():
        leaf = case.vector.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(case.times(case.term, leaf), leaf, case.vector)
    _require_close(gradient, case.product, "it is not differentiable")


def _diagonal(case: _Case) -> None:
    places, matrix = case.minor()
    found = case.term.flatten(case.term.diagonal())[places]
    _require_close(found, matrix.diagonal(), "it is not the diagonal of what `multiply` applies")


def _scaled(case: _Case) -> None:
    case.require_form([case.term.scaled(3.0)], 3.0, "`scaled(3)` is not three times the term")


def _decayed(case: _Case) -> None:
    case.require_form([case.term.decayed(0.5)], 0.5, "`decayed(0.5)` is not half the term")


def _add_product(case: _Case) -> None:
    term, changes, totals = case.term, case.change, dict[str, Tensor]()
    term.add_product(changes, 2.0, totals)
    started = dict(totals)
    term.add_product(changes, 3.0, totals)
    _require_close(
        term.flatten(started), 5 * case.product, "it does not add `weight · C Δ` in place"
    )
    _require(torch.equal(term.flatten(changes), case.vector), "it wrote to the changes")


def _add_products(case: _Case) -> None:
    term, totals = case.term, dict[str, Tensor]()
    term.add_products([term, term.scaled(2.0)], case.change, 2.0, totals)
    _require_close(term.flatten(totals), 6 * case.product, "it is not the sum of `add_product`")


def _multiply_thin(case: _Case) -> None:
    term = case.term
    changes: dict[str, Change] = {
        name: Thin(case.random(shape[0], 2), case.random(2, prod(shape[1:])), shape)
        if len(shape) > 1
        else case.random(*shape)
        for name, shape in term.shapes.items()
    }
    right = case.times(term, term.flatten({n: dense(change) for n, change in changes.items()}))
    found = term.flatten({n: dense(part) for n, part in term.multiply_thin(changes).items()})
    _require_close(found, right, "it differs from `multiply` on the same change")


def _absorb(case: _Case) -> None:
    if (both := case.term.absorb(case.term.scaled(2.0))) is not None:
        case.require_form([both], 3.0, "a term and its double do not add up to its triple")


def _beside(case: _Case) -> None:
    case.require_form([*case.term.beside(case.term.scaled(2.0))], 3.0, "it changes their sum")


def _fitted(case: _Case) -> None:
    term, change = case.term, case.change
    case.require_form([term.fitted(change)], 1.0, "it changes a term that fits already")
    grown = {
        name: pad_to(values, (len(values) + 1, *values.shape[1:])) if values.ndim else values
        for name, values in change.items()
    }
    with suppress(MismatchError):
        products = term.fitted(grown).multiply(grown)
        old = term.flatten({name: products[name][corner(s)] for name, s in term.shapes.items()})
        _require_close(old, case.product, "it no longer holds the old part of a grown weight")


def _renamed(case: _Case) -> None:
    names = {name: f"other.{name}" for name in case.term.shapes}
    renamed = case.term.renamed(names)
    _require(list(renamed.shapes) == list(names.values()), "its names are not the new ones")
    case.require_form([renamed], 1.0, "it changes the form")


def _without(case: _Case) -> None:
    term, change = case.term, case.change
    *kept, last = term.shapes
    if kept:
        with suppress(UnsupportedError):
            rest = term.without([last])
            right = rest.flatten(term.multiply(change | {last: torch.zeros_like(change[last])}))
            found = case.times(rest, rest.flatten(change))
            _require_close(found, right, "it is not the form on the other weights")


def _encode(case: _Case) -> None:
    term = case.term
    values, tensors = term.encode()
    stored = load(save({key: tensor.contiguous().clone() for key, tensor in tensors.items()}))
    again = type(term).decode(dict(term.shapes), json.loads(json.dumps(values)), stored)
    case.require_form([again.fitted(case.change)], 1.0, "`decode` gives another form back")


def _preconditioner(case: _Case) -> None:
    term, gradients = case.term, case.change
    with suppress(UnsupportedError):
        type(term).preconditioner([term])(gradients, dict.fromkeys(term.shapes, 1.0))
        result = term.flatten(gradients)
        _require(0 <= result @ case.vector < torch.inf, "it gives no descent direction")


def _shrunk(case: _Case) -> None:
    case.require_form([case.term.shrunk(0.0)], 1.0, "`shrunk(0)` changes the form")
    case.term.shrunk(0.75).check()


def _solver(case: _Case) -> None:
    term = case.term
    solve = type(term).solver([term, term], float(case.product.norm() / case.vector.norm()) + 1e-8)
    alignment = term.flatten(solve(case.change)) @ case.vector
    _require(0 < alignment < torch.inf, "it is not positive definite")


_CHECKS: dict[str, Callable[[_Case], None]] = {
    check.__name__.lstrip("_"): check
    for check in (
        *(_multiply, _diagonal, _scaled, _decayed, _add_product, _add_products, _multiply_thin),
        *(_absorb, _beside, _fitted, _renamed, _without, _encode, _preconditioner, _shrunk),
        _solver,
    )
}
