"""Weights that are trained through a low-rank change, as in LoRA."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from limpet.errors import BadTypeError, BadValueError
from limpet.support.precision import wide_dtype
from limpet.support.quantised import true_shape
from limpet.weights.changes import Change, through_factors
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
                raise BadTypeError(
                    f"An adapter's `{role}` must be one of the model's own parameters, with two "
                    "axes or more. Pass it as it is, not a transpose, a slice or a copy."
                )
        shapes = (true_shape(self.weight), self.up.shape, self.down.shape)
        weight, up, down = ((shape[0], shape[1:].numel()) for shape in shapes)
        if up[1] != down[0] or (up[0], down[1]) != (weight[::-1] if self.transposed else weight):
            raise BadValueError(
                f"An adapter's `up` {up} times its `down` {down} does not fit its weight {weight}. "
                "Check their order, and `transposed`."
            )

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        """`up` and `down`."""
        return self.up, self.down


FindAdapters = Callable[[nn.Module], Iterable[Adapter]]
Adapted = Mapping[Tensor, Sequence[Adapter]]
"""Each weight that has adapters, with those that are active."""


def _found(model: nn.Module, find: FindAdapters) -> list[Adapter]:
    adapters = list(find(unwrap(model)))
    for adapter in adapters:
        if not isinstance(adapter, Adapter):
            raise BadTypeError(
                f"`adapters` must give limpet.Adapter objects, but gave {adapter!r}."
            )
    return adapters


def adapted_weights(model: nn.Module, find: FindAdapters | None) -> Adapted:
    adapted: dict[Tensor, list[Adapter]] = {}
    for adapter in () if find is None else _found(model, find):
        active = adapted.setdefault(adapter.weight, [])
        if adapter.scale:
            active.append(adapter)
    return adapted


def names_to_hold(model: nn.Module, find: FindAdapters) -> list[str]:
    """Every trainable parameter, with each adapter's weight in place of its factors."""
    adapters, parameters = _found(model, find), named_parameters(model)
    weights = {adapter.weight for adapter in adapters}
    factors = {factor for adapter in adapters for factor in adapter.factors}
    if not weights or not (weights | factors).issubset(parameters.values()):
        raise BadValueError(
            "`adapters` found no adapter, or one whose parameters are not this model's. Take them "
            "from the model that the function is given."
        )
    return [
        name
        for name, parameter in parameters.items()
        if parameter in weights or (parameter.requires_grad and parameter not in factors)
    ]


def matrices(up: Tensor, down: Tensor, transposed: bool, like: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors as the matrices whose product has the layout of the weight `like`."""
    up, down = (factor.flatten(1).to(like.device, wide_dtype(like)) for factor in (up, down))
    return (down.T, up.T) if transposed else (up, down)


def factor_gradients(
    adapter: Adapter, gradient: Change, like: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each trainable factor with its gradient, from that of the merged weight."""
    if not (adapter.up.requires_grad or adapter.down.requires_grad):
        return
    left, right = through_factors(gradient, *matrices(*adapter.factors, adapter.transposed, like))
    gradients = (right.T, left.T) if adapter.transposed else (left, right)
    for factor, values in zip(adapter.factors, gradients, strict=True):
        if factor.requires_grad:
            yield factor, (adapter.scale * values).reshape(factor.shape).to(factor.device)
