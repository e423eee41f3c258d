"""Grouping examples into forward passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from limpet.data import batches
from limpet.data.batches import Batch, Whole
from limpet.data.huggingface import is_text
from limpet.drift.micro_batches import MicroBatch
from limpet.drift.outcomes import Outcomes

NEIGHBOURS = 32
"""Embeddings are compared in groups of at least this many examples."""
_CPU_TOKENS, _ACCELERATOR_TOKENS = 2048, 8192
_TEXT_PADDING = {"input_ids": 0, "attention_mask": 0, "labels": -100}

Selection = Sequence[tuple[int, MicroBatch]]
"""Each with the index of its first example."""


@dataclass(frozen=True)
class Pass:
    """Examples that are compared at once. Only embeddings take more than one micro-batch."""

    indices: list[int]
    parts: list[MicroBatch]


def is_plain_text(batch: Batch) -> bool:
    """Tokens, and at most a mask and labels of the same shape."""
    return (
        is_text(batch)
        and batch.keys() <= _TEXT_PADDING.keys()
        and batch["input_ids"].ndim == 2
        and all(getattr(v, "shape", None) == batch["input_ids"].shape for v in batch.values())
    )


def text_groups(shapes: Sequence[tuple[int, int]], device: torch.device) -> Iterator[list[int]]:
    """From each text's kept outcomes and length: texts of like length, and not too many tokens."""
    most = _CPU_TOKENS if device.type == "cpu" else _ACCELERATOR_TOKENS
    group: list[int] = []
    for text in sorted(range(len(shapes)), key=shapes.__getitem__):
        kept, length = shapes[text]
        if group and (kept != shapes[group[0]][0] or length * (len(group) + 1) > most):
            yield group
            group = []
        group.append(text)
    yield from [group] * bool(group)


def lengths(counted: Tensor) -> list[int]:
    """Of each text, up to the last token that is predicted."""
    return (counted * torch.arange(2, counted.shape[1] + 2, device="cpu")).amax(1).tolist()


def join_texts(texts: Sequence[Batch]) -> dict[str, Tensor]:
    """Padding on the right changes nothing that a causal model predicts."""
    length = max(text["input_ids"].shape[1] for text in texts)
    columns: dict[str, list[Tensor]] = {key: [] for key in _TEXT_PADDING}
    for text in texts:
        ids = text["input_ids"]
        whole = {"attention_mask": torch.ones_like(ids), "labels": ids, **text}
        for key, value in _TEXT_PADDING.items():
            columns[key].append(F.pad(whole[key].long(), (0, length - ids.shape[1]), value=value))
    return {key: torch.cat(column) for key, column in columns.items()}


def of_texts(chosen: Selection, device: torch.device, *, few: bool) -> list[Pass]:
    """With `few`, texts share a pass even if they keep different numbers of outcomes."""
    texts = []
    for start, part in chosen:
        assert isinstance(part.reference, Outcomes)
        each = zip(part.reference.split(), lengths(part.reference.counted), strict=True)
        for row, (reference, length) in enumerate(each):
            shape = 0 if few else reference.kept, length
            texts.append(
                (start + row, batches.take(part.batch, slice(row, row + 1)), reference, shape)
            )
    passes = []
    for group in text_groups([shape for *_, shape in texts], device):
        indices, rows, references, _ = zip(*(texts[i] for i in group), strict=True)
        passes.append(
            Pass(list(indices), [MicroBatch(join_texts(rows), Outcomes.join(references))])
        )
    return passes


def of_embeddings(chosen: Selection) -> list[Pass]:
    """Consecutive examples. A last group that is too small goes with the one before it."""
    groups: list[list[tuple[int, MicroBatch]]] = []
    left, room = sum(part.examples for _, part in chosen), 0
    for start, part in chosen:
        done = 0
        while done < part.examples:
            if room <= 0:
                groups.append([])
                room = NEIGHBOURS if left >= 2 * NEIGHBOURS else left
                groups = groups[:-1] if left < NEIGHBOURS and len(groups) > 1 else groups
            groups[-1].append((start + done, some := part.take(done, room)))
            done, room, left = done + some.examples, room - some.examples, left - some.examples
    runs = (of_batches(group, join=True) for group in groups)
    return [Pass([i for p in run for i in p.indices], [p.parts[0] for p in run]) for run in runs]


def of_batches(chosen: Selection, *, join: bool) -> list[Pass]:
    """A pass for each, or with `join` for each run of micro-batches of one form."""
    runs: list[Pass] = []
    for start, part in chosen:
        if not (join and runs and _can_join(runs[-1].parts[0], part)):
            runs.append(Pass([], []))
        runs[-1].indices.extend(range(start, start + part.examples))
        runs[-1].parts.append(part)
    return [Pass(run.indices, [_joined(run.parts)]) for run in runs]


def _can_join(first: MicroBatch, second: MicroBatch) -> bool:
    return (
        not any(isinstance(p.batch, Whole) or not p.reference.can_be_cut for p in (first, second))
        and type(first.reference) is type(second.reference)
        and first.reference.values[0].shape[1:] == second.reference.values[0].shape[1:]
        and batches.can_join(first.batch, second.batch)
    )


def _joined(parts: list[MicroBatch]) -> MicroBatch:
    if len(parts) == 1:
        return parts[0]
    references: list[Any] = [part.reference for part in parts]
    return MicroBatch(batches.join([part.batch for part in parts]), references[0].join(references))
