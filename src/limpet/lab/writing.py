"""Writing a file whole or not at all."""

import os
import uuid
from contextlib import suppress
from pathlib import Path


def write_whole(path: Path, content: bytes) -> None:
    """Write beside the path and then rename, so that no kill or full disk leaves half a file."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(
            f"Could not write {path} ({error.strerror}). Free some space, or choose a folder that "
            "can be written, and start again. What was written before is kept."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()
