"""Validating what an estimator returns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from limpet.errors import ExtensionError, NotFiniteError
from limpet.terms import Curvature, Term


def validated(estimate: Any, parameters: Mapping[str, Tensor], estimator: str) -> Curvature:
    """The estimate, free of any autograd graph, or an error that names the estimator."""

    def broken(problem: object) -> ExtensionError:
        return ExtensionError(
            f"The estimator {estimator} returned an invalid estimate: {problem}. Correct its "
            "`estimate`, and test it with `limpet.extend.check_estimator`."
        )

    if not isinstance(estimate, Curvature):
        raise broken(f"it is a {type(estimate).__name__}, and no limpet.extend.Curvature")
    if not isinstance(estimate.terms, list | tuple):
        raise broken("its terms are no list (for diagonals by name, use `Curvature.of_diagonals`)")
    for term in estimate.terms:
        if problem := _mismatch(term, parameters):
            raise broken(problem)
        try:
            term.check()
        except NotFiniteError as error:
            message = str(error)
            raise NotFiniteError(
                f"{message[:1].upper()}{message[1:]}, as {estimator} measured it. Check the data "
                "and the weights, and whether a half-precision model overflows."
            ) from error
        except (ValueError, RuntimeError) as error:  # torch's, from tensors that do not fit
            raise broken(error) from error
    terms = [_detached(term) for term in estimate.terms]
    return replace(estimate, terms=terms, summary=str(estimate.summary))


def _mismatch(term: Any, parameters: Mapping[str, Tensor]) -> str | None:
    if not isinstance(term, Term):
        return f"one of its terms is a {type(term).__name__}, and no limpet.extend.Term"
    for name, shape in term.shapes.items():
        if name not in parameters:
            return f"{name!r} is not among `task.parameters`"
        if shape != (right := tuple(parameters[name].shape)):
            return f"the curvature of {name!r} has the shape {shape}, and the parameter {right}"
    return None if term.shapes else "one of its terms holds no weight"


def _detached(term: Term) -> Term:
    values, tensors = term.encode()
    if not any(tensor.requires_grad for tensor in tensors.values()):
        return term
    return term.decode(term.shapes, values, {key: t.detach() for key, t in tensors.items()})
