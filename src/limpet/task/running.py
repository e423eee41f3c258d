"""Running the model on a batch any number of times, without modifying the batch."""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import torch
from torch import nn

from limpet.data.batches import Batch, Whole, count_examples, take
from limpet.data.nesting import tensors, to_device
from limpet.data.predictions import MULTI_LABEL, Forward, Prediction, Predictor, check_prediction
from limpet.support.modes import forked_rng
from limpet.task.tracing import ForwardTrace, Sources
from limpet.task.training_mode import (
    Traced,
    as_in_training,
    has_keyed_caches,
    training_reaches_more,
)


class Runner:
    """The first run is traced, and `trace` and `sources` hold the result."""

    def __init__(
        self,
        model: nn.Module,
        forward: Forward | None,
        *,
        losses: bool = False,
        measured: Collection[str] = (),
    ) -> None:
        self.model = model
        self.forward = forward
        self.trace = ForwardTrace(nn.Module())
        self.sources: Sources | None = None
        self._measured = measured
        self._has_caches = False
        self._traced_shapes: set[Hashable] = set()
        self._as_in_training = False
        self._predictor = Predictor(model, forward, losses=losses)
        self._writes_to_batch: bool | None = None
        self._counted: tuple[Whole, bool, Prediction] | None = None

    def run(self, batch: Batch, examples: int | None, *, widened: bool) -> Prediction:
        """The model's prediction, unchecked."""
        prediction = self._run(batch, examples, widened)
        if self.trace.ends_in is None or prediction.distribution is not None:
            return prediction
        if self.trace.ends_in == "softmax":
            return replace(prediction, are_probabilities=True)
        targets = prediction.targets
        if targets is not None and targets.numel() < prediction.outputs.numel():
            return prediction  # they are classes, so training takes a softmax of these outputs
        return replace(prediction, are_probabilities=True, problem_type=MULTI_LABEL)

    def _run(self, batch: Batch, examples: int | None, widened: bool) -> Prediction:
        def run_traced() -> Traced:
            with (
                self._on_device(batch, widened) as moved,
                ForwardTrace(self.model, tensors(moved)) as trace,
            ):
                prediction = self._predictor(moved, examples)
            return prediction, trace, trace.sources(prediction.outputs)

        if self._needs_trace(batch):
            traced = run_traced()
            if self.sources is None:
                _, self.trace, self.sources = traced
                self._has_caches = bool(self._measured) and has_keyed_caches(self.model)
            if not self._measured or not self._check_training_mode(traced, run_traced):
                return traced[0]
            del traced
        mode = as_in_training(self.model) if self._as_in_training else nullcontext()
        with self._on_device(batch, widened) as moved, mode:
            return self._predictor(moved, examples)

    def _needs_trace(self, batch: Batch) -> bool:
        """The first run does. With caches, so does each new shape, which may have its own entry."""
        if self.sources is not None and (
            not self._has_caches or self._as_in_training or not torch.is_grad_enabled()
        ):
            return False
        shapes = tuple(tensor.shape for tensor in tensors(batch) if not tensor.is_nested)
        is_new = shapes not in self._traced_shapes
        self._traced_shapes.add(shapes)
        return is_new or self.sources is None

    def _check_training_mode(self, traced: Traced, run_traced: Callable[[], Traced]) -> bool:
        self._writes_to_batch, writes = None, self._writes_to_batch  # training may write to it
        self._as_in_training = training_reaches_more(self.model, self._measured, traced, run_traced)
        self._writes_to_batch = self._writes_to_batch or writes
        return self._as_in_training

    def output_shape(self, batch: Batch, *, widened: bool, graph: bool) -> torch.Size:
        """The shape of the outputs. Only a run with a graph fills a model's caches correctly."""
        examples = count_examples(batch)
        if not graph:
            # The forward pass may need a graph of its own.
            with suppress(RuntimeError), self.checking(), self._on_device(batch, widened) as moved:
                return self._predictor(moved, examples).outputs.shape
        return self.run(batch, examples, widened=widened).outputs.shape

    @contextmanager
    def _on_device(self, batch: Batch, widened: bool) -> Iterator[Batch]:
        """Examples are run many times, so a model that writes to them gets a copy."""
        device = next(self.model.parameters()).device
        copy = self._writes_to_batch is not False
        moved = to_device(batch, device, copy=copy, widened=widened)
        versions = [(tensor, tensor._version) for tensor in tensors(moved)]
        yield moved
        written = any(tensor._version != version for tensor, version in versions)
        self._writes_to_batch = self._writes_to_batch or written

    @contextmanager
    def checking(self) -> Iterator[None]:
        """For the runs of a check, which restore the random state and need no graph."""
        device = next(self.model.parameters()).device
        with (
            forked_rng([device]),
            torch.set_grad_enabled(self.trace.differentiates),
        ):
            yield

    def count(self, batch: Batch, reason: str, *, widened: bool) -> Whole:
        """Mark a batch as uncut. The run that counts its examples is reused by `predict`."""
        prediction = self.run(batch, None, widened=widened)
        check_prediction(prediction, None, reason)
        whole = Whole(batch, reason, torch.arange(len(prediction.outputs), device="cpu"))
        self._counted = whole, widened, prediction
        return whole

    def counted_prediction(self) -> Prediction:
        """That of the latest `count`."""
        assert self._counted is not None
        return self._counted[2]

    def clear(self) -> None:
        self._counted = None

    def predict(self, batch: Batch, *, widened: bool) -> Prediction:
        counted, self._counted = self._counted, None
        if not isinstance(batch, Whole):
            examples = count_examples(batch)
            prediction = self.run(batch, examples, widened=widened)
            if examples == 1 and _may_be_squeezed(prediction) and not self._predictor.knows_axes:
                self.run(take(batch, torch.zeros(2, dtype=torch.long)), 2, widened=widened)
                prediction = self.run(batch, 1, widened=widened)
            check_prediction(prediction, examples)
            return prediction
        if counted is not None and counted[:2] == (batch, widened):
            return counted[2]
        del counted  # and its graph, before another is built
        prediction = self.run(batch.content, None, widened=widened)
        check_prediction(prediction, None, batch.reason)
        return _only_rows(prediction, batch)


def _may_be_squeezed(prediction: Prediction) -> bool:
    if prediction.distribution is not None and prediction.outputs.ndim == 1:
        return True
    values = (prediction.outputs, prediction.targets, prediction.mask)
    return any(isinstance(value, torch.Tensor) and value.shape[:1] != (1,) for value in values)


def _only_rows(prediction: Prediction, batch: Whole) -> Prediction:
    """The other rows are masked and not dropped, so that each layer's rows still match them."""
    outputs, mask = prediction.outputs, prediction.mask
    if len(batch.rows) == len(outputs):
        return prediction
    kept = torch.zeros(len(outputs), dtype=torch.bool, device="cpu").index_fill_(0, batch.rows, 1)
    if mask is None:
        return replace(prediction, mask=kept)
    return replace(prediction, mask=mask * kept.to(mask.device).view(-1, *[1] * (mask.ndim - 1)))
