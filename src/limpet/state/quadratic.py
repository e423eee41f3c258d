"""The penalty's value and gradient in closed form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from limpet.state.kronecker import HeldLayer, layer_matrix
from limpet.state.memory import Memory
from limpet.terms.curvature import split_matrix
from limpet.weights.adapters import Adapted, add_changes, factor_gradients, merged

ValueOf = Callable[[str], Tensor]


class Quadratic:
    """`½ (θ − a)ᵀ C (θ − a)` on a model's parameters, with scratch space to spare allocations."""

    def __init__(self, memory: Memory, parameters: dict[str, Tensor]) -> None:
        self._parameters = parameters
        with torch.inference_mode(False):
            scratch = _scratch_views([held.anchor for held in memory.diagonals.values()])
            self._layers = [_LayerProducts(layer) for layer in memory.layers]
            self._diagonals = [
                (name, parameters[name], held, view)
                for (name, held), view in zip(memory.diagonals.items(), scratch, strict=True)
            ]
        self._offsets = [held.offset / 2 for held in memory.diagonals.values() if held.offset != 0]
        factored = (block.name for layer in memory.layers for block in layer.blocks)
        self.names = list(dict.fromkeys([*memory.diagonals, *factored]))

    def add_to_grads(self, weight: float, adapted: Adapted) -> None:
        """`.grad += weight · C (θ − a)`."""
        with torch.no_grad():
            for _, parameter, held, change in self._diagonals:
                if adapted and parameter in adapted:
                    add_changes(torch.sub(parameter, held.anchor, out=change), adapted[parameter])
                    _add_gradient(parameter, change.mul_(held.curvature), weight, adapted)
                elif parameter.requires_grad:
                    torch.sub(parameter, held.anchor, out=change)
                    _dense_grad(parameter).addcmul_(held.curvature, change, value=weight)
            for layer in self._layers:
                layer.evaluate(self._merged(adapted))
                for name, gradient in layer.gradients.items():
                    _add_gradient(self._parameters[name], gradient, weight, adapted)

    def value(self, weight: float, adapted: Adapted) -> Tensor:
        """`weight` times the quadratic, as one node of the autograd graph."""
        value_of = self._merged(adapted)
        if not torch.is_grad_enabled():
            return self.evaluate(value_of, weight, keep_gradients=False)[0]
        return _Value.apply(self, weight, *map(value_of, self.names))

    def _merged(self, adapted: Adapted) -> ValueOf:
        return lambda name: merged(self._parameters[name], adapted)

    def evaluate(
        self, value_of: ValueOf, weight: float, *, keep_gradients: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        doubled, gradients = [], {}
        for name, _, held, change in self._diagonals:
            torch.sub(value_of(name), held.anchor, out=change)
            zero = held.offset.new_zeros(())
            gradient = torch.addcmul(zero, held.curvature, change, value=weight)
            doubled.append(_inner(gradient, change))
            if keep_gradients:
                gradients[name] = gradient
        for layer in self._layers:
            doubled.append(weight * layer.evaluate(value_of, with_value=True))
            if keep_gradients:
                _add_scaled(gradients, layer.gradients, weight)
        total = _sum(doubled) / 2
        if self._offsets:
            total = total + weight * _sum(self._offsets).to(total.device)
        return total, gradients

    def times(self, vectors: list[Tensor], weight: float) -> list[Tensor]:
        """`weight · C v`, in operations that autograd can follow."""
        named = dict(zip(self.names, vectors, strict=True))
        products = {
            name: weight * held.curvature * named[name] for name, _, held, _ in self._diagonals
        }
        for held_layer in (layer.held for layer in self._layers):
            matrix = layer_matrix(held_layer.blocks, named, held_layer.groups)
            terms = (
                held_layer.output_factors @ matrix.to(held_layer.anchors) @ held_layer.input_factors
            )
            _add_scaled(products, split_matrix(held_layer.blocks, terms.sum(0)), weight)
        return [products[name] for name in self.names]


class _LayerProducts:
    """`Σ G Δ A` for one layer. Every product writes to a buffer, which also keeps autocast out."""

    def __init__(self, held: HeldLayer) -> None:
        self.held = held
        self._change, self._left, self._total = held.anchors.new_empty(3, *held.anchors.shape[1:])
        self._changes = split_matrix(held.blocks, self._change)
        self._anchors = [split_matrix(held.blocks, anchor) for anchor in held.anchors]
        self._terms = list(zip(held.output_factors, held.input_factors, strict=True))
        self.gradients = split_matrix(held.blocks, self._total)

    def evaluate(self, value_of: ValueOf, with_value: bool = False) -> Tensor:
        """Fill `gradients`, and return Σ tr(Δᵀ G Δ A) if asked."""
        value = self._total.new_zeros(())
        own_anchors = len(self._anchors) > 1
        for index, (outputs, inputs) in enumerate(self._terms):
            if index == 0 or own_anchors:
                for name, anchor in self._anchors[index].items():
                    torch.sub(value_of(name), anchor, out=self._changes[name])
            torch.bmm(outputs, self._change, out=self._left)
            if with_value and own_anchors:
                term = torch.bmm(self._left, inputs, out=torch.empty_like(self._total))
                value += _inner(term, self._change)
                self._total.add_(term) if index else self._total.copy_(term)
            else:
                self._total.baddbmm_(self._left, inputs, beta=min(index, 1))
        return _inner(self._total, self._change) if with_value and not own_anchors else value


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, quadratic: Quadratic, weight: float, *parameters: Tensor) -> Tensor:
        values = dict(zip(quadratic.names, parameters, strict=True))
        value, gradients = quadratic.evaluate(values.__getitem__, weight, keep_gradients=True)
        ctx.quadratic, ctx.weight = quadratic, weight
        ctx.save_for_backward(*parameters, *(gradients[name] for name in quadratic.names))
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        count = len(ctx.quadratic.names)
        saved = ctx.saved_tensors
        parameters, gradients = saved[:count], saved[count:]
        if torch.is_grad_enabled():  # add a zero whose derivative is the curvature
            zeros = ctx.quadratic.times([p - p.detach() for p in parameters], ctx.weight)
            gradients = [g + zero for g, zero in zip(gradients, zeros, strict=True)]
        elif upstream.is_cpu and upstream.item() == 1:
            return None, None, *gradients
        return None, None, *(gradient * upstream.to(gradient.device) for gradient in gradients)


def _scratch_views(tensors: list[Tensor]) -> list[Tensor]:
    """A view like each tensor, all on one buffer for each device and dtype."""
    sizes: dict[tuple[torch.device, torch.dtype], int] = {}
    for tensor in tensors:
        key = (tensor.device, tensor.dtype)
        sizes[key] = max(sizes.get(key, 0), tensor.numel())
    buffers = {key: torch.empty(size, device=key[0], dtype=key[1]) for key, size in sizes.items()}
    return [buffers[t.device, t.dtype].as_strided(t.shape, t.stride()) for t in tensors]


def _add_gradient(parameter: Tensor, gradient: Tensor, weight: float, adapted: Adapted) -> None:
    if parameter.requires_grad:
        _dense_grad(parameter).add_(gradient, alpha=weight)
    for adapter in adapted.get(parameter, ()):
        for factor, values in factor_gradients(adapter, gradient):
            _dense_grad(factor).add_(values, alpha=weight)


def _dense_grad(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return parameter.grad


def _inner(first: Tensor, second: Tensor) -> Tensor:
    if first.is_contiguous() and second.is_contiguous():
        return first.view(-1).dot(second.view(-1))
    return (first * second).sum()


def _sum(scalars: list[Tensor]) -> Tensor:
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).sum()


def _add_scaled(totals: dict[str, Tensor], terms: dict[str, Tensor], weight: float) -> None:
    for name, term in terms.items():
        totals[name] = totals[name] + weight * term if name in totals else weight * term
