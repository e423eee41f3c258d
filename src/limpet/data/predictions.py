"""Running the model on a batch, and reading its outputs, targets and mask."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from limpet.data import embeddings, huggingface
from limpet.data.batches import Batch
from limpet.data.distributions import summary_of
from limpet.data.nesting import is_sequence, map_tensors
from limpet.errors import BadTypeError, BadValueError, LimpetError
from limpet.support.arguments import is_array

Forward = Callable[[Any, Batch], tuple[Any, ...]]

_ROLES = ("outputs", "targets", "mask")
_FORWARD_REMEDY = (
    "Pass `forward=lambda model, batch: (outputs, targets)`, with examples on the first axis of "
    "the outputs, and say what they mean with `likelihood=`."
)
MULTI_LABEL = "multi_label_classification"


@dataclass(frozen=True)
class Prediction:
    """A model's outputs for one batch, with the targets and masks that go with them.

    Example:
        >>> logits, labels = torch.zeros(3, 2), torch.tensor([0, 1, 1])
        >>> prediction = Prediction(logits, labels, mask=torch.tensor([1, 1, 0]))
        >>> limpet.Categorical().bind(prediction).loss()  # 2 log 2
        tensor(1.3863)
    """

    outputs: Tensor
    targets: Tensor | None = None
    mask: Tensor | None = None
    """Zero for each example or position whose outputs do not count, and else its weight."""
    input_masks: tuple[Tensor, ...] = ()
    """(examples, positions), false or zero where an input is padding."""
    class_axis: int | None = None
    """Where the model's conventions put the classes, if they say."""
    distribution: torch.distributions.Distribution | None = None
    """What the model returned, if that was no tensor. `outputs` then holds its parameters."""
    problem_type: str | None = None
    """What the model says that its outputs are: a config's `problem_type`, or `"embedding"`."""
    are_probabilities: bool = False
    """The outputs come from a softmax or a sigmoid of the model's own."""

    def detached(self) -> "Prediction":
        """Without its graph, to compare later outputs with."""
        distribution = map_tensors(lambda values: values.detach().clone(), self.distribution)
        return replace(self, outputs=self.outputs.detach(), distribution=distribution)


class Predictor:
    """Runs the model by the user's `forward` or by convention, and records its outputs' axes."""

    def __init__(self, model: nn.Module, forward: Forward | None, *, losses: bool = False) -> None:
        self._losses = losses
        self._field = "loss" if losses else "logits"
        self._model = model
        self._forward = forward
        self._axes: dict[str, int] = {}
        self._takes_keywords = False

    def __call__(self, batch: Batch, examples: int | None) -> Prediction:
        """What comes back, unchecked. The number of examples of a whole batch is not known."""
        if self._forward is not None:
            prediction = _read_result(self._forward(self._model, batch), self._field)
        elif isinstance(batch, Mapping):
            prediction = self._predict_mapping(batch)
        elif is_sequence(batch):
            prediction = self._predict_pair(*batch[:2])
        elif isinstance(batch, Tensor) and batch.layout != torch.strided:
            raise BadTypeError(
                "The batch is one sparse tensor, whose rows may be examples or a graph's edges. "
                f"Pair it with its labels, or say how to run it. {_FORWARD_REMEDY}"
            )
        else:
            prediction = self._predict_pair(batch)
        if self._losses:
            examples = examples or (1 if _is_single(batch) else None)
            prediction = _as_losses(prediction, examples, by_convention=self._forward is None)
        elif prediction.problem_type is None and prediction.distribution is None:
            outputs, own = prediction.outputs, self._forward is None
            problem = huggingface.problem_type(self._model, outputs, prediction.targets, own=own)
            prediction = replace(prediction, problem_type=problem)
        inputs = batch[0] if is_sequence(batch) else batch
        if isinstance(inputs, Mapping):
            prediction = replace(prediction, input_masks=huggingface.attention_masks(inputs))
        return self._unsqueezed(prediction, examples)

    @property
    def knows_axes(self) -> bool:
        """Whether it has seen several examples, and so can undo a `.squeeze()` on one."""
        return bool(self._axes)

    def _predict_mapping(self, batch: Mapping[str, Any]) -> Prediction:
        model = self._model
        if self._losses:
            return self._read(_call(model, **batch))
        if embeddings.is_sentence_transformer(model):
            vectors = [self._read(model(each)).outputs for each in embeddings.columns(batch)]
            outputs = vectors[0] if len(vectors) == 1 else torch.stack(vectors, 1)
            return Prediction(outputs, problem_type="embedding")
        prediction = self._read(_call(model, **huggingface.model_inputs(model, batch)), None, batch)
        if prediction.problem_type is not None:
            return prediction
        outputs = huggingface.without_virtual_tokens(model, batch, prediction.outputs)
        targets, mask = huggingface.targets_and_mask(model, batch, outputs)
        class_axis = 2 if outputs.ndim == 3 else None
        return replace(
            prediction, outputs=outputs, targets=targets, mask=mask, class_axis=class_axis
        )

    def _read(self, result: Any, targets: Any = None, inputs: Any = None) -> Prediction:
        if not self._losses and (vectors := embeddings.read(result, inputs)) is not None:
            return Prediction(vectors, problem_type="embedding")
        return _prediction(_field(result, self._field), targets)

    def _predict_pair(self, inputs: Any, targets: Any = None) -> Prediction:
        if (is_array(inputs) and not isinstance(inputs, Tensor)) or inputs is None:
            raise BadTypeError(
                f"The model's input in a batch is of type {type(inputs).__name__}. Convert the "
                "data with torch.as_tensor, or pass a `forward=` that does."
            )
        if not isinstance(inputs, Mapping):
            return self._read(_call(self._model, inputs), targets)
        if not self._takes_keywords and not embeddings.is_sentence_transformer(self._model):
            # No signature tells: a wrapper takes anything, and `forward(x)` may read `x["x"]`.
            try:
                result = _call(self._model, inputs)
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError) or _misfit(self._model, **inputs):
                    raise
                self._takes_keywords = True
                return self._predict_pair(inputs, targets)
            return self._read(result, targets)
        return self._predict_mapping(inputs if targets is None else {**inputs, "labels": targets})

    def _unsqueezed(self, prediction: Prediction, examples: int | None) -> Prediction:
        """Undoes a bare `.squeeze()` on one example, from the axes that larger batches gave."""
        restored: dict[str, Any] = {}
        for role in _ROLES:
            if isinstance(value := getattr(prediction, role), Tensor):
                if examples in (1, None) and self._axes.get(role) == value.ndim + 1:
                    restored[role] = value.unsqueeze(0)
                elif examples != 1:
                    self._axes[role] = value.ndim
        return replace(prediction, **restored) if restored else prediction


def _read_result(result: Any, field: str) -> Prediction:
    if isinstance(result, torch.distributions.Distribution):
        return _prediction(result)
    if not isinstance(result, tuple | list) or len(result) not in (2, 3):
        raise BadTypeError(
            "`forward` must return (outputs, targets) or (outputs, targets, mask), but returned "
            f"{type(result).__name__}. Without labels, return (outputs, None)."
        )
    return _prediction(_field(result[0], field), *result[1:])


def _misfit(model: nn.Module, /, *args: Any, **kwargs: Any) -> TypeError | None:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as mismatch:
        return mismatch
    return None


def _call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return model(*args, **kwargs)
    except TypeError as error:
        if isinstance(error, LimpetError) or not (mismatch := _misfit(model, *args, **kwargs)):
            raise
        raise BadTypeError(
            f"The batch does not fit the arguments of {type(model).__name__} ({mismatch}). "
            + _FORWARD_REMEDY
        ) from error


def _field(result: Any, name: str) -> Any:
    if isinstance(result, torch.distributions.Distribution):
        return result
    outputs = result.get(name) if isinstance(result, Mapping) else getattr(result, name, result)
    if not isinstance(outputs, Tensor | torch.distributions.Distribution):
        raise BadTypeError(
            f"The model returned {type(result).__name__}, which is no tensor and has no `.{name}`. "
            + _FORWARD_REMEDY
        )
    return outputs


def _prediction(outputs: Any, targets: Any = None, mask: Any = None) -> Prediction:
    if isinstance(outputs, Tensor):
        return Prediction(outputs, targets, mask)
    return Prediction(summary_of(outputs), targets, mask, distribution=outputs)


def _is_single(batch: Batch) -> bool:
    """One image with its ragged boxes, say, whose loss is then that example's own."""
    values = batch.values() if isinstance(batch, Mapping) else ()
    return {len(value) for value in values if isinstance(value, Tensor) and value.ndim} == {1}


def _as_losses(prediction: Prediction, examples: int | None, *, by_convention: bool) -> Prediction:
    losses, has_targets = prediction.outputs, prediction.targets is not None
    if prediction.distribution is not None or (
        by_convention and has_targets and losses.shape[1:].numel() > 1
    ):
        raise BadValueError(
            "Loss() needs each example's loss, but the model returned predictions. Pass "
            "`forward=lambda model, batch: (losses, None)`, or another `likelihood=`."
        )
    if losses.ndim == 0 and examples != 1:
        raise BadValueError(
            "Loss() needs each example's own loss, but got one number for the whole batch. Compute "
            'it in `forward=` with `reduction="none"`, or for one example at a time, and return '
            "(losses, None)."
        )
    return Prediction(losses.reshape(1) if losses.ndim == 0 else losses, None, prediction.mask)


def check_prediction(prediction: Prediction, examples: int | None, why_whole: str = "") -> None:
    """Each role must have a row for each example. In a whole batch, the outputs count those."""
    if prediction.distribution is not None and prediction.outputs.ndim < 2:
        raise BadValueError(
            f"The {type(prediction.distribution).__name__} distribution has an empty "
            "`batch_shape`, whose first axis must hold the examples. Leave that axis out of "
            "`Independent`."
        )
    if prediction.outputs.ndim == 0:
        raise BadValueError(
            "The model returned one number for the whole batch, probably its loss, but curvature "
            f"is measured from each example's outputs. {_FORWARD_REMEDY} For each example's own "
            'loss, as `reduction="none"` gives it, that is `limpet.Loss()`.'
        )
    for role in _ROLES:
        value = getattr(prediction, role)
        if value is not None and not isinstance(value, Tensor):
            raise BadTypeError(
                f"The {role} must be a tensor, but found {type(value).__name__}. Make it a tensor "
                "in the batch or in `forward=`."
            )
        if value is None or value.shape[:1] == (examples or len(prediction.outputs),):
            continue
        if examples is None:
            raise BadValueError(
                f"The outputs have shape {tuple(prediction.outputs.shape)} and the {role} "
                f"{tuple(value.shape)}, but both must have the examples on their first axis. The "
                f"batch was taken whole, since {why_whole}."
            )
        raise BadValueError(
            f"A batch of {examples} examples gave {role} of shape {tuple(value.shape)}. limpet "
            "cuts batches into slices, so everything must be computed from the batch that it is "
            f"given, and no .squeeze() may drop the first axis. {_FORWARD_REMEDY} If the batch's "
            "first axis holds no examples, pass `whole_batches=True`."
        )
    if not prediction.outputs.is_floating_point():
        raise BadTypeError(
            f"The outputs have dtype {prediction.outputs.dtype}. Return logits or real-valued "
            "predictions, not predicted labels."
        )
