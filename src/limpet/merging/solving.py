"""One layer's merge: a linear system in the experts' terms, solved by conjugate gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import fsum, prod

import torch
from torch import Tensor

from limpet.errors import NotConvergedError
from limpet.merging.experts import change_of
from limpet.penalty.held import TermGroup
from limpet.terms import Term
from limpet.terms.defaults import Solve
from limpet.weights.changes import inner

MOST_ITERATIONS = 2000
# Of the preconditioned residual, relative to its start.
_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-11}

Weights = dict[str, Tensor]
Layer = list[tuple[float, TermGroup]]
"""The experts' terms and anchors on some weights, each with its expert's weight."""


def by_layer(everything: Layer) -> list[Layer]:
    """The connected components of the weights, where a term connects all of its own."""
    linked: dict[str, frozenset[str]] = {}
    for _, held in everything:
        names = frozenset(held.names).union(*(linked.get(name, ()) for name in held.names))
        linked |= dict.fromkeys(names, names)
    layers: dict[frozenset[str], Layer] = {}
    for share, held in everything:
        layers.setdefault(linked[held.names[0]], []).append((share, held))
    return list(layers.values())


def merged_change(
    layer: Layer, base: Mapping[str, Tensor], damping: float, shrink: float
) -> Weights:
    """The x of `(Σ C_t + damping · c̄) x = Σ C_t (W_t − W₀)`, or nothing where c̄ is zero."""
    layer = [(share, held.fitted(base)) for share, held in layer]
    shapes = {name: shape for _, held in layer for name, shape in held.terms[0].shapes.items()}
    trace = fsum(share * _trace(term) for share, held in layer for term in held.terms)
    if not trace:
        return {}
    # With c̄ = 1, no curvature is so small that its products underflow.
    unit = sum(map(prod, shapes.values())) / trace
    terms: list[Term] = []
    rhs: Weights = {}
    for share, held in layer:
        changes = {name: change_of(base[name], anchor) for name, anchor in held.anchors.items()}
        for term in held.terms:
            terms.append(term.shrunk(shrink).scaled(share * unit))
            terms[-1].add_product(changes, 1.0, rhs)

    def multiply(values: Mapping[str, Tensor]) -> Weights:
        totals = {name: damping * each for name, each in values.items()}
        for term in terms:
            term.add_product(values, 1.0, totals)
        return totals

    return _conjugate_gradients(multiply, _preconditioner(terms, damping), rhs)


def _trace(term: Term) -> float:
    return fsum(float(values.sum()) for values in term.diagonal().values())


def _preconditioner(terms: Sequence[Term], damping: float) -> Solve:
    """Each weight is solved by its structure of largest trace. The others count as damping."""
    groups: dict[tuple[type[Term], tuple[str, ...]], list[Term]] = {}
    for term in terms:
        groups.setdefault((type(term), tuple(term.shapes)), []).append(term)
    if len(groups) == 1:
        return type(terms[0]).solver(terms, damping)
    traces = {key: fsum(map(_trace, group)) for key, group in groups.items()}
    solvers, covered = [], set[str]()
    for key in sorted(groups, key=traces.__getitem__, reverse=True):
        structure, names = key
        if not covered.issuperset(names):
            others = fsum(t for k, t in traces.items() if k != key and set(k[1]) & set(names))
            size = sum(map(prod, groups[key][0].shapes.values()))
            solve = structure.solver(groups[key], damping + others / size)
            solvers.append((solve, set(names) - covered))
            covered.update(names)
    return lambda b: {n: x for solve, own in solvers for n, x in _restricted(own, solve, b)}


def _restricted(
    names: set[str], solve: Solve, b: Mapping[str, Tensor]
) -> Iterable[tuple[str, Tensor]]:
    """A diagonal block of a positive definite matrix is positive definite."""
    solved = solve({name: v if name in names else torch.zeros_like(v) for name, v in b.items()})
    return ((name, values) for name, values in solved.items() if name in names)


def _conjugate_gradients(
    multiply: Callable[[Weights], Weights], precondition: Solve, b: Weights
) -> Weights:
    residual, direction = b, precondition(b)
    solution = {name: torch.zeros_like(values) for name, values in b.items()}
    size = first = _dot(residual, direction)
    tolerance = max(_TOLERANCE[values.dtype] for values in b.values())
    for _ in range(MOST_ITERATIONS):
        if abs(size) <= tolerance**2 * first < torch.inf:
            # Rounding can take the running residual far from the true one.
            residual = _added(b, -1, multiply(solution))
            if _dot(residual, precondition(residual)) <= tolerance * first:
                return solution
            break
        product = multiply(direction)
        if not (size > 0 and (curvature := _dot(direction, product)) > 0):
            break
        solution = _added(solution, size / curvature, direction)
        residual = _added(residual, -size / curvature, product)
        preconditioned, previous = precondition(residual), size
        size = _dot(residual, preconditioned)
        direction = _added(preconditioned, size / previous, direction)
    raise NotConvergedError(
        f"The merge of {next(iter(b))!r} did not converge, for the experts' curvature there is "
        "singular or nearly so. Raise `damping` or `shrink`."
    )


def _dot(first: Weights, second: Weights) -> float:
    return sum(float(inner(values, second[name])) for name, values in first.items())


def _added(first: Weights, scale: float, second: Weights) -> Weights:
    return {name: values.add(second[name], alpha=scale) for name, values in first.items()}
