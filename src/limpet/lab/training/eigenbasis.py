"""Steps in the eigenbases of Kronecker factors, where the penalty's curvature is diagonal.

Adam scales each coordinate alone. A weight's own axes mix the few directions that old tasks use
with the many that they leave free, so the stiff ones slow down all the rest. See George et al.,
"Fast approximate natural gradient descent in a Kronecker-factored eigenbasis", 2018.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from limpet.extend import Kronecker, Term
from limpet.lab.settings import Settings
from limpet.lab.training.optimizers import OPTIMIZERS, gradient_of


class EigenbasisLayer:
    """A layer's step as `L Z Rᵀ`, with the eigenvectors of G in L and those of A in R."""

    def __init__(self, terms: Sequence[Kronecker], parameters: Mapping[str, Tensor]) -> None:
        self._term = terms[0]
        self._weights = {name: parameters[name] for name in terms[0].shapes}
        self._left, self._right, sizes = Kronecker.eigenbases(terms)
        self.coordinates = sizes.new_zeros(sizes.shape)

    def take_gradients(self) -> None:
        gradients = {name: gradient_of(weight) for name, weight in self._weights.items()}
        matrix = self._term.to_matrix(gradients).to(self._left)
        self.coordinates.grad = self._left.mT.bmm(matrix).bmm(self._right)

    def move_weights(self) -> None:
        step = self._left.bmm(self.coordinates).bmm(self._right.mT)
        self.coordinates.zero_()
        for name, part in self._term.from_matrix(step).items():
            self._weights[name].add_(part).grad = None


class EigenbasisOptimizer:
    """The run's optimizer, on the factored layers' coordinates and on the other weights as such."""

    def __init__(
        self, parameters: Mapping[str, Tensor], terms: Iterable[Term], settings: Settings
    ) -> None:
        by_layer: dict[tuple[str, ...], list[Kronecker]] = {}
        for term in terms:
            if isinstance(term, Kronecker) and term.shapes.keys() <= parameters.keys():
                by_layer.setdefault(tuple(term.shapes), []).append(term)
        self._layers = [EigenbasisLayer(each, parameters) for each in by_layer.values()]
        factored = {name for names in by_layer for name in names}
        moved = [weight for name, weight in parameters.items() if name not in factored]
        moved += [layer.coordinates for layer in self._layers]
        self._inner = OPTIMIZERS[settings.optimizer](moved, replace(settings, weight_decay=0))
        self._weights, self._decay = list(parameters.values()), settings.weight_decay

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for weight in self._weights if self._decay else ():
            weight.grad = gradient_of(weight).add_(weight, alpha=self._decay)
        for layer in self._layers:
            layer.take_gradients()
        self._inner.step(lr)
        for layer in self._layers:
            layer.move_weights()

    def state(self) -> list[Tensor]:
        return self._inner.state()

    def as_torch(self) -> torch.optim.Optimizer:
        return self._inner.as_torch()
