"""Turning a row of a data file into a standard form: a text, a chat, or a prompt and completion."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from limpet.errors import BadValueError

_MAIN = {"text", "messages", "prompt", "completion", "instruction", "output", "conversations"}
COLUMNS = _MAIN | {"input", "system", "tools"}
_EXPECTED = (
    "`text`, `messages`, `prompt` and `completion`, `instruction` and `output`, or `conversations`"
)
_SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_ENCODED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


def column_name(header: str) -> str:
    return header.strip().lower()


def require_known(headers: list[str]) -> None:
    if _MAIN.isdisjoint(map(column_name, headers)):
        found = ", ".join(repr(header[:30]) for header in headers[:8])
        raise BadValueError(f"Expected the columns {_EXPECTED}, but found {found}. Rename them.")


def standard_row(columns: Iterable[tuple[str, Any]]) -> dict[str, Any] | None:
    """The row as `text`, as `messages`, or as a `prompt` and perhaps a `completion`.

    A blank row gives None. An empty cell counts as a missing one, for CSV cannot tell them apart.
    """
    named = [(column_name(name), value) for name, value in columns]
    filled = [(name, value) for name, value in named if not _is_blank(value)]
    if filled:
        require_known([name for name, _ in named])
    row: dict[str, Any] = {}
    for name, value in filled:
        if name in row:
            raise BadValueError(f"Expected one column `{name}`, but found two.")
        if name in COLUMNS:
            row[name] = value
    if not row:
        return None
    example = _example(row)
    if "system" in row:
        _add_system_prompt(example, _text(row["system"], "system"))
    if "tools" in row and (tools := _decoded(row["tools"], "tools")):
        example["tools"] = _without_nulls(tools)
    return example


def has_answer(example: Mapping[str, Any]) -> bool:
    if "messages" in example:
        return any(message["role"] == "assistant" for message in example["messages"])
    return "text" in example or "completion" in example


def _example(row: dict[str, Any]) -> dict[str, Any]:
    # Many data sets repeat a chat's `prompt`, or a pair as `text`, in a column of its own.
    forms: list[str] = [
        name for name in ("messages", "conversations", "completion", "output") if name in row
    ]
    if "text" in row and not (forms and str(row[forms[0]]).strip() in str(row["text"])):
        forms.append("text")
    if forms in ([], ["text"]):
        forms += [name for name in ("prompt", "instruction") if name in row]
    match forms:
        case ["text"]:
            return {"text": _text(row["text"], "text")}
        case ["messages" | "conversations" as name]:
            return {"messages": _messages(row[name], name)}
        case ["prompt" | "completion"] if "prompt" in row:
            return {
                name: _side(row[name], name) for name in ("prompt", "completion") if name in row
            }
        case ["instruction" | "output"] if "instruction" in row:
            parts = [_text(row[name], name) for name in ("instruction", "input") if name in row]
            answer = {"completion": _text(row["output"], "output")} if "output" in row else {}
            return {"prompt": "\n\n".join(parts)} | answer
        case [first, second, *_]:
            raise BadValueError(
                f"Expected one form of example, but found both `{first}` and `{second}`. "
                "Remove or rename one of these columns."
            )
    found = " and ".join(f"`{name}`" for name in row)
    raise BadValueError(f"Only {found} is filled in. Expected {_EXPECTED}.")


def _add_system_prompt(example: dict[str, Any], content: str) -> None:
    if "text" in example:
        raise BadValueError("Expected a chat or a prompt beside `system`, but found `text`.")
    for name, role in (("prompt", "user"), ("completion", "assistant")):
        if isinstance(example.get(name), str):
            example[name] = [{"role": role, "content": example[name]}]
    messages = example.get("messages") or example["prompt"]
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": content})


def _side(value: Any, name: str) -> str | list[dict[str, Any]]:
    if isinstance(value, list) or (isinstance(value, str) and _ENCODED_MESSAGES.match(value)):
        return _messages(value, name)
    return _text(value, name)


def _messages(value: Any, name: str) -> list[dict[str, Any]]:
    value = _decoded(value, name)
    if not value or not isinstance(value, list) or not all(isinstance(m, dict) for m in value):
        raise BadValueError(f"Expected `{name}` to be a list of messages with a role and content.")
    return [_message(message, f"message {n} of `{name}`") for n, message in enumerate(value, 1)]


def _message(given: dict[str, Any], place: str) -> dict[str, Any]:
    renamed = {"from": "role", "value": "content"}
    message = {
        renamed.get(column_name(key), column_name(key)): value
        for key, value in _without_nulls(given).items()
    }
    role = column_name(str(message.get("role", "")))
    message["role"] = _SPEAKERS.get(role, role)
    if message["role"] not in _ROLES:
        raise BadValueError(
            f"Expected the role of {place} to be one of {', '.join(_ROLES)}, but found "
            f"{role[:30]!r}."
        )
    content = message.get("content", "" if message.get("tool_calls") else None)
    if content is None:
        raise BadValueError(f"Expected {place} to have `content`.")
    message["content"] = content if isinstance(content, list) else _text(content, "content")
    return message


def _decoded(value: Any, name: str) -> Any:
    """A list that a cell holds as JSON, or as Python prints it, which is how pandas writes CSV."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return parse(value)
    raise BadValueError(f"Expected `{name}` to be a list in JSON, but it cannot be read as one.")


def _text(value: Any, name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        raise BadValueError(f"Expected `{name}` to be text, but found a {type(value).__name__}.")
    return str(value)


def _is_blank(value: Any) -> bool:
    # pandas writes a missing value as NaN, which alone differs from itself.
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
