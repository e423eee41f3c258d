"""Backward passes that leave `.grad` alone, use little memory, and do not underflow in float16."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from limpet.gradients.graph import Node
from limpet.gradients.routes import Use
from limpet.support.precision import widen

Deltas = dict[Node, Tensor]
"""The gradient at the output of each site's node: dense, and at least float32."""


class Reducer(Protocol):
    """Turns the δ of a few uses into sums, pass after pass."""

    @property
    def uses(self) -> Sequence[Use]: ...

    def add(self, deltas: Deltas) -> None:
        """Take one pass's δ. A node that the pass has not reached is missing."""

    def finish(self) -> None: ...


def _scaled(vector: Tensor, outputs: Tensor, rescale: bool) -> tuple[Tensor, Tensor | None]:
    if not rescale:
        return vector.to(outputs.dtype), None
    largest = vector.abs().max().clamp_min(torch.finfo(vector.dtype).tiny)
    scale = largest.log2().ceil().exp2()
    return (vector / scale).to(outputs.dtype), scale


def _unscaled(gradient: Tensor, scale: Tensor | None) -> Tensor:
    gradient = widen(gradient.to_dense())
    return gradient if scale is None else gradient * scale.to(gradient.device)


def send_to_parameters(
    outputs: Tensor,
    vector: Tensor,
    parameters: Mapping[str, Tensor],
    receive: Callable[[str, Tensor], None],
    *,
    rescale: bool,
    through: Iterable[Node] = (),
    read_grad: bool = False,
) -> None:
    """Call `receive` with each gradient of `(vector * outputs).sum()` once complete, and free it.

    The nodes in `through` run even if no parameter lies below them. With `read_grad`, what they
    leave in `.grad` is taken out and added.
    """
    vector, scale = _scaled(vector, outputs, rescale)
    edges = [GradientEdge(*e) for node in through for e in node.next_functions if e[0] is not None]
    this_pass: list[int] = []

    def begin(_: Tensor) -> None:
        this_pass.append(torch._C._current_graph_task_id())

    def hook(name: str, gradient: Tensor | None) -> Tensor | None:
        # A custom backward may ask for this parameter's gradient in a pass of its own.
        if read_grad or gradient is None or this_pass[0] != torch._C._current_graph_task_id():
            return None
        receive(name, _unscaled(gradient, scale))
        return None if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

    with ExitStack() as stack, torch.autograd.set_multithreading_enabled(False):
        stack.enter_context(outputs.register_hook(begin))
        for name, parameter in parameters.items():
            stack.enter_context(parameter.register_hook(partial(hook, name)))
        targets: list[Any] = [*parameters.values(), *edges]
        found = torch.autograd.grad(outputs, targets, vector, retain_graph=True, allow_unused=True)
    for (name, parameter), returned in zip(parameters.items(), found, strict=False):
        if read_grad and (parts := [g for g in (returned, parameter.grad) if g is not None]):
            parameter.grad = None
            receive(name, torch.stack([_unscaled(part.detach(), scale) for part in parts]).sum(0))


class Stream:
    """Gives each reducer its δ in the middle of the backward pass, as soon as they are all there.

    So δ is read while it is in the cache, and memory is no higher than in training: under
    activation checkpointing, one segment's inputs.
    """

    def __init__(self, outputs: Tensor, reducers: Iterable[Reducer], *, rescale: bool) -> None:
        self._outputs = outputs
        self._rescale = rescale
        self._readers: dict[Node, list[_Reader]] = {}
        self._all = [_Reader(reducer) for reducer in reducers]
        for reader in self._all:
            for node in reader.nodes:
                self._readers.setdefault(node, []).append(reader)

    def send(self, vector: Tensor, *, last: bool) -> None:
        """One pass, which computes no weight's gradient. After the `last`, the reducers finish."""
        if self._readers:
            vector, scale = _scaled(vector, self._outputs, self._rescale)
            edges = [GradientEdge(node, 0) for node in self._readers]
            with self.listening(last=last, scale=scale):
                torch.autograd.backward(self._outputs, vector, retain_graph=True, inputs=edges)

    @contextmanager
    def listening(self, *, last: bool, scale: Tensor | None = None) -> Iterator[None]:
        """Feed the reducers from a backward pass that the caller runs."""

        def arrive(node: Node, gradients: tuple[Tensor | None, ...]) -> None:
            if gradients[0] is not None:
                delta = _unscaled(gradients[0], scale)
                for reader in self._readers[node]:
                    reader.take(node, delta, last)

        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for node in self._readers:
                stack.enter_context(node.register_prehook(partial(arrive, node)))
            yield
            for reader in self._all:
                reader.end_pass(last)


class _Reader:
    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer
        self.nodes: dict[Node, list[Use]] = {}
        for use in reducer.uses:
            self.nodes.setdefault(use.site.node, []).append(use)
        # The chain rule through steps calls their nodes, which a running pass does not allow.
        self._waits = not all(use.rearranged for use in reducer.uses)
        self._deltas: Deltas = {}
        self._reduced = False

    def take(self, node: Node, delta: Tensor, last: bool) -> None:
        self._deltas[node] = delta
        if len(self._deltas) == len(self.nodes) and not self._waits:
            self._reduce(last)
            self._reduced = True
        else:
            for use in self.nodes[node]:
                _ = use.site.inputs  # later, a checkpoint would have to compute them once more

    def end_pass(self, last: bool) -> None:
        if not self._reduced:
            self._reduce(last)
        self._reduced = False

    def _reduce(self, last: bool) -> None:
        deltas, self._deltas = self._deltas, {}
        if deltas:
            self._reducer.add(deltas)
        if last:
            self._reducer.finish()
        for use in self._reducer.uses:
            use.site.release(needed_again=not last)
