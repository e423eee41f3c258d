"""An encoder-decoder's answers to inputs that come without one."""

import logging
from typing import Any

import torch

from limpet.distributed.processes import Processes
from limpet.text import models
from limpet.text.encoding import pad
from limpet.text.generation import inference
from limpet.text.writer import Writer
from limpet.weights.parameters import unwrap

MOST_PROMPTS, LONGEST_ANSWER = 256, 96
_WRITTEN_TOGETHER = 16
_SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}


def with_answers(writer: Writer, rows: list[dict[str, Any]], padding: int) -> list[dict[str, Any]]:
    """Each row with `labels`. Answers to text are sampled, and transcripts are greedy."""
    processes, model = Processes(writer.group), writer.model
    start = getattr(models.transformer(model).config, "decoder_start_token_id", None)
    rows = [_without_start(row, start) for row in processes.gather(rows)[0]]
    places = [i for i, row in enumerate(rows) if not row.keys() & {"labels", "decoder_input_ids"}]
    if not places:
        return rows
    if len(places) > MOST_PROMPTS:
        rows, places = rows[: places[MOST_PROMPTS]], places[:MOST_PROMPTS]
    logging.getLogger("limpet").info("Writing the answers to %d inputs", len(places))
    share, answers = places[processes.rank :: processes.size], dict[int, Any]()
    with processes.all_or_none(), inference(model):
        torch.manual_seed(writer.draws.getrandbits(62) + processes.rank)
        for first in range(0, len(share), _WRITTEN_TOGETHER):
            some = share[first : first + _WRITTEN_TOGETHER]
            batch = pad([rows[i] for i in some], padding)
            answers.update(zip(some, _generated(writer, batch), strict=True))
    answers = processes.union(answers)
    return [row | {"labels": answers[i]} if i in answers else row for i, row in enumerate(rows)]


def _without_start(row: dict[str, Any], start: int | None) -> dict[str, Any]:
    """Whisper's tokenizer puts it before the labels, and the model does so again."""
    labels = row.get("labels", ())
    doubled = len(labels) > 1 and labels[0] == start and "decoder_input_ids" not in row
    return row | {"labels": labels[1:]} if doubled else row


def _generated(writer: Writer, batch: dict[str, Any]) -> list[list[int]]:
    """By the model's own `generate`, which knows the tokens that choose a language or a task."""
    inner = models.transformer(writer.model)
    generate = getattr(unwrap(writer.model), "generate", inner.generate)
    context = min(writer.context, getattr(inner.config, "max_target_positions", writer.context))
    inputs = {
        key: value.to(inner.device, inner.dtype if value.is_floating_point() else None)
        for key, value in batch.items()
    }
    sequences = generate(
        **inputs,
        **(_SAMPLING if "input_ids" in batch else {"do_sample": False}),
        num_beams=1,
        num_return_sequences=1,
        max_new_tokens=min(LONGEST_ANSWER, context * 3 // 4),
        return_dict_in_generate=True,
        synced_gpus=False,
    )["sequences"]
    ends, answers = models.end_tokens(inner, writer.tokenizer), []
    for tokens in sequences[:, 1:].tolist():  # the model puts the decoder's start token back
        answers.append(tokens[: next((i + 1 for i, t in enumerate(tokens) if t in ends), None)])
    return answers
