"""Measuring a tuned model against its base."""

import logging
from contextlib import nullcontext, suppress
from functools import cache, partial
from typing import Any

from torch import nn

from limpet.comparison.answers import Side, with_answers
from limpet.comparison.architectures import require_comparable, running_the_tuned_model
from limpet.data.batches import Batch
from limpet.data.nesting import tensors
from limpet.drift import Report
from limpet.errors import BadTypeError, BadValueError
from limpet.limit.caching import cached_drift
from limpet.limit.keep import Keep, as_kinds
from limpet.support.arguments import check_count, check_number
from limpet.task.finished import check_data_arguments
from limpet.weights.base_model import adapters_off, has_adapters
from limpet.weights.digest import model_digest
from limpet.weights.parameters import require_module, unwrap

_MOST_OF_A_STREAM = 4096

_log = logging.getLogger("limpet")


def compare(
    base: nn.Module | None,
    tuned: nn.Module,
    keep: Any,
    *,
    max_drift: float | None = None,
    answer_tokens: int = 24,
) -> Report:
    """How far a tuned model's predictions are from its base's, for each kind of input.

        drift = mean over a kind's predictions of KL(p_base ‖ p_tuned)

    Neither model is changed. They may be on different devices, and one may be quantised.

    Args:
        base: The model before tuning. With `None` it is `tuned` with its adapters switched off.
        tuned: A language model, classifier, regressor or embedding model.
        keep: Batches or a `Keep`, or a dict of them by name, as `own_kinds` gives. Of a `Keep` with
            `held_out`, only that is read, and of a stream the first 4,096 examples.
        max_drift: The limit of each kind that has none of its own.
        answer_tokens: How many tokens both language models write for the prompts that drifted
            most, to be shown side by side. Zero writes none.

    Example:
        >>> base, tuned = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3)
        >>> report = limpet.compare(base, tuned, {"old": [torch.randn(64, 4)]}, max_drift=0.01)
        >>> report.within_limit
        False

    Reference: llama.cpp's `llama-perplexity --kl-divergence`, for the statistics.
    """
    require_module(tuned)
    if max_drift is not None:
        check_number("max_drift", max_drift, zero=False)
    if answer_tokens != 0:
        check_count("answer_tokens", answer_tokens)
    if not (kinds := as_kinds(keep)):
        raise BadValueError("`keep` holds no kind of input to compare the models on.")
    batches = {name: _batches(name, kind) for name, kind in kinds.items()}

    if base is not None:
        require_module(base)
    # PEFT puts its layers into the model that it is given, which is then no longer the base.
    if base is None or (has_adapters(tuned) and unwrap(base) in tuned.modules()):
        base, as_base = tuned, partial(adapters_off, tuned)
    else:
        require_comparable(base, tuned)
        as_base = nullcontext  # type: ignore[assignment]

    reports, digest = {}, cache(partial(model_digest, base))
    _log.info("Recording the base model's predictions")
    with as_base():
        drifts = {n: cached_drift(base, kind, batches[n], digest) for n, kind in kinds.items()}
    for name, kind in kinds.items():
        _log.info("Comparing the models on %s", name)
        limit = kind.max_drift or max_drift
        with running_the_tuned_model(name):
            reports[name] = drifts[name].for_model(tuned).report(limit=limit, decode=kind.decode)
    if answer_tokens:
        decoders = {name: kind.decode for name, kind in kinds.items() if kind.decode}
        models: dict[str, Side] = {"base": (base, as_base), "tuned": (tuned, nullcontext)}
        reports = with_answers(reports, decoders, models, answer_tokens)
    return Report(reports)


def _batches(name: str, kind: Keep) -> list[Batch]:
    given = kind.examples if kind.held_out is None else kind.held_out
    check_data_arguments(given, kind.likelihood, kind.forward)
    is_stream = True
    with suppress(TypeError):  # a DataLoader over a stream has no length after all
        is_stream = len(given) < 0
    found, examples = [], 0
    for batch in () if given is None else given:
        rows = next((len(tensor) for tensor in tensors(batch) if tensor.ndim), None)
        if rows is None and kind.forward is None:
            raise BadTypeError(
                f"The kind {name!r} needs batches of tensors. Make them from strings, chats or "
                "rows with `own_kinds(model, tokenizer, keep)` of limpet.integrations.transformers."
            )
        found.append(batch)
        examples += rows or 1
        if is_stream and examples >= _MOST_OF_A_STREAM:
            break
    if not found:
        raise BadValueError(f"The kind {name!r} has no examples. A generator may be used up.")
    return found
