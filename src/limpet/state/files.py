"""Penalties on disk, as safetensors: nothing is ever unpickled."""

import os
import uuid
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from limpet.state.encoding import HEADER_KEY, UnreadableState


def write_state(state: dict[str, Any], path: Path) -> None:
    """Write beside the path and then rename, so that the old file stays whole until the new is."""
    tensors = {key: value.contiguous() for key, value in state.items() if key != HEADER_KEY}
    target = path.resolve()
    partial = target.parent / f".limpet-{uuid.uuid4().hex}.partial"
    try:
        partial.touch()
        mode = partial.stat().st_mode  # the user's default, which safetensors would narrow
        save_file(tensors, partial, metadata={HEADER_KEY: state[HEADER_KEY]})
        partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except (OSError, SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        cause = getattr(error, "strerror", None) or error
        raise kind(
            f"The penalty could not be saved to {path}: {cause}. Check that the folder exists, can "
            "be written and has room."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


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
