"""Text that a language model writes itself, to stand in for the data that it was trained on."""

import inspect
import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from limpet.errors import BadTypeError, BadValueError, NotFiniteError, UnsupportedError
from limpet.extend import whole_weights
from limpet.support.arguments import check_count
from limpet.support.modes import evaluating
from limpet.support.progress import Progress
from limpet.text import prompts as openings
from limpet.text.prompts import Opening, Prompt

_WRITTEN_TOGETHER = 64
_CACHED_TOKENS = 8192
_BATCH_SIZE = 4
_IGNORED = -100
_CACHE_NAMES = ("cache", "past_key_values")  # Transformers has renamed it


def own_text(
    model: nn.Module,
    tokenizer: Any,
    *,
    examples: int = 128,
    tokens: int = 64,
    prompts: Iterable[Prompt] | None = None,
    generator: torch.Generator | None = None,
) -> list[dict[str, Tensor]]:
    """Texts drawn from the model's own distribution, for `Penalty.consolidate` and `Drift`.

    Each token is drawn from `softmax(logits)`, with no temperature, top-k or top-p, whatever the
    generation config says. A chat model writes conversations in its template: a user's turn and
    then the answer. The model is left as it was. If it is sharded, every process calls this.

    Args:
        model: A causal language model of Transformers, with or without adapters.
        tokenizer: Its tokenizer or processor.
        examples: How many texts to write.
        tokens: The length of a text, apart from its prompt and template. It is shorter if the
            model ends it, or if the context is full.
        prompts: Beginnings to go on from or, for a chat model, users' messages or lists of
            messages to answer. They are used in turn, or drawn if there are more than `examples`.
        generator: The source of the draws. By default, torch's own stream.

    Returns:
        Batches with `input_ids`, `attention_mask` and `labels`. Only what the model wrote has a
        label, so prompts, templates and padding do not count.

    Example:
        >>> penalty.consolidate(own_text(model, tokenizer))
        >>> drift = limpet.Drift(model, own_text(model, tokenizer, examples=64))
    """
    examples, tokens = check_count("examples", examples), check_count("tokens", tokens)
    if not isinstance(generator, torch.Generator | None):
        raise BadTypeError(f"`generator` must be a torch.Generator, but got {generator!r}.")
    language_model, tokenizer = require_writer(model, tokenizer)
    seed = torch.randint(2**62, (), generator=generator, device=getattr(generator, "device", "cpu"))
    draws = torch.Generator().manual_seed(int(seed))
    if prompts is None:
        starts = [openings.unprompted(language_model, tokenizer)] * examples
    else:
        chosen = _choose(prompts, examples, draws)
        starts = [openings.prompted(language_model, tokenizer, prompt) for prompt in chosen]
    ends = openings.end_tokens(language_model, tokenizer)
    if starts[0].handover and starts[0].handover[0] in tokenizer.added_tokens_decoder:
        ends.add(starts[0].handover[0])
    config = language_model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or math.inf
    texts = [_Text(start, tokens, context, ends) for start in starts]

    # Texts that begin alike are written together, and keep their order in the result.
    waiting = sorted(texts, key=lambda text: len(text.given))
    size = min(_WRITTEN_TOGETHER, max(1, _CACHED_TOKENS // (len(waiting[-1].given) + tokens)))
    progress = Progress(activity="writing")
    with closing(progress), whole_weights(model), evaluating(model), torch.no_grad():
        for first in range(0, examples, size):
            progress.start_batch(first // size + 1, math.ceil(examples / size))
            _write(model, language_model, waiting[first : first + size], draws, progress)
    padding = tokenizer.pad_token_id
    if padding is None or padding >= getattr(config, "vocab_size", math.inf):
        padding = texts[0].tokens[0]
    return [_batch(texts[i : i + _BATCH_SIZE], padding) for i in range(0, examples, _BATCH_SIZE)]


def require_writer(model: nn.Module, tokenizer: Any) -> tuple[Any, Any]:
    """The language model inside any wrappers, and the tokenizer inside any processor."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner: Any = next((m for m in modules if hasattr(type(m), "can_generate")), None)
    if inner is None or not inner.can_generate() or inner.config.is_encoder_decoder:
        raise UnsupportedError(
            f"A {type(inner or model).__name__} is no causal language model, so it cannot write "
            "its own text. Give it examples of what it should keep: `trainer.consolidate(old)` "
            "before `train()`, or `penalty.consolidate(old)` and `Drift(model, more_old)`."
        )
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if not hasattr(tokenizer, "eos_token_id"):
        raise BadTypeError(
            f"The model needs its tokenizer to write its own text, but got {tokenizer!r}. In a "
            "trainer, pass it as `processing_class=`, or call `trainer.consolidate(old)` first."
        )
    return inner, tokenizer


def _choose(prompts: Iterable[Prompt], examples: int, draws: torch.Generator) -> list[Prompt]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise BadTypeError(f"`prompts` must be a list, but got a {type(prompts).__name__}.")
    listed = list(prompts)
    if not listed:
        raise BadValueError("`prompts` is empty. Leave it out to let the model begin by itself.")
    if len(listed) > examples:
        return [listed[i] for i in torch.randperm(len(listed), generator=draws)[:examples].tolist()]
    return [listed[i % len(listed)] for i in range(examples)]


class _Text:
    """Grows by a token at a time: a given one if any is waiting, and else the model's."""

    def __init__(self, opening: Opening, length: int, context: float, ends: set[int]) -> None:
        room = context - len(opening.tokens) - len(opening.handover)
        if room < 1:
            raise BadValueError(
                f"A prompt or template of {context - room} tokens fills the model's context of "
                f"{context}, and leaves it no room to write. Give shorter `prompts`."
            )
        self.given = deque(opening.tokens)
        self.tokens: list[int] = []
        self.labels: list[int] = []
        self._handover, self._ends = opening.handover, ends
        # A bare start token is part of the text, and no prompt.
        self._left = int(min(room, max(1, length - (not opening.prompted))))
        self._left_for_answer = (self._left + 1) // 2

    @property
    def finished(self) -> bool:
        return not self._left

    def extend(self, drawn: int) -> None:
        if self.finished:
            return
        if self._handover and not self.given and self._left <= self._left_for_answer:
            self._hand_over(0)
        if self.given:
            self.tokens.append(self.given.popleft())
            self.labels.append(_IGNORED)
            return
        self.tokens.append(drawn)
        self.labels.append(drawn)
        self._left -= 1
        if drawn in self._ends and self._handover:
            self._hand_over(drawn == self._handover[0])
        elif drawn in self._ends:
            self._left = 0

    def _hand_over(self, written_already: int) -> None:
        self.given.extend(self._handover[written_already:])
        self._handover = ()


def _write(
    model: nn.Module,
    language_model: Any,
    texts: Sequence[_Text],
    draws: torch.Generator,
    progress: Progress,
) -> None:
    """All texts advance in step, so none needs padding on the left or positions of its own."""
    for _ in range(min(len(text.given) for text in texts)):
        for text in texts:
            text.extend(0)
    device = next(model.parameters()).device
    accepted = inspect.signature(language_model.forward).parameters
    options = {k: v for k, v in {"use_cache": True, "logits_to_keep": 1}.items() if k in accepted}
    tokens = torch.tensor([text.tokens for text in texts], device=device)
    cache: dict[str, Any] = {}
    while not all(text.finished for text in texts):
        if cache:
            outputs = model(input_ids=tokens[:, -1:], **cache, **options)
        else:
            outputs = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options)
        # A model with another kind of state is given the whole text again.
        cache = {k: v for k, v in getattr(outputs, "items", list)() if k in _CACHE_NAMES}
        logits = outputs[0] if isinstance(outputs, tuple) else outputs.logits
        for text, drawn in zip(texts, _draw(logits[:, -1], draws), strict=True):
            text.extend(drawn)
        tokens = torch.cat([tokens, tokens.new_tensor([text.tokens[-1:] for text in texts])], 1)
        progress.advance()
    progress.advance(len(texts))


def _draw(logits: Tensor, draws: torch.Generator) -> list[int]:
    cumulative = logits.float().softmax(-1).cumsum(-1)
    if not cumulative[:, -1].isfinite().all():
        raise NotFiniteError(
            "The model's logits hold NaN or infinity, so it cannot write. Check its weights, and "
            "use bfloat16 or float32 in place of float16."
        )
    # Drawn on the CPU, so that the device does not change them. Zero would pick a barred token.
    uniform = 1 - torch.rand(len(logits), 1, generator=draws, device="cpu", dtype=torch.float32)
    places = uniform.to(cumulative.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, places).flatten().tolist()


def _batch(texts: Sequence[_Text], padding: int) -> dict[str, Tensor]:
    length = max(len(text.tokens) for text in texts)

    def padded(rows: Iterable[list[int]], value: int) -> Tensor:
        return torch.tensor([row + [value] * (length - len(row)) for row in rows], device="cpu")

    return {
        "input_ids": padded((text.tokens for text in texts), padding),
        "attention_mask": padded(([1] * len(text.tokens) for text in texts), 0),
        "labels": padded((text.labels for text in texts), _IGNORED),
    }
