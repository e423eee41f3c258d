"""Checking that the backward of a custom function can itself be differentiated.

One that works without a graph, or from values that its forward saved without one, gives autograd
no error: its second derivative is just missing. So each function is run by itself on arguments that
the model gave it, and the derivative of its backward is compared with finite differences.
"""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from limpet.gradients.graph import Graph
from limpet.support.modes import forked_rng
from limpet.support.precision import widen

_MOST_CALLS = 4
_DRAWS = 3
# Four differences in a row that are this close to their mean have no kink or jump between them.
_SMOOTH = 0.1


class Call:
    """A function and its arguments. Those at `varied` depend on a parameter that is measured."""

    def __init__(self, function: Any, arguments: tuple[Any, ...], varied: list[int]) -> None:
        self.function = function
        self._arguments = [a.detach().clone() if isinstance(a, Tensor) else a for a in arguments]
        self._needs_gradient = [isinstance(a, Tensor) and a.requires_grad for a in arguments]
        self._varied = varied
        self._generator = torch.Generator().manual_seed(0)
        is_half = any(self._arguments[place].itemsize < 4 for place in varied)
        self._step, self._tolerance = (1 / 16, 0.25) if is_half else (1e-3, 0.02)

    def has_second_derivative(self) -> bool:
        """With respect to its inputs, and to the gradients that it is given."""
        inputs = [self._arguments[place] for place in self._varied]
        deltas = [self._noise(output) for output in self._outputs(_leaves(inputs))]
        return not deltas or (
            self._agrees(lambda moved: self._backward(moved, deltas), inputs)
            and self._agrees(lambda moved: self._backward(_leaves(inputs), moved), deltas)
        )

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, device="cpu").to(like)

    def _outputs(self, inputs: list[Tensor]) -> list[Tensor]:
        arguments = [
            a.clone().requires_grad_(needed).clone() if isinstance(a, Tensor) else a
            for a, needed in zip(self._arguments, self._needs_gradient, strict=True)
        ]
        for place, values in zip(self._varied, inputs, strict=True):
            arguments[place] = values.clone()
        with forked_rng({t.device for t in inputs}):
            results = self.function.apply(*arguments)
        results = results if isinstance(results, tuple) else (results,)
        return [r for r in results if isinstance(r, Tensor) and r.requires_grad]

    def _backward(self, inputs: list[Tensor], deltas: list[Tensor]) -> tuple[Tensor, ...]:
        copies = [delta.clone() for delta in deltas]
        outputs = self._outputs(inputs)
        return torch.autograd.grad(
            outputs, inputs, copies, create_graph=True, materialize_grads=True
        )

    def _agrees(
        self, backward: Callable[[list[Tensor]], tuple[Tensor, ...]], point: list[Tensor]
    ) -> bool:
        steps = [self._noise(p) * self._step * (float(p.abs().mean()) or 1) for p in point]
        along = [
            [
                widen(result.detach().to_dense())
                for result in backward(
                    _leaves([p + n * s for p, s in zip(point, steps, strict=True)])
                )
            ]
            for n in range(-2, 3)
        ]
        leaves = _leaves(point)
        for result, values in zip(backward(leaves), zip(*along, strict=True), strict=True):
            change = _smooth_change(torch.stack(values), torch.finfo(result.dtype).eps)
            for _ in range(_DRAWS if change.any() else 0):
                signs = self._noise(change).sign() * (change != 0)
                claimed = 0.0
                if result.requires_grad:
                    slopes = torch.autograd.grad(
                        result.to_dense(),
                        leaves,
                        signs.to(result.dtype),
                        retain_graph=True,
                        materialize_grads=True,
                    )
                    claimed = sum(
                        float((widen(a) * b).sum()) for a, b in zip(slopes, steps, strict=True)
                    )
                gap = abs(claimed - float((signs * change).sum()))
                if gap > self._tolerance * float(change.norm()):
                    return False
        return True


def _leaves(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().requires_grad_() for tensor in tensors]


def _smooth_change(values: Tensor, resolution: float) -> Tensor:
    """Over one step, from values at five points. Zero wherever differences cannot be trusted."""
    differences = values.diff(dim=0)
    change = differences.mean(0)
    moves = change.abs() > 4 * resolution * values.abs().amax(0)
    smooth = moves & ((differences - change).abs().amax(0) <= _SMOOTH * change.abs())
    # Among many jumps, as from rounding, a few look smooth by chance.
    return change.where(smooth & (4 * smooth.sum() >= moves.sum()), 0)


@contextmanager
def recording(functions: Collection[Any], measured: set[Tensor]) -> Iterator[list[Call]]:
    """A few calls of each function, one for each form of its arguments."""
    calls: list[Call] = []
    forms: set[Hashable] = set()

    def note(function: Any, arguments: tuple[Any, ...]) -> None:
        form = (
            function,
            repr([(a.shape, a.requires_grad) if isinstance(a, Tensor) else a for a in arguments]),
        )
        if form in forms or sum(call.function is function for call in calls) == _MOST_CALLS:
            return
        varied = [
            place
            for place, a in enumerate(arguments)
            if isinstance(a, Tensor) and not measured.isdisjoint([a, *Graph(a).leaves])
        ]
        if varied:
            forms.add(form)
            calls.append(Call(function, arguments, varied))

    def recorded(function: Any) -> Callable[..., Any]:
        forward = function.forward
        takes_context = function.setup_context is torch.autograd.Function.setup_context

        @wraps(forward)
        def run(*arguments: Any) -> Any:
            note(function, arguments[takes_context:])
            return forward(*arguments)

        return run

    with ExitStack() as stack:
        for function, forward in [(function, recorded(function)) for function in functions]:
            stack.enter_context(patch.object(function, "forward", staticmethod(forward)))
        yield calls
