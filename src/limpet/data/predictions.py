"""Running the model on a batch, and reading its outputs, targets and mask."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from limpet.data import huggingface
from limpet.data.batches import Batch, count_examples

Forward = Callable[[Any, Batch], tuple[Any, ...]]

_ROLES = ("outputs", "targets", "mask")
_FORWARD_REMEDY = (
    "Pass `forward=lambda model, batch: (outputs, targets)`, with examples on the first axis of "
    "the outputs, and say what they mean with `likelihood=`."
)


@dataclass(frozen=True)
class Prediction:
    """What the model said about a batch."""

    outputs: Tensor
    targets: Tensor | None = None
    mask: Tensor | None = None
    """False for each example or position whose outputs do not count."""
    input_masks: tuple[Tensor, ...] = ()
    """(examples, positions), false or zero where an input is padding."""
    class_axis: int | None = None
    """Where the model's conventions put the classes, if they say."""


def predict(
    model: nn.Module, batch: Batch, forward: Forward | None, axes: dict[str, int]
) -> Prediction:
    """Run the model by the user's `forward` or by convention, and check what comes back.

    `axes` remembers how many axes larger batches gave, to undo a bare `.squeeze()` on one example.
    """
    examples = count_examples(batch)
    input_masks = huggingface.attention_masks(batch) if isinstance(batch, Mapping) else ()
    if forward is not None:
        prediction = _read_result(forward(model, batch))
    elif isinstance(batch, Mapping):
        prediction = _predict_mapping(model, batch)
    else:
        inputs, *rest = batch if isinstance(batch, list | tuple) else [batch]
        prediction = Prediction(_logits(_call(model, inputs)), *rest[:1])

    restored = {}
    for role in _ROLES:
        if isinstance(value := getattr(prediction, role), Tensor):
            if examples > 1:
                axes[role] = value.ndim
            elif axes.get(role) == value.ndim + 1:
                restored[role] = value.unsqueeze(0)
    prediction = replace(prediction, input_masks=input_masks, **restored)  # type: ignore[arg-type]
    _check(prediction, examples)
    return prediction


def _read_result(result: Any) -> Prediction:
    if not isinstance(result, tuple | list) or len(result) not in (2, 3):
        raise TypeError(
            "`forward` must return (outputs, targets) or (outputs, targets, mask), but returned "
            f"{type(result).__name__}. Without labels, return (outputs, None)."
        )
    return Prediction(_logits(result[0]), *result[1:])


def _predict_mapping(model: nn.Module, batch: Mapping[str, Any]) -> Prediction:
    outputs = _logits(_call(model, **huggingface.model_inputs(model, batch)))
    targets, mask = huggingface.targets_and_mask(model, batch, outputs)
    return Prediction(outputs, targets, mask, class_axis=2 if outputs.ndim == 3 else None)


def _call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return model(*args, **kwargs)
    except TypeError as error:
        try:
            inspect.signature(model.forward).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise TypeError(
                f"The batch does not fit the arguments of {type(model).__name__} ({mismatch}). "
                + _FORWARD_REMEDY
            ) from error
        raise


def _logits(result: Any) -> Tensor:
    outputs = result.get("logits") if isinstance(result, Mapping) else result
    outputs = getattr(outputs, "logits", outputs)
    if not isinstance(outputs, Tensor):
        raise TypeError(
            f"The model returned {type(result).__name__}, which is no tensor and has no `.logits`. "
            + _FORWARD_REMEDY
        )
    return outputs


def _check(prediction: Prediction, examples: int) -> None:
    if prediction.outputs.ndim == 0:
        raise ValueError(
            "The model returned one number for the whole batch, probably its loss, but curvature "
            "is measured from each example's outputs. " + _FORWARD_REMEDY
        )
    for role in _ROLES:
        value = getattr(prediction, role)
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(
                f"The {role} must be a tensor, but found {type(value).__name__}. " + _FORWARD_REMEDY
            )
        if value is not None and value.shape[:1] != (examples,):
            raise ValueError(
                f"A batch of {examples} examples gave {role} of shape {tuple(value.shape)}. "
                "limpet cuts batches into slices, so everything must be computed from the batch "
                "that it is given, and no .squeeze() may drop the first axis. " + _FORWARD_REMEDY
            )
    if not prediction.outputs.is_floating_point():
        raise TypeError(
            f"The outputs have dtype {prediction.outputs.dtype}. Return logits or real-valued "
            "predictions, not predicted labels."
        )
