"""Testing every method of a term against the matrix that its `multiply` stands for."""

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
    to 256 weights is tested as a whole matrix, and a larger one on 256 of them.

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
    with _blaming(term, "check"):
        term.check()
    before = {key: tensor.clone() for key, tensor in term.encode()[1].items()}
    for method, check in _CHECKS.items():
        with _blaming(term, method):
            check(_Trial(term))
            untouched = all(torch.equal(term.encode()[1][key], old) for key, old in before.items())
            _require(untouched, "it wrote to the term's own tensors")


@contextmanager
def _blaming(term: Term, method: str) -> Iterator[None]:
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


class _Trial:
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


def _multiply(trial: _Trial) -> None:
    other = trial.random(trial.size)
    mixed = trial.times(trial.term, trial.vector - 2 * other)
    _require_close(mixed, trial.product - 2 * trial.times(trial.term, other), "it is not linear")
    matrix = trial.minor()[1].double()
    _require_close(matrix.T, matrix, "it is not symmetric")
    values = torch.linalg.eigvalsh(matrix)
    _require(values[0] >= -_TOLERANCE * values[-1], f"it has the eigenvalue {values[0]:.3g}")
    with torch.enable_grad():
        leaf = trial.vector.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(trial.times(trial.term, leaf), leaf, trial.vector)
    _require_close(gradient, trial.product, "autograd does not follow it")


def _diagonal(trial: _Trial) -> None:
    places, matrix = trial.minor()
    found = trial.term.flatten(trial.term.diagonal())[places]
    _require_close(found, matrix.diagonal(), "it is not the diagonal of what `multiply` applies")


def _scaled(trial: _Trial) -> None:
    trial.require_form([trial.term.scaled(3.0)], 3.0, "`scaled(3)` is not three times the term")


def _decayed(trial: _Trial) -> None:
    trial.require_form([trial.term.decayed(0.5)], 0.5, "`decayed(0.5)` is not half the term")


def _add_product(trial: _Trial) -> None:
    term, changes, totals = trial.term, trial.change, dict[str, Tensor]()
    term.add_product(changes, 2.0, totals)
    started = dict(totals)
    term.add_product(changes, 3.0, totals)
    _require_close(
        term.flatten(started), 5 * trial.product, "it does not add `weight · C Δ` in place"
    )
    _require(torch.equal(term.flatten(changes), trial.vector), "it wrote to the changes")


def _add_products(trial: _Trial) -> None:
    term, totals = trial.term, dict[str, Tensor]()
    term.add_products([term, term.scaled(2.0)], trial.change, 2.0, totals)
    _require_close(term.flatten(totals), 6 * trial.product, "it is not the sum of `add_product`")


def _multiply_thin(trial: _Trial) -> None:
    term = trial.term
    changes: dict[str, Change] = {
        name: Thin(trial.random(shape[0], 2), trial.random(2, prod(shape[1:])), shape)
        if len(shape) > 1
        else trial.random(*shape)
        for name, shape in term.shapes.items()
    }
    right = trial.times(term, term.flatten({n: dense(change) for n, change in changes.items()}))
    found = term.flatten({n: dense(part) for n, part in term.multiply_thin(changes).items()})
    _require_close(found, right, "it differs from `multiply` on the same change")


def _absorb(trial: _Trial) -> None:
    if (both := trial.term.absorb(trial.term.scaled(2.0))) is not None:
        trial.require_form([both], 3.0, "a term and its double do not add up to its triple")


def _beside(trial: _Trial) -> None:
    trial.require_form([*trial.term.beside(trial.term.scaled(2.0))], 3.0, "it changes their sum")


def _fitted(trial: _Trial) -> None:
    term, change = trial.term, trial.change
    trial.require_form([term.fitted(change)], 1.0, "it changes a term that fits already")
    grown = {
        name: pad_to(values, (len(values) + 1, *values.shape[1:])) if values.ndim else values
        for name, values in change.items()
    }
    with suppress(MismatchError):
        products = term.fitted(grown).multiply(grown)
        old = term.flatten({name: products[name][corner(s)] for name, s in term.shapes.items()})
        _require_close(old, trial.product, "it no longer holds the old part of a grown weight")


def _renamed(trial: _Trial) -> None:
    names = {name: f"other.{name}" for name in trial.term.shapes}
    renamed = trial.term.renamed(names)
    _require(list(renamed.shapes) == list(names.values()), "its names are not the new ones")
    trial.require_form([renamed], 1.0, "it changes the form")


def _without(trial: _Trial) -> None:
    term, change = trial.term, trial.change
    *kept, last = term.shapes
    if kept:
        with suppress(UnsupportedError):
            rest = term.without([last])
            right = rest.flatten(term.multiply(change | {last: torch.zeros_like(change[last])}))
            found = trial.times(rest, rest.flatten(change))
            _require_close(found, right, "it is not the form on the other weights")


def _encode(trial: _Trial) -> None:
    term = trial.term
    values, tensors = term.encode()
    stored = load(save({key: tensor.contiguous().clone() for key, tensor in tensors.items()}))
    again = type(term).decode(dict(term.shapes), json.loads(json.dumps(values)), stored)
    trial.require_form([again.fitted(trial.change)], 1.0, "`decode` gives another form back")


def _preconditioner(trial: _Trial) -> None:
    term, gradients = trial.term, trial.change
    with suppress(UnsupportedError):
        type(term).preconditioner([term])(gradients, dict.fromkeys(term.shapes, 1.0))
        turned = term.flatten(gradients)
        _require(0 <= turned @ trial.vector < torch.inf, "it turns a gradient uphill")


def _shrunk(trial: _Trial) -> None:
    trial.require_form([trial.term.shrunk(0.0)], 1.0, "`shrunk(0)` changes the form")
    trial.term.shrunk(0.75).check()


def _solver(trial: _Trial) -> None:
    term = trial.term
    solve = type(term).solver(
        [term, term], float(trial.product.norm() / trial.vector.norm()) + 1e-8
    )
    alignment = term.flatten(solve(trial.change)) @ trial.vector
    _require(0 < alignment < torch.inf, "it is not positive definite")


_CHECKS: dict[str, Callable[[_Trial], None]] = {
    check.__name__.lstrip("_"): check
    for check in (
        *(_multiply, _diagonal, _scaled, _decayed, _add_product, _add_products, _multiply_thin),
        *(_absorb, _beside, _fitted, _renamed, _without, _encode, _preconditioner, _shrunk),
        _solver,
    )
}
