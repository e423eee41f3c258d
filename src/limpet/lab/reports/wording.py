"""Sentences on how the results were made, for the page and for a table's caption."""

from collections.abc import Callable, Sequence

from limpet.lab.reports.departures import departures
from limpet.lab.settings import Settings, format_value
from limpet.lab.sweeps.results import MethodResult, Results


def protocol(results: Results) -> str:
    """The facts without which a number from this sweep can't be read."""

    def facts(method: MethodResult) -> list[str]:
        settings = method.entry.settings
        return [
            f"{settings.tasks} tasks of {settings.task_length}",
            *_network(settings),
            *(
                [f"{method.entry.grid_point(settings)}, chosen on validation data"]
                if method.chosen
                else []
            ),
            f"training softmax over {settings.train_classes} classes",
        ]

    return " ".join(_grouped(results.methods, facts))


def _network(settings: Settings) -> list[str]:
    layers = (
        f"model {settings.model}" if settings.model else f"widths {format_value(settings.hidden)}"
    )
    if settings.backbone is None:
        return [layers]
    state = "frozen" if settings.freeze_backbone else "trained"
    state = f"LoRA of rank {settings.lora_rank}" if settings.lora_rank else state
    size = f" at {settings.backbone_size} pixels" if settings.backbone_size else ""
    head = f"a head of {layers}" if settings.model or settings.hidden else "a linear head"
    return [f"backbone {settings.backbone}{size}, {state}", head]


def caveats(results: Results) -> list[str]:
    """What is unfinished or doubtful, and every departure from a published protocol."""
    remarks = _grouped(results.methods, lambda method: method.remarks)
    departed = _grouped(results.methods, departures)
    return [
        *remarks,
        *(["Departures from the published protocol follow."] if departed else []),
        *departed,
    ]


def shared_by_all(lists: Sequence[Sequence[str]]) -> list[str]:
    return [each for each in lists[0] if all(each in other for other in lists)] if lists else []


def _grouped(
    methods: Sequence[MethodResult], facts: Callable[[MethodResult], list[str]]
) -> list[str]:
    """One sentence for each set of methods that have facts in common."""
    holders: dict[str, list[str]] = {}
    for method in methods:
        for fact in facts(method):
            holders.setdefault(fact, []).append(method.name)
    sentences: dict[str, list[str]] = {}
    for fact, names in sorted(holders.items(), key=lambda item: -len(item[1])):
        subject = "All methods" if len(names) == len(methods) else ", ".join(names)
        sentences.setdefault(subject, []).append(fact)
    return [f"{subject}: {'; '.join(told)}." for subject, told in sentences.items()]
