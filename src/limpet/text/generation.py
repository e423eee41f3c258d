"""Exact sampling from a causal language model, for many prompts at once."""

import copy
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from limpet.distributed.gathering import whole_weights
from limpet.distributed.processes import Processes
from limpet.errors import NotFiniteError
from limpet.support.modes import evaluating
from limpet.support.sequences import common_length
from limpet.support.shapes import few_shapes
from limpet.text import models
from limpet.weights.base_model import learns_a_prompt
from limpet.weights.parameters import unwrap

_MOST_ROWS = 128
_MOST_CACHED_TOKENS = 32768
_TOKENS_WORTH_A_PASS = 48
"""What a forward pass costs before it reads a token."""
_SHORTEST_PREFIX = 4
_CACHE_NAMES = ("cache", "past_key_values")  # Transformers has renamed it
_WINDOW_NAMES = ("sliding_window", "window_size", "attention_chunk_size")
_ATTENTION_CACHES = {"DynamicLayer", "DynamicSlidingWindowLayer"}


@dataclass
class _Row:
    tokens: list[int]
    """The prompt, and then what is written."""
    uniforms: list[float]
    """One for each token still to write, the next last. So batching does not change the draws."""
    shared: int = 0
    """How many of its first tokens are in the common prefix's cache."""
    written: list[int] = field(default_factory=list)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.shared


def generate(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    lengths: Sequence[int],
    *,
    ends: Collection[int],
    generator: torch.Generator,
    group: Any = None,
) -> list[list[int]]:
    """For each prompt, up to its length in tokens from `softmax(logits)`, or through one of `ends`.

    The processes of `group` pass the same arguments, share the work, and all get the whole result.
    """
    # Drawn on the CPU, so that the device does not change them. Zero would pick a barred token.
    uniforms = 1 - torch.rand(sum(lengths), generator=generator, device="cpu", dtype=torch.float32)
    parts = zip(prompts, uniforms.split(list(lengths)) if prompts else (), strict=True)
    rows = {i: _Row(list(prompt), own.tolist()[::-1]) for i, (prompt, own) in enumerate(parts)}
    processes = Processes(group)
    share = {i: row for i, row in rows.items() if i % processes.size == processes.rank}
    with processes.all_or_none(), inference(model):
        _Sampler(unwrap(model), ends).write([row for row in share.values() if row.uniforms])
    written = processes.union({i: row.written for i, row in share.items()})
    return [written[i] for i in rows]


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """For a model of Transformers, which may be sharded."""
    with whole_weights(model), evaluating(model), torch.no_grad(), ExitStack() as stack:
        stack.enter_context(few_shapes(model))
        # Given a slice of positions, torch would copy a frozen head's weight for each text.
        if (head := models.transformer(model).get_output_embeddings()) is not None:
            stack.enter_context(head.register_forward_pre_hook(_contiguous))
        yield


def _contiguous(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each.clone(memory_format=torch.contiguous_format) for each in inputs)


class _Sampler:
    def __init__(self, model: nn.Module, ends: Collection[int]) -> None:
        self._model, self._ends = model, ends
        self._device = next(model.parameters()).device
        accepted = models.input_names(model)
        wanted = {"use_cache": True, "logits_to_keep": 1}
        self._options = {name: value for name, value in wanted.items() if name in accepted}
        # PEFT would put a learned prompt before every new token, and it ignores positions.
        prompted = learns_a_prompt(model)
        self._after_prefill = models.transformer(model) if prompted else model
        self._pads = "position_ids" in accepted and not prompted
        self._prefix_cache: dict[str, Any] = {}

    def write(self, rows: list[_Row]) -> None:
        self._read_common_prefix(rows)
        total = sum(len(row.uniforms) for row in rows)
        with tqdm(desc="Writing", total=total, disable=None, delay=2, leave=False) as bar:
            for batch in self._batches(rows):
                self._write_batch(batch, bar)

    def _read_common_prefix(self, rows: list[_Row]) -> None:
        """Padding then lies after the prefix, which only attention without a window allows."""
        longest = 2 * max((len(row.tokens) + len(row.uniforms) for row in rows), default=0)
        windows = [models.setting(self._model, name) or longest for name in _WINDOW_NAMES]
        prefix = _prefix_of_most([row.tokens[:-1] for row in rows])
        if not self._pads or min(windows) < longest or len(prefix) < _SHORTEST_PREFIX:
            return
        cache = _cache(self._model(input_ids=self._tensor([prefix]), **self._options))
        layers = [layer for each in cache.values() for layer in getattr(each, "layers", [None])]
        if layers and {type(layer).__name__ for layer in layers} <= _ATTENTION_CACHES:
            self._prefix_cache = cache
            for row in rows:
                row.shared = common_length(prefix, row.tokens[:-1])

    def _batches(self, rows: list[_Row]) -> Iterator[list[_Row]]:
        """Of similar lengths. A batch ends where its padding would cost more than another batch."""
        batch: list[_Row] = []
        for row in sorted(rows, key=lambda row: row.unread + len(row.uniforms)):
            joined = [*batch, row]
            width, steps = self._width(joined), max(len(each.uniforms) for each in joined)
            padding = sum(max(0, width - each.unread) for each in joined)
            cached = len(joined) * max(len(each.tokens) + len(each.uniforms) for each in joined)
            full = len(joined) > _MOST_ROWS or cached > _MOST_CACHED_TOKENS
            if batch and (full or padding > steps * _TOKENS_WORTH_A_PASS):
                yield batch
                joined = [row]
            batch = joined
        yield from [batch] if batch else []

    def _width(self, rows: list[_Row]) -> int:
        """How many tokens the first pass reads. Longer prompts are read on, a token a pass.

        It is the least that adds no pass to those of the longest text.
        """
        shortest = min(row.unread for row in rows)
        if not self._pads:
            return shortest
        steps = max(len(row.uniforms) for row in rows)
        return max(shortest, max(row.unread + len(row.uniforms) for row in rows) - steps)

    def _write_batch(self, rows: list[_Row], bar: Any) -> None:
        width, cache = self._width(rows), copy.deepcopy(self._prefix_cache)
        cached = 0
        for each in cache.values():
            cached = each.get_seq_length()
            each.reorder_cache(self._tensor([0] * len(rows)))
        read = [row.tokens[row.shared : row.shared + width] for row in rows]
        tokens = self._tensor([own[:1] * (width - len(own)) + own for own in read])
        mask = self._tensor(
            [
                [1] * row.shared + [0] * (cached - row.shared + width - len(own)) + [1] * len(own)
                for row, own in zip(rows, read, strict=True)
            ]
        )
        places = [row.shared + len(own) for row, own in zip(rows, read, strict=True)]
        model, new = self._model, width
        while rows:
            inputs = {"input_ids": tokens[:, -new:]}
            if self._pads:
                positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -new:]
                inputs |= {"attention_mask": mask, "position_ids": positions}
            elif not cache:
                inputs["attention_mask"] = mask
            outputs = model(**inputs, **cache, **self._options)
            logits = outputs[0] if isinstance(outputs, tuple) else outputs.logits
            drawn = _draw(logits[:, -1], [row.uniforms[-1] for row in rows])
            for row, place, token in zip(rows, places, drawn, strict=True):
                if place == len(row.tokens):
                    row.tokens.append(token)
                    row.written.append(token)
                    done = len(row.uniforms) if token in self._ends else 1
                    del row.uniforms[-done:]
                    bar.update(done)

            cache = _cache(outputs)
            going = [i for i, row in enumerate(rows) if row.uniforms]
            if 0 < len(going) < len(rows):
                index = self._tensor(going)
                tokens, mask = tokens[index], mask[index]
                for each in cache.values():
                    each.reorder_cache(index)
            rows, places = [rows[i] for i in going], [places[i] + 1 for i in going]
            if rows:
                last = [
                    row.tokens[place - 1 : place] for row, place in zip(rows, places, strict=True)
                ]
                tokens = torch.cat([tokens, self._tensor(last)], 1)
                mask = nn.functional.pad(mask, (0, 1), value=1)
            # A model with another kind of state is given the whole text again.
            model, new = (self._after_prefill, 1) if cache else (self._model, tokens.shape[1])

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device="cpu").to(self._device, non_blocking=True)


def _prefix_of_most(prompts: list[list[int]]) -> list[int]:
    """The longest that more than half of the prompts begin with."""
    least, prefix = max(2, len(prompts) // 2 + 1), list[int]()
    while counts := Counter(p[len(prefix)] for p in prompts if len(p) > len(prefix)):
        token, count = counts.most_common(1)[0]
        if count < least:
            break
        prompts = [p for p in prompts if p[len(prefix) : len(prefix) + 1] == [token]]
        prefix.append(token)
    return prefix


def _cache(outputs: Any) -> dict[str, Any]:
    found: Any = getattr(outputs, "items", list)()
    return {k: v for k, v in found if k in _CACHE_NAMES and hasattr(v, "reorder_cache")}


def _draw(logits: Tensor, uniforms: list[float]) -> list[int]:
    """By the inverse of the cumulative distribution, with one wait for the device."""
    cumulative = logits.softmax(-1, dtype=torch.float32).cumsum_(-1)
    total = cumulative[:, -1:]
    places = torch.tensor(uniforms, dtype=torch.float32, device="cpu")[:, None]
    drawn = torch.searchsorted(cumulative, places.to(total.device, non_blocking=True) * total)
    tokens = drawn.where(total.isfinite(), -1).flatten().tolist()
    if -1 in tokens:
        raise NotFiniteError(
            "The model's logits hold NaN or infinity, so it cannot write. Check its weights, and "
            "use bfloat16 or float32 in place of float16."
        )
    return tokens
