"""Weights that are trained through a low-rank change, as in LoRA."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from limpet.support.precision import wide_dtype, widen
from limpet.weights.parameters import named_parameters, unwrap


@dataclass(frozen=True, eq=False)
class Adapter:
    """Says that the model runs with `weight + scale · up @ down` in place of `weight`.

    A `Penalty` with `adapters=` measures the curvature of `weight`, frozen or not, and holds that
    sum. For PEFT models, `limpet.integrations.peft.lora_adapters` finds the adapters.

    Args:
        weight: The base parameter.
        up: LoRA's B, as (outputs, rank). Further axes, as of a convolution, are flattened.
        down: LoRA's A, as (rank, inputs), likewise.
        scale: Zero for an adapter that is switched off, or merged into `weight` already.
        transposed: `weight` is stored as (inputs, outputs).

    Example:
        >>> model = torch.nn.Linear(4, 3).requires_grad_(False)
        >>> model.up = torch.nn.Parameter(torch.zeros(3, 2))
        >>> model.down = torch.nn.Parameter(torch.randn(2, 4))
        >>> _ = model.register_forward_hook(lambda m, x, y: y + x[0] @ (m.up @ m.down).T)
        >>> def adapters(model):
        ...     return [limpet.Adapter(model.weight, model.up, model.down)]
        >>> fisher = limpet.DiagonalFisher()
        >>> penalty = limpet.Penalty(model, fisher, strength=100.0, adapters=adapters)
        >>> penalty.consolidate([torch.randn(8, 4)])
        >>> list(penalty.importance())
        ['weight']

    Reference: Hu et al., "LoRA: low-rank adaptation of large language models", 2021.
    """

    weight: Tensor
    up: Tensor
    down: Tensor
    scale: float = 1.0
    transposed: bool = False

    def __post_init__(self) -> None:
        for role in ("weight", "up", "down"):
            if not isinstance(tensor := getattr(self, role), nn.Parameter) or tensor.ndim < 2:
                raise TypeError(
                    f"An adapter's `{role}` must be one of the model's own parameters, with two "
                    "axes or more. Pass it as it is, not a transpose, a slice or a copy."
                )
        weight, up, down = ((len(t), t.shape[1:].numel()) for t in (self.weight, *self.factors))
        if up[1] != down[0] or (up[0], down[1]) != (weight[::-1] if self.transposed else weight):
            raise ValueError(
                f"An adapter's `up` {up} times its `down` {down} does not fit its weight {weight}. "
                "Check their order, and `transposed`."
            )

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        """`up` and `down`."""
        return self.up, self.down


FindAdapters = Callable[[nn.Module], Iterable[Adapter]]
Adapted = Mapping[Tensor, Sequence[Adapter]]
"""The adapters that are switched on, by their weight."""


def _found(model: nn.Module, find: FindAdapters) -> list[Adapter]:
    adapters = list(find(unwrap(model)))
    for adapter in adapters:
        if not isinstance(adapter, Adapter):
            raise TypeError(f"`adapters` must give limpet.Adapter objects, but gave {adapter!r}.")
    return adapters


def adapted_weights(model: nn.Module, find: FindAdapters | None) -> Adapted:
    adapted: dict[Tensor, list[Adapter]] = {}
    for adapter in () if find is None else _found(model, find):
        if adapter.scale:
            adapted.setdefault(adapter.weight, []).append(adapter)
    return adapted


def names_to_hold(model: nn.Module, find: FindAdapters) -> list[str]:
    """Every trainable parameter, with each adapter's weight in place of its factors."""
    adapters, parameters = _found(model, find), named_parameters(model)
    weights = {adapter.weight for adapter in adapters}
    factors = {factor for adapter in adapters for factor in adapter.factors}
    if not weights or not (weights | factors).issubset(parameters.values()):
        raise ValueError(
            "`adapters` found no adapter, or one whose parameters are not this model's. Take them "
            "from the model that the function is given."
        )
    return [
        name
        for name, parameter in parameters.items()
        if parameter in weights or (parameter.requires_grad and parameter not in factors)
    ]


def _matrices(adapter: Adapter) -> tuple[Tensor, Tensor]:
    like = adapter.weight
    up, down = (factor.flatten(1).to(like.device, wide_dtype(like)) for factor in adapter.factors)
    return up, down


def add_changes(values: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    """Add each `scale · up @ down` in place, which also keeps autocast out."""
    for adapter in adapters:
        up, down = _matrices(adapter)
        left, right = (down.T, up.T) if adapter.transposed else (up, down)
        if values.ndim == 2:
            values.addmm_(left, right, alpha=adapter.scale)
        else:
            change = values.new_zeros(len(left), right.shape[1]).addmm_(left, right)
            values.add_(change.view(values.shape), alpha=adapter.scale)
    return values


def merged(parameter: Tensor, adapted: Adapted) -> Tensor:
    """The parameter as the model runs with it."""
    if parameter not in adapted:
        return parameter
    return add_changes(widen(parameter).clone(), adapted[parameter])


def factor_gradients(adapter: Adapter, gradient: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each trainable factor with its gradient, from that of the merged weight."""
    up, down = _matrices(adapter)
    matrix = gradient.flatten(1).T if adapter.transposed else gradient.flatten(1)
    products = [(adapter.up, matrix, down.T), (adapter.down, up.T, matrix)]
    with torch.autocast(gradient.device.type, enabled=False):
        return [
            (factor, (left @ right).mul_(adapter.scale).view(factor.shape).to(factor.device))
            for factor, left, right in products
            if factor.requires_grad
        ]
