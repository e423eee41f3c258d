"""States as tensors and strings of JSON, and as safetensors files. Nothing is pickled."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from limpet.errors import LimpetError, MissingFileError, NewerFormatError, UnreadableError
from limpet.support.writing import replacing

_FORMAT = 1
_NOT_SAVED = (
    "{path} could not be saved: {cause}. Check that the folder exists, can be written and has room."
)


def header(owner: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"limpet.{owner}": json.dumps({"format": _FORMAT, **values})}


@contextmanager
def reading(owner: str, state: Any) -> Iterator[dict[str, Any]]:
    """The header's values. A failed look-up in the block becomes an `UnreadableError`."""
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
    """Atomically, as safetensors with the strings as its metadata."""
    texts = {key: value for key, value in state.items() if isinstance(value, str)}
    tensors, storages = {}, set()
    for key in state.keys() - texts.keys():
        tensor = state[key].contiguous()
        storage = tensor.untyped_storage().data_ptr()  # safetensors refuses two views of one
        tensors[key] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    with replacing(path, _NOT_SAVED) as file:
        try:
            save_file(tensors, file, metadata=texts)
        except SafetensorError as error:
            raise OSError(error) from error


def read(path: Path, *, mapped: bool = False) -> dict[str, Any]:
    """What `write` wrote. `mapped` tensors share the file's memory, so copy them soon."""
    if not path.is_file():
        raise MissingFileError(f"There is no file {path}. Pass the path that it was saved to.")
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            texts = file.metadata() or {}
            return texts | {key: each if mapped else each.clone() for key, each in tensors.items()}
    except (SafetensorError, RuntimeError) as error:
        raise UnreadableError(
            f"The file {path} is cut off or damaged, or is no safetensors file ({error}). Restore "
            "it from a copy."
        ) from error
