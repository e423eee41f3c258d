"""A diagonal from elsewhere, checked and turned into a task's curvature."""

from collections.abc import Mapping

from torch import Tensor, nn

from limpet.support.precision import wide_dtype
from limpet.terms.curvature import Curvature, all_finite
from limpet.weights.parameters import named_parameters, own_names, unknown_name


def given_curvature(
    model: nn.Module, importances: Mapping[str, Tensor], wanted: list[str] | None
) -> Curvature:
    """The importances of the `wanted` parameters, or of all that have one."""
    if not isinstance(importances, Mapping):
        raise TypeError(
            "`importances` must map parameter names to tensors, but got "
            f"{type(importances).__name__}."
        )
    parameters = named_parameters(model)
    diagonals = {}
    names = own_names(model, importances, "importances")
    for name, values in zip(names, importances.values(), strict=True):
        if name not in parameters:
            raise unknown_name(name, parameters, "in the model")
        parameter = parameters[name]
        if not isinstance(values, Tensor):
            raise TypeError(f"The importance of {name!r} is a {type(values).__name__}, no tensor.")
        if values.shape != parameter.shape:
            raise ValueError(
                f"The importance of {name!r} has shape {tuple(values.shape)}; give it the "
                f"parameter's, {tuple(parameter.shape)}."
            )
        values = values.detach().to(parameter.device, wide_dtype(parameter), copy=True)
        if not all_finite(values) or (values < 0).any():
            raise ValueError(
                f"The importance of {name!r} holds a negative value, NaN or infinity. It must be "
                "finite and non-negative: clamp it, and check whether training diverged."
            )
        if wanted is None or name in wanted:
            diagonals[name] = values
    if not diagonals:
        raise ValueError("`importances` names none of the parameters that this penalty holds.")
    treatments = dict.fromkeys(diagonals, "a diagonal given to `add`")
    return Curvature(diagonals, treatments, "importances given to `add`, not the estimator's")
