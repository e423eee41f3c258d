"""Finding a data file in the user's folder, or downloading it once."""

from collections.abc import Sequence
from pathlib import Path

from limpet.errors import FileError, MissingFileError, UnreadableError


def find(data_dir: Path, folders: Sequence[str], names: Sequence[str]) -> Path:
    """The first file that has one of the names, in one of the folders under `data_dir`."""
    candidates = (data_dir / folder / name for folder in folders for name in names)
    found = next((path for path in candidates if path.is_file()), None)
    if found is None:
        places = ", ".join(str(data_dir / folder) for folder in folders)
        raise MissingFileError(
            f"Found no {' or '.join(names)} in {places}. Point --data-dir at the data, "
            "or leave it and LIMPET_DATA_DIR unset to download."
        )
    return found


def download(url: str, sha256: str, folder: str) -> Path:
    """The file from the cache, which it enters only whole and with the right checksum."""
    import pooch  # brings in an HTTP stack, which runs on local data need not wait for

    name = url.rpartition("/")[2]
    try:
        path = pooch.retrieve(url, f"sha256:{sha256}", name, pooch.os_cache("limpet") / folder)
    except (OSError, ValueError) as error:
        raise FileError(
            f"Could not download {name}. Try again, or fetch {url} yourself and pass its folder "
            f"as --data-dir. The cause: {error}"
        ) from error
    return Path(path)


def damaged(path: Path | str, finding: str) -> UnreadableError:
    return UnreadableError(f"{path} is damaged: {finding}. Replace it with a fresh copy.")
