"""The complete settings of one run."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

from limpet.errors import BadValueError
from limpet.lab.values import (
    Reader,
    checked,
    choice,
    flag,
    fraction,
    function_name,
    function_or_place,
    named_values,
    non_negative,
    number,
    one_or_several,
    optional,
    penalty_strength,
    positive,
    several,
    text,
    unknown,
    whole,
)


def _setting(
    reader: Reader,
    meaning: str,
    default: Any = MISSING,
    *,
    penalty: bool = False,
    sparse: bool = False,
) -> Any:
    """A `sparse` one is not stored at its default, so that adding it changes no run's digest."""
    metadata = {"read": reader, "meaning": meaning, "penalty": penalty, "sparse": sparse}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that decides a run's result, and nothing about the machine it runs on.

    Make one with `resolve`. `Settings(**record["settings"])` restores a record's. Older
    records lack newer settings, so a new setting's default must compute what was computed before.
    """

    benchmark: str = _setting(text, "The sequence of tasks")
    method: str = _setting(text, "How old tasks are protected")
    seed: int = _setting(whole(0, 2**32 - 1), "Fixes the tasks, the weights and every draw", 0)
    tasks: int = _setting(whole(1, 1000), "Number of tasks")
    epochs: int | None = _setting(optional(whole()), "Passes over each task's data", None)
    steps: int | None = _setting(optional(whole()), "Steps a task, in place of epochs", None)
    hidden: tuple[int, ...] = _setting(
        several(whole(1, 16384)), "Widths of the hidden layers, or of a ResNet's stages"
    )
    model: str | None = _setting(
        optional(function_name), "Your own network, as module:function", None
    )
    model_code: str | None = _setting(optional(text), "Digest of your own network's code", None)
    backbone: str | None = _setting(
        optional(function_or_place),
        "A pretrained network under the head: a Hub name, a folder or module:function",
        None,
        sparse=True,
    )
    freeze_backbone: bool = _setting(flag, "Train only the head", False, sparse=True)
    backbone_size: int | None = _setting(
        optional(whole(1, 4096)), "Side of the images that the backbone gets", None, sparse=True
    )
    backbone_code: str | None = _setting(
        optional(text), "Digest of the backbone's weights and code", None, sparse=True
    )
    data: str | None = _setting(optional(text), "Digest of your own data's content", None)
    method_code: str | None = _setting(
        optional(text), "Digest of the method's code and revision", None, sparse=True
    )
    benchmark_code: str | None = _setting(
        optional(text), "Digest of the benchmark's code and revision", None, sparse=True
    )
    train_classes: Literal["current", "all"] = _setting(
        choice("current", "all"), "Outputs in the softmax of training and curvature", "current"
    )

    optimizer: Literal["adam", "sgd"] = _setting(choice("adam", "sgd"), "adam or sgd", "adam")
    rate: float = _setting(positive, "Learning rate at the start of a task", 0.001)
    first_rate: float | None = _setting(
        optional(positive), "Learning rate of the first task, if it differs", None
    )
    momentum: float = _setting(fraction, "SGD's momentum, or Adam's first-moment decay", 0.9)
    second_moment: float = _setting(fraction, "Adam's second-moment decay", 0.999)
    schedule: Literal["constant", "linear", "cosine"] = _setting(
        choice("constant", "linear", "cosine"),
        "constant, or falling to zero within each task: linear or cosine",
        "constant",
    )
    batch_size: int = _setting(whole(), "Examples in a training step")
    restart_optimizer: bool = _setting(flag, "Clear the optimizer's state for each task", True)
    label_smoothing: float = _setting(fraction, "Label smoothing of the training loss", 0.0)
    weight_decay: float = _setting(non_negative, "Multiple of a weight added to its gradient", 0.0)
    clip_norm: float | None = _setting(
        optional(positive), "Longest gradient a step may take, after any penalty", None
    )

    options: tuple[tuple[str, Any], ...] | None = _setting(
        optional(named_values), "The method's own settings", None, sparse=True
    )
    other_strengths: tuple[float, ...] | None = _setting(
        optional(several(penalty_strength)),
        "In joined methods, the strengths of all but the last",
        None,
        sparse=True,
    )
    strength: float = _setting(penalty_strength, "Weight of the penalty or added loss", 0.0)
    calibrate: bool = _setting(flag, "Scale curvature to the Fisher's trace", False, penalty=True)
    anchors: Literal["latest", "each"] = _setting(
        choice("latest", "each"),
        "Pull to the latest weights, or each task's",
        "latest",
        penalty=True,
    )
    decay: float = _setting(
        number("a number from 0 to 1", lambda value: 0 <= value <= 1),
        "Factor on older curvature at each new task",
        1.0,
        penalty=True,
    )
    damping: float | tuple[float, ...] | None = _setting(
        optional(one_or_several(positive)),
        "Precondition the gradients: one number, or one a layer",
        None,
        penalty=True,
    )
    max_examples: int | None = _setting(
        optional(whole()), "Examples the curvature is measured on; none is all", None, penalty=True
    )
    curvature_batch_size: int = _setting(
        whole(), "Examples at a time when measuring curvature", 2048, penalty=True
    )
    group_size: int = _setting(whole(), "ewc-batched: examples in a group", 128, penalty=True)
    reduction: Literal["mean", "sum"] = _setting(
        choice("mean", "sum"), "ewc-batched: a group's gradient, mean or sum", "mean", penalty=True
    )
    kronecker_kind: Literal["exact", "sample", "empirical"] = _setting(
        choice("exact", "sample", "empirical"),
        "kronecker*: the Fisher to factor, exact, sample or empirical",
        "exact",
        penalty=True,
    )
    normalize: bool = _setting(flag, "hf-*: scale the direction to unit length", True, penalty=True)
    direction_decay: float | None = _setting(
        optional(fraction),
        "hf-momentum with Adam: decay of the direction's own average; none is Adam's first moment",
        None,
        penalty=True,
        sparse=True,
    )
    tolerance: float = _setting(
        positive, "hf-eigenvector: tolerance of the power iteration", 1e-2, penalty=True
    )
    max_iterations: int = _setting(
        whole(), "hf-eigenvector: limit of the power iteration", 50, penalty=True
    )
    si_damping: float = _setting(
        positive, "si: added to a weight's squared displacement", 0.1, penalty=True
    )

    validation: float = _setting(fraction, "Part of each task's training data held out", 0.0)
    interim_examples: int | None = _setting(
        optional(whole()), "Examples that score other tasks before the end; none is all", None
    )
    score_unseen: bool = _setting(flag, "Also score tasks that are not yet trained", True)

    # A note on where the strength came from, not a setting: it changes no result.
    strength_source: Literal["given", "tuned", "guess"] | None = field(
        default="given", compare=False
    )

    def __post_init__(self) -> None:
        for key in MEANINGS:
            object.__setattr__(self, key, read_setting(key, getattr(self, key)))
        if (self.epochs is None) == (self.steps is None):
            raise BadValueError(
                "A task's length is set by epochs or by steps: give one of the two."
            )

    @property
    def task_length(self) -> str:
        count = self.steps or self.epochs
        return f"{count:,} {'step' if self.steps else 'epoch'}{'' if count == 1 else 's'}"

    @property
    def names_own_code(self) -> bool:
        return bool(self.model or self.backbone) or ":" in self.benchmark + self.method

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON holds them. Equal settings give equal dictionaries."""
        values = {key: getattr(self, key) for key in MEANINGS}
        values["options"] = self.options and dict(self.options)
        return {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in values.items()
            if not (_METADATA[key]["sparse"] and value == getattr(Settings, key))
        }


_METADATA = {each.name: each.metadata for each in fields(Settings) if each.metadata}
MEANINGS: dict[str, str] = {key: metadata["meaning"] for key, metadata in _METADATA.items()}
PENALTY_KEYS = frozenset(key for key, metadata in _METADATA.items() if metadata["penalty"])
DERIVED_KEYS = ("model_code", "backbone_code", "data", "method_code", "benchmark_code")
# A method's options are set one by one, under their own names.
SETTABLE_KEYS = tuple(
    key for key in MEANINGS if key not in ("benchmark", "method", "options", *DERIVED_KEYS)
)
GRID_KEYS = ("strengths", "seeds", "tuning_seeds", "retrain")
"""What an experiment says of a row, besides its settings."""


def read_setting(key: str, value: Any) -> Any:
    """Check one setting, and convert it from text if need be."""
    if key not in _METADATA:
        raise unknown("setting", key, _METADATA)
    return checked(key, _METADATA[key]["read"], value)
