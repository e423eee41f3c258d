"""Chats as tokens, in a tokenizer's template."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from limpet.errors import BadTypeError, BadValueError, LimpetError
from limpet.support.sequences import common_length

Message = Mapping[str, Any]
IGNORED = -100
_CANDIDATE_WORDS = 2000


def turn(role: str, content: Any) -> list[Message]:
    return [{"role": role, "content": content}]


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(message, Mapping) and "role" in message for message in value)
    )


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None)) or _is_mistrals(tokenizer)


def _is_mistrals(tokenizer: Any) -> bool:
    """Mistral's own backend has a chat format in code, and no template."""
    return type(tokenizer).__name__ == "MistralCommonBackend"


def template_options(tools: Any = None, chat_template_kwargs: Any = None) -> dict[str, Any]:
    """For `apply_chat_template`. A table's columns may hold JSON, or None for what is absent."""
    try:
        tools, more = (
            json.loads(value) if isinstance(value, str) and value else value
            for value in (tools, chat_template_kwargs)
        )
        return _without_none({"tools": list(tools or ()) or None, **(more or {})})
    except (ValueError, TypeError) as error:
        raise BadTypeError(
            f"`tools` must be a list and `chat_template_kwargs` a dict, or their JSON ({error})."
        ) from error


def chat_format(tokenizer: Any) -> "ChatFormat":
    if not has_template(tokenizer):
        raise BadValueError(
            "The examples or `prompts` hold chats, but the tokenizer has no chat template. Set "
            "`tokenizer.chat_template`, or pass strings."
        )
    return _chat_format(
        tokenizer, str(getattr(tokenizer, "chat_template", "")), tokenizer.eos_token
    )


@lru_cache(maxsize=4)
def _chat_format(tokenizer: Any, *_key: str) -> "ChatFormat":
    return ChatFormat(tokenizer)


class ChatFormat:
    """Finds a template's parts by rendering chats that differ in one word."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._words = one, _ = _two_words(tokenizer)
        self._takes_blocks = False
        self._takes_blocks = not self._shows([], "user", [])
        self.takes_system = self._shows([], "system", turn("user", one))
        asked = turn("user", one)
        self._closing = self._around(asked, "assistant", [], False)[1]
        before_next_turn = self._around(asked, "assistant", asked, True)[1]
        following = [t for t in self.visible(before_next_turn)[:1] if self.is_special(t)]
        self.turn_ends = {*self.visible(self._closing)[:1], *following}
        """The tokens with which the assistant ends its turn."""

    def render(
        self, messages: Sequence[Message], *, prompt: bool, options: Mapping[str, Any] | None = None
    ) -> list[int]:
        """With `prompt`, the tokens end where the assistant is to write."""
        options, closing = {"add_generation_prompt": prompt, **(options or {})}, []
        if _is_mistrals(self._tokenizer) and messages[-1]["role"] == "assistant":
            # It takes a chat that ends in an answer only as one to go on with.
            options["continue_final_message"], closing = True, [self._tokenizer.eos_token_id]
        try:
            encoded = self._tokenizer.apply_chat_template(
                [self._adapted(message) for message in messages],
                **options,
                tokenize=True,
                return_dict=True,
            )
        except LimpetError:
            raise
        except Exception as error:  # a template is a program, and raises what it likes
            roles = ", ".join(str(message["role"]) for message in messages)
            raise BadValueError(
                f"The chat template rejects a chat with the roles {roles}: {error}"
            ) from error
        return [*encoded["input_ids"], *closing]

    def around_request(self, options: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        """The tokens before a first request, and those between it and the answer."""
        return self._around([], "user", [], True, options)

    def labelled(
        self, messages: Sequence[Message], options: Mapping[str, Any], first: int = 0
    ) -> tuple[list[int], list[int]]:
        """The tokens, and as labels those of the answers from message `first` on."""
        tokens = self.render(messages, prompt=False, options=options)
        labels, end = [IGNORED] * len(tokens), 0
        for place, message in enumerate(messages):
            if message["role"] != "assistant" or all(m["role"] != "user" for m in messages[:place]):
                continue
            prompt = self.render(messages[:place], prompt=True, options=options)
            start = max(end, common_length(prompt, tokens))
            through = tokens
            if place + 1 < len(messages):
                through = self.render(messages[: place + 1], prompt=False, options=options)
            end = self._end_of_answer(tokens, start, through)
            if place >= first:
                labels[start:end] = tokens[start:end]
        return tokens, labels

    def visible(self, tokens: Sequence[int]) -> list[int]:
        """Those that are not white space."""
        return [token for token in tokens if self._tokenizer.decode([token]).strip()]

    def is_special(self, token: int) -> bool:
        return not self._tokenizer.decode([token], skip_special_tokens=True)

    def _end_of_answer(self, tokens: list[int], start: int, through: list[int]) -> int:
        shared, closing = common_length(through, tokens), self._closing
        if shared == len(through):
            ends = [i + 1 for i, token in enumerate(closing) if token in self.turn_ends]
            if ends and through[-len(closing) :] == closing:
                return shared - len(closing) + ends[0]
            return shared + any(token in self.turn_ends for token in tokens[shared : shared + 1])
        # The template rewrites earlier turns, as when it drops their thoughts.
        ends = [i + 1 for i in range(start, len(tokens)) if tokens[i] in self.turn_ends]
        return ends[0] if ends else max(start, shared)

    def _adapted(self, message: Message) -> dict[str, Any]:
        adapted = _without_none(message)
        content = adapted.get("content", "")
        if not isinstance(content, str):
            if not all(isinstance(b, Mapping) and b.get("type") == "text" for b in content):
                raise BadValueError(
                    "A message holds other content than text, such as an image. Pass batches "
                    "that the model's processor has made, or give the trainer a collator for them."
                )
            content = "".join(block["text"] for block in content)
        blocks = [{"type": "text", "text": content}]
        return adapted | {"content": blocks if self._takes_blocks else content}

    def _shows(self, before: list[Message], role: str, after: list[Message]) -> bool:
        try:
            first, second = (
                self.render([*before, *turn(role, word), *after], prompt=True)
                for word in (self._words[0], " ".join(self._words))
            )
        except BadValueError:
            return False
        return first != second

    def _around(
        self,
        before: list[Message],
        role: str,
        after: list[Message],
        prompt: bool,
        options: Mapping[str, Any] | None = None,
    ) -> tuple[list[int], list[int]]:
        try:
            one, other = [
                self.render([*before, *turn(role, word), *after], prompt=prompt, options=options)
                for word in self._words
            ]
        except BadValueError:
            if role == "user":
                raise
            return [], []
        if one == other:
            return [], []
        start = common_length(one, other)
        end = len(one) - common_length(one[start:][::-1], other[start:][::-1])
        return one[:start], one[end:]


def _two_words(tokenizer: Any) -> tuple[str, str]:
    """Of the vocabulary, which may be tiny, and if possible unlike at both ends."""
    size = tokenizer.vocab_size
    tokens = (i % size for i in range(size // 2, size // 2 + min(size, _CANDIDATE_WORDS)))
    texts = (tokenizer.decode([token], skip_special_tokens=True).strip() for token in tokens)
    words = (text for text in texts if text.isalnum())
    one = next(words, "a")
    others = [word for word in islice(words, 64) if word[-1] != one[-1]]
    return one, min(others, key=lambda word: word[0] == one[0], default="b")


def _without_none(value: Any) -> Any:
    """A table gives each row the fields of all rows, and templates test whether one is defined."""
    if isinstance(value, Mapping):
        return {key: _without_none(each) for key, each in value.items() if each is not None}
    return [_without_none(each) for each in value] if isinstance(value, list) else value
