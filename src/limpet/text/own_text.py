"""Text that a language model writes itself, to stand in for the data that it was trained on."""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from limpet.errors import BadTypeError, BadValueError
from limpet.support.arguments import check_count
from limpet.text import models
from limpet.text.chats import Message, chat_format, has_template, is_chat, template_options
from limpet.text.encoding import answered, batched, extended, opened
from limpet.text.writer import Writer

Prompt = str | Sequence[Message]


def own_text(
    model: nn.Module,
    tokenizer: Any,
    *,
    examples: int = 128,
    tokens: int = 64,
    prompts: Iterable[Prompt] | None = None,
    template: bool = True,
    tools: Sequence[Any] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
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
        template: If false, a chat model writes plain documents too. Without prompts, every second
            one then goes on from a random token.
        tools: For the chat template, as in `apply_chat_template`.
        chat_template_kwargs: Its other arguments, such as `enable_thinking`.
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
    _, tokenizer = models.require_writer(model, tokenizer)
    options = template_options(tools, chat_template_kwargs)
    chats = template and has_template(tokenizer)
    if options and not chats:
        raise BadValueError(
            "`tools` and `chat_template_kwargs` are for a chat template, but the tokenizer has "
            "none or `template` is false. Leave them out."
        )
    seed = torch.randint(2**62, (), generator=generator, device=getattr(generator, "device", "cpu"))
    writer = Writer(model, tokenizer, int(seed))
    ends = chat_format(tokenizer).turn_ends if chats else set()

    def room(prompt: Sequence[int], wanted: int) -> int:
        if len(prompt) >= (context := writer.context):
            raise BadValueError(
                f"A prompt or template of {len(prompt)} tokens fills the model's context of "
                f"{context}, and leaves it no room to write. Give shorter `prompts`."
            )
        return min(max(1, wanted), context - len(prompt))

    before, between = chat_format(tokenizer).around_request(options) if chats else ([], [])
    if prompts is not None:
        chosen = _choose(prompts, examples, writer.draws)
        given = [_tokens(tokenizer, prompt, chats, options) for prompt in chosen]
        texts = [answered(own or [models.start_token(model, tokenizer)], []) for own in given]
        lengths = [room(text["input_ids"], tokens) for text in texts]
    elif between:
        before = before or [models.start_token(model, tokenizer)]
        length = room(before + between, tokens)
        request_ends = ends | set(filter(chat_format(tokenizer).is_special, between[:1]))
        texts, lengths = [], []
        for request in writer.write([before] * examples, [length // 2] * examples, request_ends):
            rest = between[request[-1:] == between[:1] :]
            texts.append(extended(answered(before, request), rest, counted=False))
            lengths.append(length - len(request))
    else:
        given = [[models.start_token(model, tokenizer)]] * examples
        if not template and has_template(tokenizer):  # its start token may only begin chats
            given[1::2] = [writer.random_start() for _ in range(examples // 2)]
        texts = [answered(own, []) for own in given]
        lengths = [room(own, tokens - len(own)) for own in given]
    written = writer.write([text["input_ids"] for text in texts], lengths, ends)
    texts = [extended(text, more) for text, more in zip(texts, written, strict=True)]
    return batched(texts, models.padding_token(model, tokenizer))


def _choose(prompts: Iterable[Prompt], examples: int, draws: random.Random) -> list[Prompt]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise BadTypeError(f"`prompts` must be a list, but got a {type(prompts).__name__}.")
    listed = list(prompts)
    if not listed:
        raise BadValueError("`prompts` is empty. Leave it out to let the model begin by itself.")
    if len(listed) > examples:
        return draws.sample(listed, examples)
    return [listed[i % len(listed)] for i in range(examples)]


def _tokens(tokenizer: Any, prompt: Any, chats: bool, options: Mapping[str, Any]) -> list[int]:
    if isinstance(prompt, str) and not chats:
        return opened(tokenizer, prompt)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not is_chat(messages):
        raise BadTypeError(
            "Each of `prompts` must be a string, or a list of messages with a role and a content, "
            f"but one is a {type(prompt).__name__}."
        )
    return chat_format(tokenizer).render(messages, prompt=True, options=options)
