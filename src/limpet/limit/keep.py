"""What the caller says about one kind of input."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol

from limpet.data.predictions import Forward
from limpet.errors import BadTypeError
from limpet.likelihoods import Likelihood
from limpet.support.arguments import check_choice, check_number


class Cache(Protocol):
    """States of tensors and strings, by a digest of all that they depend on."""

    def get(self, key: str) -> Mapping[str, Any] | None: ...

    def put(self, key: str, state: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class Keep:
    """One kind of input on which a model should stay as it is, with a limit of its own.

        mean over the kind's predictions of KL(p_reference ‖ p_model) ≤ max_drift

    Args:
        examples: Batches, as for `Drift`. The trainers and `own_kinds` also take strings, chats
            and rows. Without examples, it changes only the limit of one of a model's own kinds.
        max_drift: In nats a prediction. By default, that of the run.
        reference: `"start"` compares with the model as it is now, and `"base"` with its adapters
            switched off.
        likelihood: What the outputs mean, as for `Drift`.
        forward: How to run the model on a batch, as for `Drift`.
        whole_batches: Never cut a batch, for its examples depend on each other.
        held_out: Batches to measure the drift on. By default, a part of `examples` is set aside.
        digest: Identifies the examples when a run resumes. By default, a hash of the batches.
        private: Whether the examples are the user's, which no checkpoint or cache may hold. It is
            false for the text that a model writes unprompted.
        decode: Gives the text of each of some token ids, for a report's worst examples.
        cache: Where the reference model's predictions may be stored, unless they are private.

    Example:
        >>> old = [torch.randn(64, 4)]
        >>> keep = {"loosely": old, "tightly": limpet.Keep(old, max_drift=0.01)}
    """

    examples: Any = field(default=None, repr=False)
    _: KW_ONLY
    max_drift: float | None = None
    reference: str = "start"
    likelihood: Likelihood | None = None
    forward: Forward | None = None
    whole_batches: bool = False
    held_out: Any = field(default=None, repr=False)
    digest: str | None = field(default=None, repr=False)
    private: bool = True
    decode: Callable[[Sequence[int]], list[str]] | None = field(default=None, repr=False)
    cache: Cache | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.max_drift is not None:
            check_number("max_drift", self.max_drift, zero=False)
        check_choice("reference", self.reference, ["start", "base"])


def as_kinds(keep: Any) -> dict[str, Keep]:
    """Each kind by name, but for those that are `None`. Examples without a name are `"kept"`."""
    if keep is None:
        return {}
    named = keep if isinstance(keep, Mapping) else {"kept": keep}
    for name in named:
        if not isinstance(name, str) or not name:
            raise BadTypeError(f"The keys of `keep` must be names, but one is {name!r}.")
    return {
        name: kind if isinstance(kind, Keep) else Keep(kind)
        for name, kind in named.items()
        if kind is not None
    }
