"""One row of a language model's data as tokens and labels, and rows as a batch."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from limpet.errors import BadTypeError, BadValueError
from limpet.support.sequences import common_length
from limpet.text.chats import (
    IGNORED,
    chat_format,
    has_template,
    is_chat,
    template_options,
    turn,
)
from limpet.text.models import text_tokenizer
from limpet.text.rows import standard_row

Example = dict[str, list[int]]
"""`input_ids`, and as many `labels`. A prompt without an answer has `input_ids` alone."""

_SIDES = ("chosen", "rejected")


def encode(
    tokenizer: Any, row: Any, *, max_length: int | None = None, template: bool = True
) -> Example:
    """`input_ids` and `labels`, cut at the end. In chats and pairs, only answers have labels.

    Args:
        tokenizer: It may be None if the row holds tokens.
        row: A string, a list of messages, or a row with `text`, `messages`, `prompt` and
            `completion`, or `input_ids`.
        max_length: By default, nothing is cut.
        template: Whether a pair of strings gets the chat template, if there is one.
    """
    examples = examples_of(tokenizer, row, template=template)
    joined = {
        "input_ids": [token for each in examples for token in each["input_ids"]],
        "labels": [label for each in examples for label in each.get("labels", ())],
    }
    if not joined["labels"]:
        raise BadValueError("A row has a prompt but no answer to learn. Add its `completion`.")
    return {key: values[:max_length] for key, values in joined.items()}


def examples_of(tokenizer: Any, row: Any, *, template: bool = True) -> list[Example]:
    """One, but for the two answers of a preference pair and the texts of a packed row."""
    row, tokenizer = as_row(row), text_tokenizer(tokenizer)
    if "input_ids" in row:
        return _from_tokens(tokenizer, row)
    if "prompt_ids" in row:
        answers = [row[f"{n}_ids"] for n in (*_SIDES, "completion") if f"{n}_ids" in row]
        prompt = listed(row["prompt_ids"])
        return [answered(prompt, listed(each)) for each in answers] or [{"input_ids": prompt}]
    if tokenizer is None:
        raise BadTypeError(
            f"A row with the columns {list(row)} holds no `input_ids`, so it needs the tokenizer. "
            "In a trainer, pass that as `processing_class=`."
        )
    options = template_options(row.get("tools"), row.get("chat_template_kwargs"))
    if all(side in row for side in _SIDES):
        prompt, answers = _preference(row)
        return [_pair(tokenizer, prompt, answer, options, template) for answer in answers]
    if not is_chat(row.get("messages")) or "system" in row:
        row = standard_row(row.items()) or {"text": ""}
    if "messages" in row:
        messages = row["messages"]
        if all(message["role"] != "assistant" for message in messages):
            return [_pair(tokenizer, messages, None, options, template)]
        tokens, labels = chat_format(tokenizer).labelled(messages, options)
        return [{"input_ids": tokens, "labels": labels}]
    if "prompt" in row:
        return [_pair(tokenizer, row["prompt"], row.get("completion"), options, template)]
    tokens = _closed(tokenizer, opened(tokenizer, row["text"]))
    return [{"input_ids": tokens, "labels": tokens}]


def as_row(example: Any) -> dict[str, Any]:
    """Without the columns that are None, as a table has them for what other rows hold."""
    if isinstance(example, str):
        return {"text": example}
    if is_chat(example):
        return {"messages": list(example)}
    if isinstance(example, Mapping):
        return {key: value for key, value in example.items() if value is not None}
    values = listed(example) if hasattr(example, "__len__") else [None]
    if all(isinstance(value, int) for value in values):
        return {"input_ids": values}
    raise BadTypeError(
        "Each example must be a string, a list of messages, a list of tokens or a dict of "
        f"columns, but one is a {type(example).__name__}."
    )


def answered(prompt: Sequence[int], answer: Sequence[int]) -> Example:
    return {"input_ids": [*prompt, *answer], "labels": [IGNORED] * len(prompt) + list(answer)}


def extended(example: Example, tokens: list[int], *, counted: bool = True) -> Example:
    labels = tokens if counted else [IGNORED] * len(tokens)
    return {"input_ids": example["input_ids"] + tokens, "labels": example["labels"] + labels}


def opened(tokenizer: Any, text: str) -> list[int]:
    """With the tokens that begin every text, once, and without one that would close it."""
    plain, tokens = (
        list(tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])
        for special in (False, True)
    )
    if len(tokens) > len(plain) and tokens[-1:] == [tokenizer.eos_token_id] != plain[-1:]:
        tokens.pop()
    return plain if plain[:1] == [tokenizer.bos_token_id] else tokens


def pad(rows: Sequence[Mapping[str, Any]], padding: int) -> dict[str, Tensor]:
    """One batch, padded on the right. Rows of tokens get an attention mask."""
    if "input_ids" in rows[0] and "attention_mask" not in rows[0]:
        masks = (torch.ones(_tensor(row["input_ids"]).shape, device="cpu").long() for row in rows)
        rows = [
            {"input_ids": None, "attention_mask": mask, **row}
            for row, mask in zip(rows, masks, strict=True)
        ]
    batch = {}
    for key in rows[0]:
        values = [_tensor(row[key]) for row in rows]
        fill = IGNORED if key == "labels" else padding if key.endswith("input_ids") else 0
        shape = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
        batch[key] = values[0].new_full((len(rows), *shape), fill)
        for place, value in zip(batch[key], values, strict=True):
            place[tuple(map(slice, value.shape))] = value
    return batch


def batched(rows: Sequence[Mapping[str, Any]], padding: int, size: int = 4) -> list[Any]:
    return [pad(rows[first : first + size], padding) for first in range(0, len(rows), size)]


def listed(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _tensor(values: Any) -> Tensor:
    """NumPy's float64 becomes torch's default type, as in the collators of Transformers."""
    tensor = torch.as_tensor(values, device="cpu")
    widened = tensor.dtype == torch.float64 and not isinstance(values, Tensor)
    return tensor.to(torch.get_default_dtype()) if widened else tensor


def _from_tokens(tokenizer: Any, row: Mapping[str, Any]) -> list[Example]:
    tokens = listed(row["input_ids"])
    columns = {
        key: listed(row[key])
        for key in ("labels", "attention_mask", "completion_mask", "assistant_masks")
        if key in row and hasattr(row[key], "__len__")
    }
    if unlike := [key for key, values in columns.items() if len(values) != len(tokens)]:
        raise BadValueError(
            f"A row has {len(tokens)} `input_ids` but {len(columns[unlike[0]])} values in "
            f"`{unlike[0]}`. A causal language model needs one for each token."
        )
    end, padding = (getattr(tokenizer, f"{name}_token_id", None) for name in ("eos", "pad"))
    labels = columns.pop("labels", tokens)
    present = columns.pop("attention_mask", None)
    if present is None:
        text = max((i + 1 for i, token in enumerate(tokens) if token != padding), default=0)
        present = [i < text + (end == padding) for i in range(len(tokens))]
    labels = [
        # A collator that masks the padding has taken the end token's label too.
        end if token == end == padding and i and labels[i - 1] != IGNORED else labels[i]
        for i, token in enumerate(tokens)
    ]
    for mask in columns.values():
        labels = [label if counts else IGNORED for label, counts in zip(labels, mask, strict=True)]
    bounds = accumulate(listed(row.get("seq_lengths", [len(tokens)])), initial=0)
    texts = [[i for i in range(start, stop) if present[i]] for start, stop in pairwise(bounds)]
    return [
        {"input_ids": [tokens[i] for i in text], "labels": [labels[i] for i in text]}
        for text in texts
    ]


def _preference(row: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """The prompt and both answers. An implicit prompt is what the two begin with."""
    answers = [row[side] for side in _SIDES]
    if is_chat(answers[0]) and answers[0][0]["role"] != "assistant":
        size = common_length(answers[0][:-1], answers[1][:-1])
    elif "prompt" in row:
        return row["prompt"], answers
    else:
        size = max(0, answers[0].rfind(" ", 0, common_length(*answers)))
    return answers[0][:size], [answer[size:] for answer in answers]


def _pair(
    tokenizer: Any, prompt: Any, answer: Any, options: Mapping[str, Any], template: bool
) -> Example:
    for part in (prompt, "" if answer is None else answer):
        if not isinstance(part, str) and not is_chat(part):
            raise BadTypeError(
                "Each of `prompts` and answers must be a string, or a list of messages with a "
                f"role and a content, but one is a {type(part).__name__}."
            )
    if isinstance(prompt, str) and not is_chat(answer):
        tokens = opened(tokenizer, prompt)
        if not (template and has_template(tokenizer)) or _is_rendered(tokenizer, tokens):
            if answer is None:
                return {"input_ids": tokens}
            whole = _closed(tokenizer, opened(tokenizer, prompt + answer))
            start = common_length(tokens, whole)
            return answered(whole[:start], whole[start:])
    chat = chat_format(tokenizer)
    asked = turn("user", prompt) if isinstance(prompt, str) else list(prompt)
    if answer is None:
        return {"input_ids": chat.render(asked, prompt=True, options=options)}
    given = turn("assistant", answer) if isinstance(answer, str) else list(answer)
    tokens, labels = chat.labelled(asked + given, options, first=len(asked))
    return {"input_ids": tokens, "labels": labels}


def _is_rendered(tokenizer: Any, tokens: list[int]) -> bool:
    """Whether a prompt has been put in the template already."""
    header = chat_format(tokenizer).around_request({})[1]
    return bool(header) and any(tokens[i : i + len(header)] == header for i in range(len(tokens)))


def _closed(tokenizer: Any, tokens: list[int]) -> list[int]:
    end = tokenizer.eos_token_id
    return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]
