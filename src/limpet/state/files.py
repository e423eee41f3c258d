"""Penalties on disk, as safetensors: nothing is ever unpickled."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from limpet.state.encoding import HEADER_KEY, UnreadableState
from limpet.support.writing import replacing

_NOT_SAVED = (
    "The penalty could not be saved to {path}: {cause}. Check that the folder exists, can be "
    "written and has room."
)


def write_state(state: dict[str, Any], path: Path) -> None:
    tensors = {key: value.contiguous() for key, value in state.items() if key != HEADER_KEY}
    with replacing(path, _NOT_SAVED) as partial:
        try:
            save_file(tensors, partial, metadata={HEADER_KEY: state[HEADER_KEY]})
        except SafetensorError as error:
            raise OSError(error) from error


def read_state(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Pass the path given to `penalty.save`.")
    try:
        with safe_open(path, framework="pt") as file:
            header = (file.metadata() or {}).get(HEADER_KEY)
            if header is None:
                return {}
            # Copies, because the tensors may map a file that is about to be overwritten.
            return {HEADER_KEY: header} | {k: file.get_tensor(k).clone() for k in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError) as error:
        raise UnreadableState(
            f"is cut off or is no safetensors file ({error}). Pass a whole file that "
            "`penalty.save` wrote."
        ) from error
