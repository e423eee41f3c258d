"""A state as tensors and one string of JSON, which `torch.load(weights_only=True)` accepts."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from limpet.errors import LimpetError, NewerFormatError, UnreadableError
from limpet.support.writing import replacing

_FORMAT = 1


def header(owner: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"limpet.{owner}": json.dumps({"format": _FORMAT, **values})}


@contextmanager
def reading(owner: str, state: Any) -> Iterator[dict[str, Any]]:
    """The header's values. What the block fails to find in them is reported as damage."""
    try:
        values = json.loads(state[f"limpet.{owner}"])
        if values["format"] > _FORMAT:
            raise NewerFormatError(f"This {owner} was saved by a later limpet. Upgrade limpet.")
        yield values
    except LimpetError:
        raise
    except (LookupError, TypeError, ValueError, StopIteration) as error:
        raise UnreadableError(
            f"The state is damaged, or is not what `{owner}.state_dict()` gave ({error!r})."
        ) from error


def nested(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{key}": value for key, value in state.items()}


def part(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    start = f"{prefix}/"
    return {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}


def write(state: Mapping[str, Any], path: Path) -> None:
    """As safetensors, with the strings as its metadata."""
    texts = {key: value for key, value in state.items() if isinstance(value, str)}
    tensors = {key: value.contiguous() for key, value in state.items() if key not in texts}
    with replacing(path, "Could not write {path}: {cause}. Check the folder and its room.") as file:
        try:
            save_file(tensors, file, metadata=texts)
        except SafetensorError as error:
            raise OSError(error) from error


def read(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, framework="pt") as file:
            return (file.metadata() or {}) | {k: file.get_tensor(k) for k in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError) as error:
        raise UnreadableError(f"The file {path} is cut off or damaged ({error}).") from error
