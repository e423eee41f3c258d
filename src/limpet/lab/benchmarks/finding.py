"""What a benchmark's name stands for: a built-in one, or a user's class."""

from typing import Literal, NamedTuple

from limpet.errors import BadValueError, ExtensionError
from limpet.lab.benchmarks import BENCHMARKS, Benchmark
from limpet.lab.benchmarks.base import Classes
from limpet.lab.settings import SETTABLE_KEYS
from limpet.lab.user_code.classes import class_name, code_of, find_class
from limpet.lab.values import Anchors, Choice, OrNone, Positive, Scenario, checked, unknown

_USUAL_PROTOCOL = {"hidden": (100, 100), "batch_size": 128}
_DATASET = Choice[Literal["mnist", "cifar10", "cifar100", "digits"]]
_Network = Choice[Literal["mlp", "resnet"]]
_Classes = OrNone[Classes]
_TYPES = {
    "scenario": Scenario,
    "network": _Network,
    "classes_per_task": _Classes,
    "first_task_classes": _Classes,
    "ewc_anchors": Anchors,
    "fisher_strength": Positive,
}


class Found(NamedTuple):
    name: str
    benchmark: Benchmark
    code: str | None
    """Changes when its tasks may have."""


def find_benchmark(given: str | type[Benchmark]) -> Found:
    if isinstance(given, str) and ":" not in given:
        name = given.strip().lower()
        if name not in BENCHMARKS:
            raise unknown("benchmark", given, BENCHMARKS, "Name your own as module:Class.")
        revision = BENCHMARKS[name].revision
        return Found(name, BENCHMARKS[name], f"revision {revision}" if revision else None)
    name = class_name(given, Benchmark)
    found = find_class(name, Benchmark)
    benchmark = found()
    try:
        _complete(benchmark)
    except BadValueError as error:
        raise ExtensionError(f"The benchmark {name!r} can't be used. {error}") from error
    benchmark.summary = benchmark.summary or name
    return Found(name, benchmark, code_of(name, found))


def _complete(benchmark: Benchmark) -> None:
    """Check what a user's class says, and fill in what it leaves out."""
    for attribute, kind in _TYPES.items():
        setattr(benchmark, attribute, checked(attribute, kind, getattr(benchmark, attribute)))
    protocol = benchmark.protocol
    if strange := [key for key in protocol if key not in SETTABLE_KEYS]:
        raise unknown("setting in its protocol:", strange[0], SETTABLE_KEYS)
    if "tasks" not in protocol or not callable(benchmark.tasks):
        raise BadValueError('Give the number of its tasks in its protocol, as in {"tasks": 5}.')
    length = {} if protocol.get("steps") else {"epochs": 5}
    head = {"hidden": ()} if protocol.get("backbone") else {}
    benchmark.protocol = {**_USUAL_PROTOCOL, **length, **head, **protocol}
    if benchmark.dataset or benchmark.cuts_dataset:
        benchmark.dataset = checked("dataset", _DATASET, benchmark.dataset)
    if not benchmark.cuts_dataset:
        return
    if (benchmark.classes_per_task is None) != (benchmark.scenario == "domain-incremental"):
        raise BadValueError(
            "With classes_per_task its scenario is task-incremental or class-incremental. Without, "
            "its tasks are permuted, and so domain-incremental."
        )
