"""A language model with all that it needs to write one of its own kinds."""

import random
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from limpet.text import models
from limpet.text.encoding import Example, opened
from limpet.text.generation import generate, inference
from limpet.weights.parameters import unwrap

Sides = tuple[list[Example], list[Example]]
"""The held-out examples, and those to train on."""


class Writer:
    """Its draws depend on `seed` alone, and are the same in each process of `group`."""

    def __init__(
        self, model: nn.Module, tokenizer: Any, seed: int | str, group: Any = None
    ) -> None:
        self.model, self.tokenizer, self.group = model, tokenizer, group
        self.context = models.context_length(model)
        self._vocabulary = models.vocabulary_size(model)
        self.draws = random.Random(seed)

    def write(
        self, prompts: Sequence[Sequence[int]], lengths: Sequence[int], ends: Collection[int] = ()
    ) -> list[list[int]]:
        """Each text ends at one of the model's end tokens or of `ends`, or with the context."""
        pairs = zip(prompts, lengths, strict=True)
        return generate(
            self.model,
            prompts,
            [max(0, min(length, self.context - len(prompt))) for prompt, length in pairs],
            ends={*ends, *models.end_tokens(self.model, self.tokenizer)},
            generator=torch.Generator().manual_seed(self.draws.getrandbits(62)),
            group=self.group,
        )

    def logits(self, tokens: Sequence[int], last: int) -> Tensor:
        """At the last positions of one text. If the model is sharded, every process calls this."""
        model = self.model
        ids = torch.tensor([tokens], device=next(model.parameters()).device)
        options = {"logits_to_keep": last} if "logits_to_keep" in models.input_names(model) else {}
        with inference(model):
            outputs = unwrap(model)(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        return outputs[0][0, -last:].float()

    def random_token(self) -> int:
        """Not a special one, which the model may never have learned."""
        size = min(self.tokenizer.vocab_size, self._vocabulary)
        tokens = [self.draws.randrange(size) for _ in range(16)]
        return next((token for token in tokens if self.text([token])), tokens[0])

    def random_start(self) -> list[int]:
        return [*opened(self.tokenizer, ""), self.random_token()]

    def text(self, tokens: Sequence[int], *, special: bool = False) -> str:
        """A model may write a spare token, which its tokenizer lacks."""
        known = [token for token in tokens if token < self._tokens]
        return self.tokenizer.decode(known, skip_special_tokens=not special)

    @cached_property
    def _tokens(self) -> int:
        return len(self.tokenizer)
