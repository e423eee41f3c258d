"""The complete settings of one run."""

# ruff: noqa: RUF009  (`_setting` returns a field)

from dataclasses import MISSING, dataclass, field, fields
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator

from limpet.errors import BadValueError
from limpet.lab.values import (
    Anchors,
    BackboneName,
    Choice,
    Count,
    Flag,
    Fraction,
    Number,
    OrNone,
    Positive,
    QualifiedName,
    Seed,
    Several,
    Strength,
    checked,
    unknown,
)


def _sorted_items(value: Any) -> Any:
    """A mapping, in a form that can be hashed."""
    kind = dict[str, bool | int | float | str]
    return tuple(sorted(checked("options", kind, dict(value or ())).items())) or None


_Options = Annotated[tuple[tuple[str, Any], ...] | None, PlainValidator(_sorted_items)]
_Widths = Several[Annotated[Count, Field(le=16384)]]
_Dampings = Annotated[Several[Positive], AfterValidator(lambda x: x[0] if len(x) == 1 else x)]


def _setting(meaning: str, default: Any = MISSING, *, penalty: bool = False) -> Any:
    return field(default=default, metadata={"meaning": meaning, "penalty": penalty})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that decides a run's result, and nothing about the machine it runs on.

    Make one with `resolve`. `Settings(**record["settings"])` restores a record's. Older
    records lack newer settings, so a new setting's default must compute what was computed before.
    """

    benchmark: str = _setting("The sequence of tasks")
    method: str = _setting("How old tasks are protected")
    seed: Seed = _setting("Fixes the tasks, the weights and every draw", 0)
    tasks: Annotated[Count, Field(le=1000)] = _setting("Number of tasks")
    epochs: OrNone[Count] = _setting("Passes over each task's data", None)
    steps: OrNone[Count] = _setting("Steps a task, in place of epochs", None)
    hidden: _Widths = _setting("Widths of the hidden layers, or of a ResNet's stages")
    model: OrNone[QualifiedName] = _setting("Your own network, as module:function", None)
    backbone: OrNone[BackboneName] = _setting(
        "A pretrained network under the head: a Hub name, a folder or module:function", None
    )
    freeze_backbone: Flag = _setting("Train only the head", False)
    lora_rank: OrNone[Count] = _setting("Train the backbone through LoRA of this rank", None)
    backbone_size: OrNone[Annotated[Count, Field(le=4096)]] = _setting(
        "Side of the images that the backbone gets", None
    )
    train_classes: Choice[Literal["current", "all"]] = _setting(
        "Outputs in the softmax of training and curvature", "current"
    )

    data: OrNone[str] = _setting("Digest of your own data's content", None)
    model_code: OrNone[str] = _setting("Digest of your own network's code", None)
    backbone_code: OrNone[str] = _setting("Digest of the backbone's weights and code", None)
    method_code: OrNone[str] = _setting("Digest of the method's code and revision", None)
    benchmark_code: OrNone[str] = _setting("Digest of the benchmark's code and revision", None)

    optimizer: Choice[Literal["adam", "sgd"]] = _setting("adam or sgd", "adam")
    rate: Positive = _setting("Learning rate at the start of a task", 0.001)
    first_rate: OrNone[Positive] = _setting("Learning rate of the first task, if it differs", None)
    momentum: Fraction = _setting("SGD's momentum, or Adam's first-moment decay", 0.9)
    second_moment: Fraction = _setting("Adam's second-moment decay", 0.999)
    schedule: Choice[Literal["constant", "linear", "cosine"]] = _setting(
        "constant, or falling to zero within each task: linear or cosine", "constant"
    )
    batch_size: Count = _setting("Examples in a training step")
    restart_optimizer: Flag = _setting("Clear the optimizer's state for each task", True)
    label_smoothing: Fraction = _setting("Label smoothing of the training loss", 0.0)
    weight_decay: Strength = _setting("Multiple of a weight added to its gradient", 0.0)
    clip_norm: OrNone[Positive] = _setting("Largest norm of a gradient, after any penalty", None)
    bfloat16: Flag = _setting("Train under autocast; curvature and scores stay float32", False)

    options: _Options = _setting("The method's own settings", None)
    other_strengths: OrNone[Several[Strength]] = _setting(
        "In joined methods, the strengths of all but the last", None
    )
    strength: Strength = _setting("Weight of the penalty or added loss", 0.0)
    calibrate: Flag = _setting("Scale curvature to the Fisher's trace", False, penalty=True)
    anchors: Anchors = _setting("The latest weights, or each task's", "latest", penalty=True)
    decay: Annotated[Number, Field(ge=0, le=1)] = _setting(
        "Factor on older curvature at each new task", 1.0, penalty=True
    )
    damping: OrNone[_Dampings] = _setting(
        "Precondition the gradients: one number, or one a layer", None, penalty=True
    )
    max_examples: OrNone[Count] = _setting(
        "Examples the curvature is measured on; none is all", None, penalty=True
    )
    curvature_batch_size: Count = _setting("Batch size for the curvature", 2048, penalty=True)
    group_size: Count = _setting("ewc-batched: examples in a group", 128, penalty=True)
    reduction: Choice[Literal["mean", "sum"]] = _setting(
        "ewc-batched: a group's gradient, mean or sum", "mean", penalty=True
    )
    kronecker_kind: Choice[Literal["exact", "sample", "empirical"]] = _setting(
        "kronecker*: the Fisher to factor, exact, sample or empirical", "exact", penalty=True
    )
    normalize: Flag = _setting("hf-*: scale the direction to unit length", True, penalty=True)
    direction_decay: OrNone[Fraction] = _setting(
        "hf-momentum with Adam: decay of the direction's own average; none is Adam's first moment",
        None,
        penalty=True,
    )
    tolerance: Positive = _setting("hf-eigenvector: of the power iteration", 1e-2, penalty=True)
    max_iterations: Count = _setting("hf-eigenvector: of the power iteration", 50, penalty=True)
    si_damping: Positive = _setting("si: added to the squared displacement", 0.1, penalty=True)

    validation: Fraction = _setting("Part of each task's training data held out", 0.0)
    interim_examples: OrNone[Count] = _setting(
        "Examples that score other tasks before the end; none is all", None
    )
    score_unseen: Flag = _setting("Also score tasks that are not yet trained", True)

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
    def is_linear(self) -> bool:
        """Whether one linear layer is all that trains."""
        return not (self.hidden or self.model) and (self.freeze_backbone or not self.backbone)

    @property
    def names_own_code(self) -> bool:
        return bool(self.model or self.backbone) or ":" in self.benchmark + self.method

    def value_of(self, key: str) -> Any:
        """Of a setting, or of an option of the method."""
        return getattr(self, key) if key in MEANINGS else dict(self.options or ())[key]

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON holds them. Equal settings give equal dictionaries."""
        values = {key: getattr(self, key) for key in MEANINGS}
        values["options"] = self.options and dict(self.options)
        return {
            k: list(value) if isinstance(value, tuple) else value for k, value in values.items()
        }


_FIELDS = {each.name: each for each in fields(Settings) if each.metadata}
MEANINGS: dict[str, str] = {key: each.metadata["meaning"] for key, each in _FIELDS.items()}
PENALTY_KEYS = frozenset(key for key, each in _FIELDS.items() if each.metadata["penalty"])
DERIVED_KEYS = ("model_code", "backbone_code", "data", "method_code", "benchmark_code")
# A method's options are set one by one, under their own names.
SETTABLE_KEYS = tuple(
    key for key in MEANINGS if key not in ("benchmark", "method", "options", *DERIVED_KEYS)
)
GRID_KEYS = ("strengths", "seeds", "tuning_seeds", "retrain")
"""What an experiment says of a row, besides its settings."""


def read_setting(key: str, value: Any) -> Any:
    """Check one setting, and convert it from text if need be."""
    if key not in _FIELDS:
        raise unknown("setting", key, _FIELDS)
    return checked(key, _FIELDS[key].type, value)


def format_value(value: Any) -> str:
    """A setting's value as `--set` takes it."""
    if isinstance(value, tuple):
        return ",".join(map(format_value, value)) or "[]"
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else str(value).lower()
