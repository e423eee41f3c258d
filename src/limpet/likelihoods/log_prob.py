"""Any distribution with a `log_prob`, whatever its parameters are and wherever it keeps them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch import distributions as D

from limpet.data.predictions import Prediction
from limpet.errors import BadValueError, UnsupportedError
from limpet.likelihoods.base import Distribution, require_finite, require_targets
from limpet.likelihoods.masks import read_mask, squeezed
from limpet.support.precision import widen

# A squashed normal now and then draws exactly ±1, where rounding has made its density NaN.
_MOST_DRAWS = 8


class LogProbabilities(Distribution):
    """The outputs' last axis holds log p of an outcome drawn from the model, and of the target.

    A vector only selects one of the two, and autograd does the rest.
    """

    kinds = ("sample", "empirical")

    def __init__(
        self,
        prediction: Prediction,
        returned: D.Distribution,
        shape: torch.Size,
        generator: torch.Generator | None,
    ) -> None:
        self._returned = returned
        self._name = type(returned).__name__
        self.counted, self.weights = read_mask(prediction, shape[1:])
        drawn = _draw(returned, generator)
        self._outcomes = {} if drawn is None else {"sample": drawn}
        self._impossible_target = False
        if prediction.targets is not None:
            self._outcomes["empirical"] = self._read_targets(prediction.targets, drawn)
        if not self._outcomes:
            raise self._cannot_sample()
        columns = [returned.log_prob(value).reshape(shape) for value in self._outcomes.values()]
        self.prediction = replace(prediction, outputs=torch.stack(columns, dim=-1))
        require_finite(columns[0].reshape(self.counted.shape), self.counted, "log-probabilities")

    def _read_targets(self, targets: Tensor, drawn: Tensor | None) -> Tensor:
        """With drawn outcomes in place of those whose NaN would spoil every backward pass."""
        returned = self._returned
        shape = returned.batch_shape + returned.event_shape
        if squeezed(targets.shape) != squeezed(shape):
            raise BadValueError(
                f"Targets of shape {tuple(targets.shape)} do not fit a {self._name} distribution "
                f"whose outcomes have shape {tuple(shape)}."
            )
        targets = targets.detach().reshape(shape)
        if drawn is None:
            return targets
        counted = self.counted.reshape(returned.batch_shape)
        targets = _either(counted, targets.to(drawn), drawn)
        possible = _is_possible(returned, targets)
        self._impossible_target = bool((counted & ~possible).any())
        return _either(possible, targets, drawn)

    def _column(self, kind: str) -> int:
        if kind == "empirical":
            require_targets(self._outcomes.get(kind))
            if self._impossible_target:
                raise BadValueError(
                    f"A target has no finite log-probability under the model's {self._name} "
                    "distribution. Move targets off the edge of its support, or mask them."
                )
        elif kind not in self._outcomes:
            raise self._cannot_sample()
        return list(self._outcomes).index(kind)

    def _select(self, kind: str) -> Tensor:
        vector = widen(torch.zeros_like(self.outputs))
        ones = vector.new_ones(self.counted.shape)
        vector[..., self._column(kind)] = self._weighted(ones, 0.5).reshape(vector.shape[:-1])
        return vector

    def _cannot_sample(self) -> UnsupportedError:
        return UnsupportedError(
            f'{self._name} has no `sample`. Use the kind "empirical", and return targets with it.'
        )

    def _no_closed_form(self) -> UnsupportedError:
        return UnsupportedError(
            f"limpet has no closed form for the Fisher of a {self._name} distribution. The kind "
            '"sample", as in limpet.DiagonalFisher("sample"), estimates it without bias.'
        )

    @property
    def exact_passes(self) -> int:
        raise self._no_closed_form()

    def exact(self) -> Iterator[Tensor]:
        raise self._no_closed_form()

    def sample(self, generator: torch.Generator) -> Tensor:
        return self._select("sample")

    def empirical(self) -> Tensor:
        return self._select("empirical")

    def loss(self) -> Tensor:
        log_p = widen(self.outputs[..., self._column("empirical")])
        return -self._weighted(log_p.reshape(self.counted.shape)).sum()

    def counted_outputs(self) -> Tensor:
        raise UnsupportedError(
            f"This estimator needs the outputs as a tensor, not as a {self._name} distribution. "
            "Return its parameters from `forward=`."
        )

    def divergence(self, then: Self) -> Tensor:  # type: ignore[override]
        try:
            divergences = D.kl_divergence(then._returned, self._returned)
        except NotImplementedError as error:
            raise UnsupportedError(
                f"PyTorch knows no KL divergence between two {self._name} distributions. Add one "
                "with torch.distributions.register_kl, or return a simpler distribution."
            ) from error
        return self._weighted(widen(divergences).reshape(self.counted.shape))


def _draw(returned: D.Distribution, generator: torch.Generator | None) -> Tensor | None:
    """`sample` knows only the global streams, so they are seeded for the while."""
    seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        try:
            drawn = returned.sample().detach()
        except NotImplementedError:
            return None
        for _ in range(_MOST_DRAWS):
            if (possible := _is_possible(returned, drawn)).all():
                break
            drawn = _either(possible, drawn, returned.sample().detach())
    return drawn


def _is_possible(returned: D.Distribution, outcomes: Tensor) -> Tensor:
    try:
        # With a graph, for a distribution keeps what it has computed, such as its logits.
        return returned.log_prob(outcomes.clone()).isfinite()
    except ValueError:  # outside the support
        return outcomes.new_zeros(returned.batch_shape, dtype=torch.bool)


def _either(condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return first.where(
        condition.reshape(condition.shape + (1,) * (first.ndim - condition.ndim)), second
    )
