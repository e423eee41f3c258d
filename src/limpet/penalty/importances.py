"""Validating the diagonal and the anchors that are given to `Penalty.add`."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from limpet.distributed.fsdp import shard_for
from limpet.errors import BadTypeError, BadValueError
from limpet.support.precision import wide_dtype
from limpet.support.quantised import placeholder
from limpet.support.tensors import all_finite
from limpet.terms import Curvature
from limpet.weights.parameters import named_parameters, own_names, unknown_name


def given_curvature(
    model: nn.Module, importances: Mapping[str, Tensor], wanted: list[str] | None
) -> Curvature:
    """The importances of the `wanted` parameters, or of all that have one."""
    diagonals = {}
    for name, values in _like_parameters(model, importances, "importance"):
        if not all_finite(values) or (values < 0).any():
            raise BadValueError(
                f"The importance of {name!r} holds a negative value, NaN or infinity. It must be "
                "finite and non-negative: clamp it, and check whether training diverged."
            )
        if wanted is None or name in wanted:
            diagonals[name] = values
    if not diagonals:
        raise BadValueError("`importances` names none of the parameters that this penalty holds.")
    treatments = dict.fromkeys(diagonals, "a diagonal given to `add`")
    summary = "importances given to `add`, not the estimator's"
    return Curvature.of_diagonals(diagonals, summary, treatments)


def given_anchors(
    model: nn.Module, anchors: Mapping[str, Tensor], needed: list[str]
) -> dict[str, Tensor]:
    """They may be a model's `state_dict`, whose buffers are ignored."""
    if isinstance(anchors, Mapping):
        buffers = dict(model.named_buffers(remove_duplicate=False))
        anchors = {name: values for name, values in anchors.items() if name not in buffers}
    given = dict(_like_parameters(model, anchors, "anchor"))
    if missing := [name for name in needed if name not in given]:
        raise BadValueError(
            f"`anchors` lacks {missing[0]!r}, which has an importance. Give the weights that the "
            "task ended with for each, or leave `anchors` out to take the present ones."
        )
    if invalid := [name for name, values in given.items() if not all_finite(values)]:
        raise BadValueError(
            f"The anchor of {invalid[0]!r} holds NaN or infinity. Check its source."
        )
    return given


def _like_parameters(
    model: nn.Module, given: Mapping[str, Tensor], role: str
) -> Iterator[tuple[str, Tensor]]:
    """Copies, under the parameters' own names and on their devices, and sharded like them."""
    if not isinstance(given, Mapping):
        raise BadTypeError(
            f"`{role}s` must map parameter names to tensors, but got {type(given).__name__}."
        )
    parameters = named_parameters(model)
    for name, values in zip(own_names(model, given, f"{role}s"), given.values(), strict=True):
        if name not in parameters:
            raise unknown_name(name, parameters, "in the model")
        weight = placeholder(parameters[name])
        if not isinstance(values, Tensor):
            raise BadTypeError(f"The {role} of {name!r} is a {type(values).__name__}, no tensor.")
        if values.shape != weight.shape:
            raise BadValueError(
                f"The {role} of {name!r} has shape {tuple(values.shape)}; give it the "
                f"parameter's, {tuple(weight.shape)}."
            )
        yield (
            name,
            shard_for(parameters[name], values.detach()).to(
                weight.device, wide_dtype(weight), copy=True
            ),
        )
