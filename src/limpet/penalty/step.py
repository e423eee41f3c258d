"""What a training step computes from a state: the penalty's value and gradient, in closed form."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from limpet.penalty.held import TermGroup
from limpet.penalty.layer_stacks import LayerStack, stack_layers
from limpet.penalty.state import State
from limpet.support.precision import autocast_off, wide_dtype
from limpet.weights.adapters import Adapted, Adapter, factor_gradients
from limpet.weights.changes import Change, inner

Products = Iterator[tuple[str, Change, Change]]
"""Names, each with its change Δ and a part of `C Δ`. The next may overwrite them."""
Forms = list[tuple[str, Tensor]]
"""Scalars, each with the name of its weight."""
Gradients = dict[Tensor, Tensor]


class Step:
    """`½ Δᵀ C Δ` on a model's parameters, with a scratch buffer that avoids allocations."""

    def __init__(
        self, state: State, parameters: Mapping[str, Tensor], weights: Mapping[str, Tensor]
    ) -> None:
        self._held = state.held
        self._parameters = parameters
        self._weights = weights
        self._devices = {weight.device.type for weight in weights.values()}
        self._offsets = [(held.names[0], held.offset) for held in state.held if held.offset]

    def add_to_grads(self, strength: float, adapted: Adapted) -> None:
        """`.grad += strength · C Δ`."""
        stacks, rest = stack_layers(self._held, self._parameters, adapted)
        with torch.no_grad(), autocast_off(self._devices):
            for layers in stacks:
                for factors, gradients in LayerStack(layers, strength).gradients():
                    torch._foreach_add_(list(map(dense_grad, factors)), list(gradients))
            for held in rest:
                parameters = [self._parameters[name] for name in held.anchors]
                grads = {
                    name: dense_grad(p)
                    for name, p in zip(held.anchors, parameters, strict=True)
                    if p.requires_grad and not (adapted and p in adapted)
                }
                if len(grads) == len(parameters):
                    changes = self._dense_changes(held, adapted)
                    held.terms[0].add_products(held.terms, changes, strength, grads)
                elif any(p.requires_grad or adapted.get(p) for p in parameters):
                    for name, _, product in self._products(held, strength, adapted):
                        for leaf, gradient in self._gradients(name, product, adapted):
                            dense_grad(leaf).add_(gradient)

    def forms(self, strength: float, adapted: Adapted, gradients: Gradients | None = None) -> Forms:
        """Summands of `strength · Δᵀ C Δ`. It fills `gradients` with those of half their sum."""
        parts = [(name, strength * offset) for name, offset in self._offsets]
        stacks, rest = stack_layers(self._held, self._parameters, adapted)
        with autocast_off(self._devices):
            for layers in stacks:
                stack = LayerStack(layers, strength)
                parts += zip(stack.names, stack.values(), strict=True)
                if gradients is not None:
                    for factors, values in stack.gradients():
                        accumulate(gradients, zip(factors, values, strict=True))
            for held in rest:
                for name, change, product in self._products(held, strength, adapted):
                    parts.append((name, inner(product, change)))
                    if gradients is not None:
                        accumulate(gradients, self._gradients(name, product, adapted))
        return parts

    def _products(self, held: TermGroup, strength: float, adapted: Adapted) -> Products:
        if adapted and (thin := self._thin_changes(held, adapted)) is not None:
            for term in held.terms:
                for name, product in term.multiply_thin(thin).items():
                    yield name, thin[name], product * strength
            return
        changes = self._dense_changes(held, adapted)
        if torch.is_grad_enabled():
            for term in held.terms:
                for name, product in term.multiply(changes).items():
                    yield name, changes[name], strength * product
        else:
            totals: dict[str, Tensor] = {}
            held.terms[0].add_products(held.terms, changes, strength, totals)
            for name, total in totals.items():
                yield name, changes[name], total

    def _adapters(self, name: str, adapted: Adapted) -> Sequence[Adapter]:
        return adapted.get(self._parameters[name], ()) if adapted else ()

    def _dense_changes(self, held: TermGroup, adapted: Adapted) -> dict[str, Tensor]:
        scratch = {} if torch.is_grad_enabled() else self._scratch[held]
        return {
            name: anchor.change(
                self._weights[name], self._adapters(name, adapted), scratch.get(name)
            )
            for name, anchor in held.anchors.items()
        }

    def _thin_changes(self, held: TermGroup, adapted: Adapted) -> dict[str, Change] | None:
        """None unless only adapters have changed the matrices, and the terms take thin changes."""
        has_adapters = any(self._parameters[name] in adapted for name in held.anchors)
        if not (has_adapters and held.structure.takes_thin):
            return None
        changes: dict[str, Change] = {}
        for name, anchor in held.anchors.items():
            weight, adapters = self._weights[name], self._adapters(name, adapted)
            change = (anchor.thin_change if weight.ndim > 1 else anchor.change)(weight, adapters)
            if change is None:
                return None
            changes[name] = change
        return changes

    def _gradients(
        self, name: str, product: Change, adapted: Adapted
    ) -> Iterator[tuple[Tensor, Tensor]]:
        parameter = self._parameters[name]
        if parameter.requires_grad:
            assert isinstance(product, Tensor)
            yield parameter, product
        for adapter in self._adapters(name, adapted):
            yield from factor_gradients(adapter, product, self._weights[name])

    @cached_property
    def _scratch(self) -> dict[TermGroup, dict[str, Tensor]]:
        """Views of one buffer for the changes of each `TermGroup`, with the weights' strides."""
        places, sizes = [], dict[tuple[torch.device, torch.dtype], int]()
        for held in self._held:
            start = 0
            for name in held.anchors:
                weight = self._weights[name]
                kind = (weight.device, wide_dtype(weight))
                strides = torch.empty_like(weight, device="meta").stride()
                places.append((held, name, kind, (weight.shape, strides, start)))
                start += weight.numel()
                sizes[kind] = max(sizes.get(kind, 0), start)
        views: dict[TermGroup, dict[str, Tensor]] = {held: {} for held in self._held}
        with torch.inference_mode(False):
            buffers = {k: torch.empty(size, device=k[0], dtype=k[1]) for k, size in sizes.items()}
            for held, name, kind, layout in places:
                views[held][name] = buffers[kind].as_strided(*layout)
        return views


def penalty_value(forms: Callable[[Gradients | None], Forms]) -> Tensor:
    """Half the sum of a step's `forms`, as one node of the autograd graph."""

    def total(gradients: Gradients | None = None) -> Tensor:
        parts = [part for _, part in forms(gradients)]
        return torch.stack([part.to(parts[0].device) for part in parts]).sum() / 2

    if not torch.is_grad_enabled():
        return total()
    gradients: Gradients = {}
    with torch.no_grad():
        value = total(gradients)
    return _Value.apply(value, total, list(gradients.values()), *gradients)


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, recompute: Any, gradients: Any, *leaves: Tensor) -> Tensor:
        ctx.recompute, ctx.leaves = recompute, leaves
        ctx.save_for_backward(*leaves, *gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        leaves, gradients = ctx.leaves, ctx.saved_tensors[len(ctx.leaves) :]
        if torch.is_grad_enabled():  # create_graph=True
            gradients = torch.autograd.grad(ctx.recompute(), leaves, upstream, create_graph=True)
        elif not (upstream.is_cpu and upstream.item() == 1):
            gradients = [gradient * upstream.to(gradient.device) for gradient in gradients]
        return None, None, None, *gradients


def accumulate(totals: Gradients, gradients: Iterable[tuple[Tensor, Tensor]]) -> None:
    for leaf, gradient in gradients:
        totals[leaf] = totals[leaf] + gradient if leaf in totals else gradient


def dense_grad(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return parameter.grad
