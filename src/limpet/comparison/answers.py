"""Both models' answers to the prompts that drifted most."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from limpet.data import huggingface
from limpet.distributed.gathering import whole_weights
from limpet.drift import KindReport
from limpet.drift.summary import Decode
from limpet.support.modes import evaluating
from limpet.weights.parameters import unwrap

_ANSWERED = 3
_SHORTEST_PROMPT = 4  # fewer tokens only open a document

Side = tuple[nn.Module, Callable[[], AbstractContextManager[Any]]]
"""A model, and the context in which it is that side of the comparison."""

_log = logging.getLogger("limpet")


def with_answers(
    reports: Mapping[str, KindReport],
    decoders: Mapping[str, Decode],
    models: Mapping[str, Side],
    tokens: int,
) -> dict[str, KindReport]:
    chosen = [
        (name, place, example.prompt_ids)
        for name in decoders
        for place, example in enumerate(reports[name].worst[:_ANSWERED])
        if len(example.prompt_ids) >= _SHORTEST_PROMPT and example.drift > 0
    ]
    if not chosen or not all(hasattr(unwrap(model), "generate") for model, _ in models.values()):
        return dict(reports)
    _log.info("Writing both models' answers to %d prompts", len(chosen))
    written = {}
    for side, (model, context) in models.items():
        with context(), whole_weights(model), evaluating(model), torch.no_grad():
            written[side] = _greedy(unwrap(model), [prompt for *_, prompt in chosen], tokens)
    worst = {name: list(report.worst) for name, report in reports.items()}
    for i, (name, place, _) in enumerate(chosen):
        answers = {
            side: "".join(decoders[name](each[i][0])) + "…" * each[i][1]
            for side, each in written.items()
        }
        worst[name][place] = replace(worst[name][place], answers=answers)
    return {name: replace(report, worst=worst[name]) for name, report in reports.items()}


def _greedy(model: Any, prompts: Sequence[list[int]], tokens: int) -> list[tuple[list[int], bool]]:
    """Each answer without its end token, and whether it was cut short."""
    width, ends = max(map(len, prompts)), huggingface.end_tokens(model)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    padded = [[[0] * (width - len(p)) + row for row in (p, [1] * len(p))] for p in prompts]
    ids, mask = torch.tensor(padded, device=next(model.parameters()).device).unbind(1)
    rows = model.generate(
        input_ids=ids,
        attention_mask=mask,
        max_new_tokens=max(1, min(tokens, (context or width + tokens) - width)),
        do_sample=False,
        num_beams=1,
        use_cache=True,
        eos_token_id=ends or None,
        pad_token_id=ends[0] if ends else 0,
    )[:, width:].tolist()
    stops = [next((i for i, token in enumerate(row) if token in ends), None) for row in rows]
    return [(row[:stop], stop is None) for row, stop in zip(rows, stops, strict=True)]
