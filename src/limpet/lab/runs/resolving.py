"""From a user's few choices to a run's complete settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from limpet.lab.benchmarks import BENCHMARKS, Benchmark
from limpet.lab.benchmarks.own_data import OWN_DATA, OwnData
from limpet.lab.methods import METHODS
from limpet.lab.networks.factories import find_factory
from limpet.lab.runs.tuning import tuned_settings
from limpet.lab.settings import PENALTY_KEYS, SETTABLE_KEYS, Settings, read_setting
from limpet.lab.values import unknown


def resolve(benchmark: str | OwnData, method: str, /, **choices: Any) -> Settings:
    """Lay the method's settings, the tuned ones and `choices` over the benchmark's protocol.

    Values may be text, as on a command line. A method without a penalty drops the penalty's
    settings, so that one list of strengths can serve every method of a comparison.
    """
    if not isinstance(benchmark, OwnData) and benchmark not in BENCHMARKS:
        raise unknown("benchmark", benchmark, BENCHMARKS)
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    given = {key: read_setting(key, value) for key, value in choices.items()}
    for key in given.keys() & {"benchmark", "method"}:
        raise ValueError(f"The {key} has an argument of its own: it can't be among the settings.")
    for key in given.keys() - SETTABLE_KEYS:
        if given.pop(key) is not None:  # the record of a shipped benchmark holds them as None
            raise ValueError(f"{key} is worked out from your own data or model. Leave it out.")
    if given.get("model") is not None:
        given["model_code"] = find_factory(given["model"]).digest
    if isinstance(benchmark, OwnData):
        published, identity = benchmark.benchmark, {"benchmark": OWN_DATA, "data": benchmark.digest}
        if benchmark.most_tasks is not None and given.get("tasks", 0) > benchmark.most_tasks:
            raise ValueError(f"The data has only {benchmark.most_tasks} tasks. Ask for fewer.")
    else:
        published, identity = BENCHMARKS[benchmark], {"benchmark": benchmark}
    recipe = METHODS[method]

    settings = Settings(method=method, **{**identity, **published.protocol})
    if recipe.is_ewc:
        settings = replace(settings, anchors=published.ewc_anchors)
    settings = _overlay(settings, recipe.settings)
    if recipe.estimator is None:
        given = {key: value for key, value in given.items() if key not in PENALTY_KEYS}
    tuned = {} if given.get("model") else tuned_settings(vars(settings), given)
    settings = _overlay(_overlay(settings, tuned), given)
    _check_combination(settings, published)

    if recipe.estimator is None:
        return replace(settings, strength_source=None)
    if "strength" in given:
        return replace(settings, strength_source="given")
    if "strength" in tuned:
        return replace(settings, strength_source="tuned")
    guess = recipe.guess(published.fisher_strength)
    if settings.calibrate and guess > 0:
        guess = published.fisher_strength
    return replace(settings, strength=guess, strength_source="guess")


def _overlay(settings: Settings, layer: Mapping[str, Any]) -> Settings:
    # Epochs and steps say the same thing, so a layer that sets one displaces the other.
    sets_length = layer.get("epochs") or layer.get("steps")
    displaced: dict[str, Any] = {"epochs": None, "steps": None} if sets_length else {}
    return replace(settings, **{**displaced, **layer})


def _check_combination(settings: Settings, benchmark: Benchmark) -> None:
    """Refuse now what would otherwise fail only after the first task's training."""
    if METHODS[settings.method].reads_optimizer and settings.momentum == 0:
        raise ValueError(f"{settings.method} reads the optimizer's momentum: set momentum above 0.")
    layers = len(settings.hidden) + 1
    if (
        benchmark.network == "mlp"
        and settings.model is None
        and isinstance(settings.damping, tuple)
        and len(settings.damping) != layers
    ):
        raise ValueError(
            f"damping has {len(settings.damping)} numbers, but the network has {layers} layers. "
            "Give one number, or one for each layer."
        )
