"""From a user's few choices to a run's complete settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from limpet.errors import BadValueError
from limpet.lab.benchmarks import Benchmark
from limpet.lab.benchmarks.finding import find_benchmark
from limpet.lab.benchmarks.own_data import OWN_DATA, OwnData
from limpet.lab.methods import Method
from limpet.lab.methods.finding import MethodSpec, find_method
from limpet.lab.methods.options import read_options
from limpet.lab.networks.factories import find_factory
from limpet.lab.runs.tuning import CONDITIONS, tuned_settings
from limpet.lab.settings import (
    DERIVED_KEYS,
    MEANINGS,
    PENALTY_KEYS,
    SETTABLE_KEYS,
    Settings,
    read_setting,
)
from limpet.lab.values import names_function, unknown


def resolve(
    benchmark: str | type[Benchmark] | OwnData, method: str | type[Method], /, **choices: Any
) -> Settings:
    """The benchmark's protocol, overridden by the method's settings, tuned ones and `choices`.

    Values may be text, as on a command line. A method without a penalty drops the penalty's
    settings, so that one list of strengths can serve every method of a comparison.
    """
    identity: dict[str, Any]
    if isinstance(benchmark, OwnData):
        published, identity = benchmark.benchmark, {"benchmark": OWN_DATA, "data": benchmark.digest}
    else:
        name, published, code = find_benchmark(benchmark)
        identity = {"benchmark": name, "benchmark_code": code}
    spec = find_method(method)
    given = _given(choices, spec)
    most_tasks = benchmark.most_tasks if isinstance(benchmark, OwnData) else None
    if most_tasks is not None and given.get("tasks", 0) > most_tasks:
        raise BadValueError(f"The data has only {most_tasks} tasks. Ask for fewer.")

    protocol = Settings(method=spec.name, **{**identity, **published.protocol})
    if given.get("backbone") and protocol.backbone is None:
        protocol = replace(protocol, hidden=())  # a linear head
        if not (given.get("freeze_backbone") or given.get("lora_rank")):
            protocol = replace(protocol, rate=published.backbone_rate or protocol.rate)
    settings = _layered(protocol, published, spec, given)
    # Under a softmax over the current classes, old rows of a linear model get no gradient.
    is_open = "train_classes" not in {*given, *published.protocol}
    if is_open and settings.is_linear and published.scenario == "class-incremental":
        settings = _layered(replace(protocol, train_classes="all"), published, spec, given)
    if settings.model is not None:
        settings = replace(settings, model_code=find_factory(settings.model).digest)
    settings = replace(settings, method_code=spec.code)
    _check_combination(settings, published, spec)
    if settings.backbone is not None:
        from limpet.lab.networks.backbone import backbone_digest  # imports torch

        settings = replace(settings, backbone_code=backbone_digest(settings.backbone))
    return settings


def _given(choices: Mapping[str, Any], spec: MethodSpec) -> dict[str, Any]:
    """The choices that bear on this method, checked, with its own gathered under `options`."""
    declared = spec.options
    given = {key: read_setting(key, choices[key]) for key in choices if key in MEANINGS}
    own = dict(given.get("options") or ())
    own |= {key: choices[key] for key in choices if key not in MEANINGS}
    if unknown_keys := [key for key in own if key not in declared]:
        raise unknown("setting", unknown_keys[0], [*SETTABLE_KEYS, *declared])
    if misplaced := given.keys() & {"benchmark", "method"}:
        raise BadValueError(
            f"The {min(misplaced)} has an argument of its own: it can't be among the settings."
        )
    # The record of a shipped benchmark holds some of these as None.
    if derived := [key for key in DERIVED_KEYS if given.pop(key, None) is not None]:
        raise BadValueError(f"{derived[0]} is worked out from your own data or code. Leave it out.")
    dropped = set() if spec.has_penalty else set(PENALTY_KEYS)
    dropped |= set(("strength", "other_strengths")[len(spec.with_strength) :])
    given["options"] = read_options({key: declared[key] for key in own}, own)
    return {key: value for key, value in given.items() if key not in dropped}


def _layered(
    protocol: Settings, benchmark: Benchmark, spec: MethodSpec, given: Mapping[str, Any]
) -> Settings:
    settings = _overlay(protocol, {"method": spec.name, "options": read_options(spec.options, {})})
    for part in spec.parts.values():
        anchors = {"anchors": benchmark.ewc_anchors} if part.is_ewc else {}
        settings = _overlay(settings, {**anchors, **part.defaults})
    if "hf-momentum" in spec.parts and given.get("optimizer", settings.optimizer) == "adam":
        settings = replace(
            settings, direction_decay=settings.direction_decay or benchmark.direction_decay
        )
    tuned = (
        {} if given.get("model") or given.get("backbone") else tuned_settings(vars(settings), given)
    )
    settings = _overlay(_overlay(settings, tuned), given)
    if not spec.with_strength:
        return replace(settings, strength_source=None)

    def alone(name: str) -> float:
        """The strength that a part of joined methods would have by itself."""
        conditions = {key: given[key] for key in given.keys() & {*CONDITIONS, "model", "backbone"}}
        if not spec.parts[name].overrides("estimator"):
            conditions.pop("calibrate", None)
        return _layered(protocol, benchmark, find_method(name), conditions).strength

    *others, last = spec.with_strength
    if others and settings.other_strengths is None:
        settings = replace(settings, other_strengths=tuple(map(alone, others)))
    if "strength" in given:
        return replace(settings, strength_source="given")
    if "strength" in tuned:
        return replace(settings, strength_source="tuned")
    guess = alone(last) if len(spec.parts) > 1 else _guess(spec.parts[last], settings, benchmark)
    return replace(settings, strength=guess, strength_source="guess")


def _guess(part: type[Method], settings: Settings, benchmark: Benchmark) -> float:
    guess = part.guess_strength(benchmark.fisher_strength)
    return benchmark.fisher_strength if settings.calibrate and guess > 0 else guess


def _overlay(settings: Settings, layer: Mapping[str, Any]) -> Settings:
    # Epochs and steps say the same thing, so a layer that sets one displaces the other.
    sets_length = layer.get("epochs") or layer.get("steps")
    displaced: dict[str, Any] = {"epochs": None, "steps": None} if sets_length else {}
    options = dict(settings.options or ()) | dict(layer.get("options") or ())
    return replace(settings, **{**displaced, **layer, "options": options})


def _check_combination(settings: Settings, benchmark: Benchmark, spec: MethodSpec) -> None:
    """Refuse now what would otherwise fail only after the first task's training."""
    spec.strengths(settings)
    for part in spec.parts.values():
        part.check(settings)
        if part.rotates and not settings.restart_optimizer:
            raise BadValueError(
                f"{settings.method} steps in a new basis for each task, so its optimizer's state "
                "cannot be kept. Set restart_optimizer to true."
            )
    for key in ("freeze_backbone", "lora_rank", "backbone_size"):
        if getattr(settings, key) and settings.backbone is None:
            raise BadValueError(f"{key} needs a backbone. Name one, or leave it out.")
    if settings.freeze_backbone and settings.lora_rank:
        raise BadValueError(
            "lora_rank trains the backbone, and freeze_backbone does not. Give one."
        )
    if settings.lora_rank and settings.damping is not None:
        raise BadValueError(
            "LoRA's gradients can't be preconditioned. Leave out lora_rank or damping."
        )
    if settings.backbone_size and names_function(settings.backbone or ""):
        raise BadValueError(
            "backbone_size is for a backbone from a folder or the Hub. A function's module gets "
            "the inputs as they are: resize them in it."
        )
    layers = len(settings.hidden) + 1
    if (
        benchmark.network == "mlp"
        and not (settings.model or settings.backbone)
        and isinstance(settings.damping, tuple)
        and len(settings.damping) != layers
    ):
        raise BadValueError(
            f"damping has {len(settings.damping)} numbers, but the network has {layers} layers. "
            "Give one number, or one for each layer."
        )
