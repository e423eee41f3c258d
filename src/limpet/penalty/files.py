"""Penalties on disk, as safetensors: nothing is ever unpickled."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from limpet.errors import MissingFileError, UnreadableError
from limpet.penalty.formats import HEADER_KEY
from limpet.support.writing import replacing

_NOT_SAVED = (
    "The penalty could not be saved to {path}: {cause}. Check that the folder exists, can be "
    "written and has room."
)


def write_state(encoded: dict[str, Any], path: Path) -> None:
    tensors, storages = {}, set()
    for key in (key for key in encoded if key != HEADER_KEY):
        tensor = encoded[key].contiguous()
        storage = tensor.untyped_storage().data_ptr()  # safetensors refuses two views of one
        tensors[key] = torch.clone(tensor) if storage in storages else tensor
        storages.add(storage)
    with replacing(path, _NOT_SAVED) as partial:
        try:
            save_file(tensors, partial, metadata={HEADER_KEY: encoded[HEADER_KEY]})
        except SafetensorError as error:
            raise OSError(error) from error


def read_state(path: Path, *, mapped: bool = False) -> dict[str, Any]:
    """Unless they are copied soon, tensors must not map a file, for it may be overwritten."""
    if not path.is_file():
        raise MissingFileError(f"There is no file {path}. Pass the path given to `penalty.save`.")
    try:
        with safe_open(path, framework="pt") as file:
            header = (file.metadata() or {}).get(HEADER_KEY)
            if header is None:
                return {}
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            return {HEADER_KEY: header} | {
                k: t if mapped else t.clone() for k, t in tensors.items()
            }
    except (SafetensorError, RuntimeError) as error:
        raise UnreadableError(
            f"The file {path} is cut off or is no safetensors file ({error}). Pass a whole file "
            "that `penalty.save` wrote."
        ) from error
