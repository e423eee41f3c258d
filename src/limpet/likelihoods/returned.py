"""A `torch.distributions` object as the outputs, which is its own likelihood."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch import distributions as D

from limpet.data.predictions import MULTI_LABEL, Prediction
from limpet.errors import BadValueError
from limpet.likelihoods.base import Distribution, Likelihood
from limpet.likelihoods.categorical import Categorical, Softmax
from limpet.likelihoods.elementwise import Bernoulli, Events, Gaussian
from limpet.likelihoods.families import Counts, Normals
from limpet.likelihoods.log_prob import LogProbabilities

UNDECLARED = Categorical()
"""The default, which gives way to what the model says of its outputs."""
_OF_PROBLEM_TYPE: dict[str | None, Likelihood] = {
    MULTI_LABEL: Bernoulli(),
    "regression": Gaussian(),
    "embedding": Gaussian(),
}


@dataclass(frozen=True, repr=False)
class Returned(Likelihood):
    """Whatever distribution the model returns."""

    name: str
    ignore_index: int = -100
    generator: torch.Generator | None = field(default=None, compare=False)
    """For outcomes that must be drawn before the backward pass is planned."""

    def __repr__(self) -> str:
        return f"the model's own {self.name} distribution"

    def bind(self, prediction: Prediction) -> Distribution:
        returned = prediction.distribution
        if returned is None:
            raise BadValueError("The model returned a distribution for some batches but not all.")
        batch_shape = prediction.outputs.shape[:-1]  # with any axis that a .squeeze() dropped
        inner, transforms = _unwrapped(returned)
        # A subclass with a density of its own has another Fisher.
        parameters, family = _CLOSED_FORMS.get(type(inner).log_prob, (None, None))
        if parameters is None or family is None:
            return LogProbabilities(prediction, returned, batch_shape, self.generator)

        shape = batch_shape + inner.batch_shape[len(returned.batch_shape) :]
        outputs = parameters(inner)
        outputs = outputs.reshape(shape + outputs.shape[len(inner.batch_shape) :])
        prediction = replace(prediction, outputs=outputs, targets=_undone(transforms, prediction))
        if family is Softmax:
            distribution: Distribution = Softmax(prediction, len(shape), self.ignore_index)
        else:
            distribution = family(prediction)
        distribution.event_size = shape.numel() // batch_shape.numel()
        return distribution


_CLOSED_FORMS: dict[Any, tuple[Callable[[Any], Tensor], Callable[..., Distribution]]] = {
    D.Normal.log_prob: (lambda d: torch.stack([d.loc, d.scale], dim=-1), Normals),
    D.Poisson.log_prob: (lambda d: d.rate, Counts),
    D.Bernoulli.log_prob: (lambda d: d.logits, Events),
    D.Categorical.log_prob: (lambda d: d.logits, Softmax),
    D.OneHotCategorical.log_prob: (lambda d: d.logits, Softmax),
}


def _unwrapped(distribution: Any) -> tuple[Any, list[D.Transform]]:
    """Neither `Independent` nor a fixed bijection, such as a policy's tanh, changes the Fisher."""
    transforms: list[D.Transform] = []
    while True:
        log_prob = type(distribution).log_prob
        if log_prob is D.TransformedDistribution.log_prob:
            if not all(map(_is_fixed, distribution.transforms)):
                return distribution, transforms
            transforms += reversed(distribution.transforms)
        elif log_prob is not D.Independent.log_prob:
            return distribution, transforms
        distribution = distribution.base_dist


def _is_fixed(transform: D.Transform) -> bool:
    if type(transform) is D.AffineTransform:
        return not isinstance(transform.loc, Tensor) and not isinstance(transform.scale, Tensor)
    return type(transform) in (D.TanhTransform, D.SigmoidTransform, D.ExpTransform)


def _undone(transforms: list[D.Transform], prediction: Prediction) -> Tensor | None:
    targets = prediction.targets
    for transform in transforms if targets is not None else ():
        targets = transform.inv(targets)
    return targets


def likelihood_of(
    prediction: Prediction, declared: Likelihood, generator: torch.Generator | None = None
) -> Likelihood:
    """The declared one, unless the outputs are a distribution."""
    if declared is UNDECLARED and prediction.problem_type in _OF_PROBLEM_TYPE:
        return _OF_PROBLEM_TYPE[prediction.problem_type]
    if prediction.distribution is None or isinstance(declared, Returned):
        return declared
    ignore_index = (declared if isinstance(declared, Categorical) else Categorical()).ignore_index
    return Returned(type(prediction.distribution).__name__, ignore_index, generator)


def bind(likelihood: Likelihood, prediction: Prediction) -> Distribution:
    """The distribution of a batch's outputs, be they a tensor or a distribution."""
    return likelihood_of(prediction, likelihood).bind(prediction)
