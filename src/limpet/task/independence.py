"""Checking that an example's outputs do not depend on the rest of its batch.

A sample of a chunk's examples is run again as a smaller batch. If its outputs differ, further runs
distinguish coupling from padding, noise and rounding.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from limpet.data.batches import Batch, count_examples, take
from limpet.data.predictions import Prediction
from limpet.errors import LimpetError, UnsupportedError
from limpet.likelihoods import Distribution
from limpet.support.precision import agreement_tolerance, wide_dtype, widen
from limpet.task.running import Runner

# Far above float32's rounding, though TensorFloat or a cast inside the model can exceed it.
_SUSPECT_GAP = 1e-4
_MOST_SAMPLED = 32
_MOST_NUMBERS_KEPT = 4096
# An example with this many tokens reaches every expert, and so shows an overflow of any.
_MANY_POSITIONS = 32
_NOISY_RUNS, _DEVIATIONS = 8, 3
_CHANGES = "an example's outputs change when the others in its batch do"
_ADVICE = (
    "If that is meant, as with in-batch negatives or an expert's capacity, pass "
    "`whole_batches=True`. If not, look for batch statistics, or for a sequence layer that reads "
    "the first axis as time (batch_first=False)."
)

Bind = Callable[[Prediction], Distribution]


@dataclass(frozen=True)
class _Sample:
    chunk: Batch
    places: list[int]
    shape: torch.Size
    """Of one example's outputs in the chunk."""
    numbers: Tensor
    """Some of their outputs there."""
    widened: bool
    bind: Bind


class Independence:
    """Checks each chunk that is the largest so far, and every chunk of a model that routes."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._largest = 0
        self._pending: list[_Sample] = []
        self._rounding = _SUSPECT_GAP
        self._finished = False

    @property
    def saw_only_single_examples(self) -> bool:
        return self._largest == 1

    def observe(
        self, chunk: Batch, seen: Prediction, together: Distribution, bind: Bind, *, widened: bool
    ) -> None:
        """A larger chunk often follows, so the check may wait for `run_pending`."""
        size, routes = len(together.outputs), self._runner.trace.routes
        if self._finished or (size <= self._largest and not routes):
            return
        counted = together.counted.any(1).nonzero().flatten().tolist()
        is_largest = size > self._largest
        if counted:
            self._largest = max(size, self._largest)
        if counted and size > 1:
            thorough = routes and together.counted.shape[1] < _MANY_POSITIONS
            groups = _groups(counted, thorough) if is_largest or thorough else [counted[-1:]]
            shape, numbers = seen.outputs.shape[1:], _signature(seen)
            self._pending = [
                _Sample(chunk, group, shape, numbers[group], widened, bind) for group in groups
            ]
            if routes:
                self.run_pending()

    def check_pair(self, batch: Batch, bind: Bind, *, widened: bool) -> None:
        """For a batch that is measured one example at a time."""
        pair = take(batch, slice(2))
        self._largest = 2
        with self._runner.checking():
            seen = self._runner.predict(pair, widened=widened)
        shape, numbers = seen.outputs.shape[1:], _signature(seen).clone()
        del seen
        self._pending = [_Sample(pair, [n], shape, numbers[[n]], widened, bind) for n in (1, 0)]
        self.run_pending()

    def run_pending(self) -> None:
        pending, self._pending = self._pending, []
        for sample in pending:
            with self._runner.checking():
                diagnosis = _Diagnosis(self._runner, sample)
                gap = 0.0 if self._finished else diagnosis.first_gap()
                if gap > min(self._rounding, diagnosis.tolerance):
                    self._finished = not diagnosis.is_rounding()
                    self._rounding = max(self._rounding, min(2 * gap, diagnosis.tolerance))


def _groups(counted: list[int], thorough: bool) -> list[list[int]]:
    """Last first: those are dropped by a full expert, and coupling may run in either direction."""
    backwards = counted[::-1]
    if thorough or len(counted) <= 2:
        return [group for group in (backwards[::2], backwards[1::2]) if group]
    return [backwards[: max(2, min(len(counted) // 8, _MOST_SAMPLED))]]


def _subsampled(outputs: Tensor) -> Tensor:
    numbers = outputs.reshape(len(outputs), -1)
    return numbers[:, :: numbers.shape[1] // _MOST_NUMBERS_KEPT | 1]


def _signature(prediction: Prediction) -> Tensor:
    """Some of each example's outputs, and its weight, which may be computed from the batch too."""
    numbers, mask = _subsampled(prediction.outputs.detach()), prediction.mask
    if mask is None or not mask.is_floating_point():
        return numbers
    return torch.cat([widen(numbers), _weights(prediction).view(-1, 1)], dim=1)


def _weights(prediction: Prediction) -> Tensor:
    """Of each example, in a shape that broadcasts against the outputs."""
    outputs, mask = prediction.outputs, prediction.mask
    weights = outputs.new_ones(len(outputs)) if mask is None else mask.detach()
    total = weights.to(outputs.device, wide_dtype(outputs)).reshape(len(outputs), -1).sum(1)
    return total.view(-1, *[1] * (outputs.ndim - 1))


def _gap(actual: Tensor, expected: Tensor) -> float:
    """The largest of any example, relative to that example's outputs."""
    actual, expected = (
        widen(v.detach()).nan_to_num(0, 0, 0).reshape(len(v), -1) for v in (actual, expected)
    )
    return float(((actual - expected).abs().amax(1) / (1 + expected.abs().amax(1))).max())


def _coupled(evidence: str) -> UnsupportedError:
    return UnsupportedError(
        f"The model couples the examples of a batch: {evidence}, so an example has no gradient of "
        f"its own. {_ADVICE}"
    )


class _Diagnosis:
    """Finds why a sample's outputs differ in another batch."""

    def __init__(self, runner: Runner, sample: _Sample) -> None:
        self._runner = runner
        self._sample = sample
        self._places = sample.places
        self._all = list(range(count_examples(sample.chunk)))
        self._rerun_with = sample.places
        self.tolerance = max(map(agreement_tolerance, runner.trace.dtypes or [torch.float32]))

    def first_gap(self) -> float:
        try:
            seen = self._predict(self._places)
        except (LimpetError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise _coupled(f"it fails on fewer of them ({error})") from error
        if seen.outputs.shape[1:] != self._sample.shape:
            # A model that trims padding gives the old shape again once all the examples are there.
            self._rerun_with = self._places + self._all
            seen = self._predict(self._rerun_with)
            if seen.outputs.shape[1:] != self._sample.shape:
                raise _coupled("each has more outputs in a larger batch")
        return _gap(_signature(seen)[: len(self._places)], self._sample.numbers)

    def is_rounding(self) -> bool:
        """Raises on coupling. False after noise or a warning, when more checks are useless."""
        expected = self._in_chunk()
        if _gap(self._in_chunk(), expected) > _SUSPECT_GAP / 100:
            self._check_despite_noise()
            return False
        gaps = list(map(_gap, self._apart().split(1), expected.split(1)))
        gap = max(gaps)
        # In half precision, a kernel for another size of batch can leave a gap of any size.
        if gap > self.tolerance and self.tolerance < agreement_tolerance(torch.bfloat16):
            raise _coupled(_CHANGES)
        suspects = [n for n, each in enumerate(gaps) if each > _SUSPECT_GAP]
        for number in sorted(suspects, key=gaps.__getitem__)[-2:]:
            place, own = self._places[number], expected[number][None]
            copies = self._counted([place] * len(self._all))  # at one size, rounding stays
            if copies.shape[1:] != own.shape[1:]:
                continue
            if gap > self.tolerance and (_gap(copies, own) > self.tolerance or self._counts(place)):
                raise _coupled(_CHANGES)
            if _gap(copies[place][None], own) > _SUSPECT_GAP:
                warnings.warn(
                    "The model probably couples the examples of a batch, and then its curvature "
                    f"is wrong: {_CHANGES}, by {gap:.1e} of their size. {_ADVICE} If it routes "
                    "tokens at low precision, this may be rounding.",
                    stacklevel=2,
                )
                return False
        return True

    def _counts(self, place: int) -> bool:
        """Whether the outputs follow the size of the batch, as a mean over it does."""
        two, four = (self._counted([place] * size)[:1] for size in (2, 4))
        return two.shape != four.shape or _gap(four, two) > self.tolerance

    def _check_despite_noise(self) -> None:
        """First with the same noise, if torch's stream holds it, and then on average."""
        place = self._places[0]
        same_size = (self._all, self._all, [place] * len(self._all))
        (first, state), (again, _), (copies, copies_state) = map(self._replayed, same_size)
        is_same_noise = torch.equal(first, again) and torch.equal(state, copies_state)
        comparable = is_same_noise and copies.shape == first.shape
        coupled = comparable and _gap(copies[place][None], first[place][None]) > self.tolerance
        (spread, mean), (other_spread, other_mean) = (
            torch.std_mean(
                torch.stack([widen(_subsampled(run())) for _ in range(_NOISY_RUNS)]), dim=0
            )
            for run in (self._in_chunk, self._apart)
        )
        beyond_noise = (mean - other_mean).norm() > _DEVIATIONS * spread.hypot(other_spread).norm()
        if coupled or (beyond_noise and _gap(other_mean, mean) > self.tolerance):
            raise _coupled(f"apart from its noise, {_CHANGES}")

    def _replayed(self, examples: list[int]) -> tuple[Tensor, Tensor]:
        """The outputs from the present random state, and the state after the run."""
        with self._runner.checking():
            return self._counted(examples), torch.get_rng_state()

    def _in_chunk(self) -> Tensor:
        return self._counted(self._all)[self._places]

    def _apart(self) -> Tensor:
        return self._counted(self._rerun_with)[: len(self._places)]

    def _counted(self, examples: list[int]) -> Tensor:
        prediction = self._predict(examples)
        if prediction.distribution is None:
            with suppress(LimpetError):  # such as the NaN of one example's deviation from itself
                return self._sample.bind(prediction).counted_outputs().nan_to_num(0, 0, 0)
        return prediction.outputs.detach().nan_to_num(0, 0, 0) * _weights(prediction)

    def _predict(self, examples: list[int]) -> Prediction:
        part = take(self._sample.chunk, torch.tensor(examples, device="cpu"))
        return self._runner.predict(part, widened=self._sample.widened)
