"""A model's divergence from the predictions that it once made."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from limpet.data.batches import Batch
from limpet.data.nesting import tensors
from limpet.data.predictions import Forward
from limpet.distributed.fsdp import is_sharded, processes_of
from limpet.distributed.processes import Processes
from limpet.drift import distributed, micro_batches
from limpet.drift.forward import Evaluator, not_finite, progress
from limpet.drift.micro_batches import MicroBatch
from limpet.drift.passes import NEIGHBOURS, Pass, Selection
from limpet.drift.references import Embeddings
from limpet.drift.report import KindReport
from limpet.drift.statistics import Estimate, corrected, estimate
from limpet.drift.summary import Decode, Summary
from limpet.errors import BadTypeError, BadValueError, UnsupportedError
from limpet.likelihoods import UNDECLARED, Likelihood, Loss
from limpet.support import headers
from limpet.support.arguments import check_choice, check_count, check_number
from limpet.task.finished import check_data_arguments
from limpet.weights.parameters import require_module, unwrap


class Drift:
    """Stores what a model predicts now, to measure later how far it has moved.

        drift = mean over predictions of KL(p_reference(· | x) ‖ p_model(· | x))

    A prediction is a token, a pixel or an output, so the unit is nats a token for a language model.
    It needs no labels, keeps no copy of the model, and runs the model in evaluation mode. A softmax
    over up to 1,024 outcomes is kept whole. Of a wider one, the leading outcomes are kept with a
    sample of the rest, in half a kilobyte a token whatever the vocabulary. Classes that are added
    to the head later count too, with a reference probability of zero.

    Args:
        model: Any module.
        batches: Inputs on which it should stay as it is, as for `Penalty.consolidate`. They are
            copied. With `None` it is empty until `load_state_dict`.
        likelihood: What the outputs mean. By default a softmax, unless the model's config has
            another `problem_type`, or it gives embeddings, for which it is `Similarities()`.
        forward: As for `Penalty.consolidate`.
        group: A process group. Each process passes its own shard, all measure together and get the
            mean over the whole, and each has a state of its own. A sharded model brings its
            group: all its processes make every call, and `state_dict` holds all their shards.
        whole_batches: Never cut a batch, for its examples depend on each other.

    Example:
        >>> model = torch.nn.Linear(4, 3)
        >>> drift = limpet.Drift(model, [torch.randn(8, 4)])
        >>> _ = torch.nn.init.normal_(model.weight)
        >>> drift() > 0
        True

    Reference: Li and Hoiem, "Learning without forgetting", 2016, for distilling on such outputs.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Batch] | None,
        *,
        likelihood: Likelihood | None = None,
        forward: Forward | None = None,
        group: Any = None,
        whole_batches: bool = False,
    ) -> None:
        require_module(model)
        check_data_arguments(batches, likelihood, forward)
        check_choice("whole_batches", whole_batches, [False, True])
        if isinstance(likelihood, Loss):
            raise UnsupportedError(
                "Drift is a divergence between predictions, and Loss() gives only losses. Return "
                "the predictions from `forward=`, and name their likelihood."
            )
        self._model = model
        self._evaluator = Evaluator(unwrap(model), likelihood or UNDECLARED, forward)
        self._group = group
        self._parts: list[MicroBatch] = []
        self._starts = [0]
        self._cursor = 0
        if batches is not None:
            processes = self.processes
            with processes.all_or_none(), self._evaluator.running(model):
                self._hold(self._evaluator.references(batches, whole_batches, processes.rank))
                if not any(processes.gather(bool(self._parts))):
                    raise BadValueError(
                        "There is nothing to remember: `batches` gave no examples, or every target "
                        "is ignored or masked. A generator may have been used up."
                    )

    @property
    def model(self) -> nn.Module:
        """The model that is measured."""
        return self._model

    @property
    def processes(self) -> Processes:
        """Those that measure together."""
        return processes_of(self._model, self._group)  # which may have been sharded since

    @property
    def examples(self) -> int:
        """How many this process holds."""
        return self._starts[-1]

    @property
    def predictions(self) -> int:
        """About how many this process's examples make."""
        return sum(part.reference.predictions for part in self._parts)

    @property
    def batches(self) -> list[Batch]:
        """Its own copies of the batches, on the CPU. Large ones have been cut."""
        return [part.content for part in self._parts]

    @property
    def state_bytes(self) -> int:
        """The size of the stored batches and predictions."""
        kept = tensors([[part.content, part.reference.values] for part in self._parts])
        return sum(tensor.numel() * tensor.itemsize for tensor in kept)

    def __call__(self) -> float:
        """The drift, in nats a prediction. Nothing changes: no mode, gradient or random stream."""
        return self.measure().mean

    def measure(self, examples: int | None = None, *, start: int = 0) -> Estimate:
        """The drift as `(mean, error, predictions)`, with its standard error over examples.

        It reads that many of each process's examples from the index `start` on, or all of them.
        """
        count = (
            self.examples if examples is None else examples and check_count("examples", examples)
        )
        chosen, processes = self._select(start, count), self.processes
        with processes.all_or_none(), self._evaluator.running(self._model):
            own = [self._evaluator.compare(one).by_example() for one in self._passes(chosen)]
            parts = processes.gather([torch.cat(own).cpu()] if own else [])
            if not any(parts):
                raise _empty()
            return _finite(estimate(torch.cat([sums for part in parts for sums in part])))

    def report(self, *, limit: float | None = None, decode: Decode | None = None) -> KindReport:
        """The drift with its tail, top-1 agreement, change of loss and worst examples.

        Args:
            limit: What the report compares the drift with.
            decode: Gives the text of each of some token ids.
        """
        limit = None if limit is None else check_number("limit", limit, zero=False)
        summary, processes = Summary(unwrap(self._model), self._example), self.processes
        with processes.all_or_none(), self._evaluator.running(self._model):
            if not any(processes.gather(self.examples)):
                raise _empty()
            for one in self._passes(self._select(0, self.examples)):
                summary.add(one.indices, self._evaluator.compare(one, details=True))
            report = summary.report(processes, limit, decode)
            _finite(Estimate(report.drift, report.error, report.predictions))
            return report

    def loss(
        self, examples: int = 1, *, start: int | None = None, among: Processes | None = None
    ) -> Tensor:
        """The drift on this process's next few examples, with a gradient: distillation.

        Examples are taken in turn, round and round, or from the index `start` on, which leaves the
        turn alone. Never train on those that a limit is measured on. On a sharded model, or `among`
        processes that average their gradients, it is the mean over every process's next few.
        """
        first = self._cursor if start is None else start
        chosen = self._select(first, check_count("examples", examples))
        if start is None and chosen:
            self._cursor = (chosen[-1][0] + chosen[-1][1].examples) % self.examples
        evaluator, sharded = self._evaluator, is_sharded(self._model)
        processes = self.processes if sharded else Processes()
        with evaluator.running(self._model, in_step=True):
            passes = evaluator.plan(chosen, few=True)
            idle = distributed.padding([p for one in passes for p in one.parts], processes)
            if not passes and not idle:
                raise _empty()
            found = [evaluator.compare(one, one_call=sharded) for one in passes]
            totals = [each.kl.sum() for each in found]
            totals += [evaluator.predict(part.batch).outputs[:0].sum() for part in idle]
        total = torch.stack(totals).sum()
        sums = sum((each.by_example().sum(0) for each in found), total.new_zeros(4))
        processes = processes if sharded or among is None else among
        if processes.size > 1:
            sums = total.new_tensor(processes.gather(sums.tolist())).sum(0)
        weight = sums[0].where(sums[0] > 0, 1)
        # The sum of the processes' gradients is later divided by their number.
        mean = total * (processes.size / weight)
        return mean + (corrected(sums[None])[0].clamp_min(0) / weight - mean.detach())

    def for_model(self, model: nn.Module) -> "Drift":
        """The drift of another model from the same reference predictions, which are shared."""
        require_module(model)
        other = copy(self)
        other._model, other._evaluator = model, self._evaluator.for_model(unwrap(model))
        return other

    def state_dict(self) -> dict[str, Any]:
        """A copy of the batches and predictions: tensors and one string."""
        processes = self.processes if is_sharded(self._model) else Processes()
        processes.require_all("drift.state_dict")
        own = micro_batches.encode(self._parts)
        header, values = distributed.joined(own, self._place(self._cursor), processes)
        return headers.header("Drift", header) | values

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Measure against the predictions in a `state_dict`, and on its batches."""
        with headers.reading("Drift", state) as header, torch.inference_mode(False):
            own, position = distributed.own_share(header, state, self.processes)
            place, row = map(int, position)
            parts = micro_batches.decode(*own, self._parts)
        self._hold(parts)
        self._cursor = sum(part.examples for part in parts[:place]) + row

    def _hold(self, parts: list[MicroBatch]) -> None:
        self._parts, self._starts = parts, [0, *accumulate(part.examples for part in parts)]

    def _place(self, index: int) -> tuple[int, int]:
        """An example's micro-batch, and its row there."""
        place = bisect_right(self._starts, index) - 1
        return place, index - self._starts[place]

    def _example(self, index: int) -> tuple[Batch, int]:
        place, row = self._place(index)
        return self._parts[place].content, row

    def _select(self, start: int, count: int) -> Selection:
        """More than `count` if a batch cannot be cut, or if embeddings need neighbours."""
        if not isinstance(start, int):
            raise BadTypeError(f"`start` must be an example's index, but got {start!r}.")
        if count and self._parts and isinstance(self._parts[0].reference, Embeddings):
            count = max(count, NEIGHBOURS)
        left, chosen = min(count, self.examples), []
        while left > 0:
            place, row = self._place(start % self.examples)
            part = self._parts[place].take(row, left)
            first = self._starts[place] + (row if part is not self._parts[place] else 0)
            chosen.append((first, part))
            left, start = left - part.examples, first + part.examples
        return chosen

    def _passes(self, chosen: Selection) -> Iterator[Pass]:
        planned = self._evaluator.plan(chosen, few=False)
        yield from progress(planned, "measuring drift", self.processes.rank)


def _finite(found: Estimate) -> Estimate:
    if not math.isfinite(found.mean):
        raise not_finite()
    return found


def _empty() -> BadValueError:
    return BadValueError("This Drift holds no examples. Give it batches, or load a state.")
