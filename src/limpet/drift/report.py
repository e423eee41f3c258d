"""What a model forgot, kind by kind."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from limpet.drift import page, wording
from limpet.errors import BadValueError
from limpet.support.writing import replacing


@dataclass(frozen=True)
class Token:
    """A token or a label of an example. One that is only context has no drift."""

    text: str
    drift: float | None = None
    base: list[tuple[str, float]] = field(default_factory=list)
    """The reference model's likeliest outcomes in its place, with their probabilities."""
    tuned: list[tuple[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Example:
    """One of the examples that drifted most."""

    index: int
    """Its place among those that were measured."""
    drift: float
    tokens: list[Token] = field(default_factory=list)
    prompt_ids: list[int] = field(default_factory=list, repr=False)
    """A language model's tokens before the first that counts."""
    answers: dict[str, str] | None = None
    """What the `"base"` and the `"tuned"` model answer to the prompt."""


@dataclass(frozen=True)
class KindReport:
    """The drift on one kind of input.

    Attributes:
        drift: The mean KL divergence from the reference model, in nats a prediction.
        error: Its standard error over examples.
        limit: The most drift that is allowed, if there is a limit.
        top1_agreement: The share of predictions whose likeliest outcome stayed.
        loss_change: The rise of the mean loss on the true targets, if there are any.
        predictions: How many were measured.
        worst: The examples that drifted most, the worst first.
        examples: How many were measured.
        tail: The `"median"`, `"p99"` and `"max"` of the single predictions' divergences.
        end_of_turn: The mean probability of the end token where a text ends, under the `"base"`
            and the `"tuned"` model.
        multiplier: The kind's Lagrange multiplier, after training under a limit.
    """

    drift: float
    error: float = 0.0
    limit: float | None = None
    top1_agreement: float | None = None
    loss_change: float | None = None
    predictions: float = 0.0
    worst: list[Example] = field(default_factory=list, repr=False)
    examples: int = 0
    tail: dict[str, float] = field(default_factory=dict)
    end_of_turn: dict[str, float] | None = None
    multiplier: float | None = None

    @property
    def within_limit(self) -> bool:
        """True without a limit."""
        return self.limit is None or self.drift <= self.limit


@dataclass(frozen=True)
class Report:
    """The drift of each kind of input. `print(report)` gives a table, and quotes no example.

    Attributes:
        kinds: A `KindReport` for each name.
        notes: Sentences for the reader, such as which kind held the new task back.

    Example:
        >>> model = torch.nn.Linear(4, 3)
        >>> drift = limpet.Drift(model, [torch.randn(8, 4)])
        >>> limpet.Report({"old": drift.report(limit=0.05)}).within_limit
        True
    """

    kinds: dict[str, KindReport]
    notes: list[str] = field(default_factory=list)

    @property
    def within_limit(self) -> bool:
        """Whether every kind that has a limit is within it."""
        return all(kind.within_limit for kind in self.kinds.values())

    @property
    def drift(self) -> float:
        """The largest drift of any kind."""
        return max((kind.drift for kind in self.kinds.values()), default=0.0)

    @property
    def verdict(self) -> str:
        """The result in plain words."""
        return wording.verdict(self)

    def __str__(self) -> str:
        return wording.table(self)

    def to_dict(self, *, examples: bool = True) -> dict[str, Any]:
        """Plain values that JSON can hold. With `examples=False`, every `worst` is empty."""
        kinds = {
            name: asdict(kind if examples else replace(kind, worst=[]))
            | {"within_limit": kind.within_limit}
            for name, kind in self.kinds.items()
        }
        summary = {"verdict": self.verdict, "within_limit": self.within_limit, "drift": self.drift}
        return json.loads(json.dumps(summary | {"kinds": kinds, "notes": self.notes}))

    def save(self, path: str | os.PathLike[str], *, examples: bool = True) -> None:
        """Write a `.json` file, or an `.html` page that needs no network.

        With `examples=False` it quotes no example, and may be uploaded.
        """
        path = Path(path)
        if path.suffix.lower() == ".json":
            content = json.dumps(self.to_dict(examples=examples), indent=2) + "\n"
        elif path.suffix.lower() in (".html", ".htm"):
            content = page.render(self, examples=examples)
        else:
            raise BadValueError(f"A report is saved as .html or .json, but the path is {path}.")
        with replacing(path, make_folder=True) as partial:
            partial.write_text(content, encoding="utf-8", errors="replace")
