"""Reading examples from JSON Lines, JSON, CSV, Parquet and plain text, a row at a time."""

import csv
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from limpet.errors import BadValueError, MissingFileError, UnreadableError
from limpet.text.rows import COLUMNS, column_name, has_answer, require_known, standard_row

MAX_ROW_CHARACTERS = 1_000_000
_BLOCK = 2**16  # characters that are read at once, where lines do not matter
_NOT_UTF8 = "Expected text in UTF-8, with no NUL character. Save the file in that encoding."
_TOO_LARGE = f"Expected a row of at most {MAX_ROW_CHARACTERS:,} characters. Split or remove it."

_Columns = list[tuple[str, Any]]


class Row(NamedTuple):
    place: str  # for errors: "chats.jsonl, row 7"
    example: dict[str, Any]
    continued: bool = False  # the text goes on in the next row


def read_rows(path: Path, *, answers: bool = True) -> Iterator[Row]:
    """The file's examples in their standard forms. With `answers`, a prompt alone is an error."""
    if not path.is_file():
        raise MissingFileError(f"There is no file {path}. Give a file of examples.")
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        endings = ", ".join(ending for ending in _READERS if ending)
        raise BadValueError(f"The format of {path} is not known. Its name must end in {endings}.")
    ignored: set[str] = set()
    empty = True
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        source = _Source(path, file)
        try:
            for columns in reader(source):
                if example := _checked(columns, answers):
                    empty = False
                    if len(ignored) < 20:
                        ignored |= {column_name(name) for name, _ in columns} - COLUMNS - {""}
                    yield Row(source.place, example, source.continued)
                source.next_row()
        except (ValueError, RecursionError) as error:
            raise UnreadableError(f"{source.place}: {error}") from error
    if empty:
        raise UnreadableError(f"{path} holds no examples.")
    if ignored:
        logging.getLogger("limpet").info("%s: ignoring the columns %s", path, sorted(ignored))


def _checked(columns: _Columns, answers: bool) -> dict[str, Any] | None:
    if sum(len(str(value)) for _, value in columns) > MAX_ROW_CHARACTERS:
        raise BadValueError(_TOO_LARGE)
    example = standard_row(columns)
    if example is None:
        return None
    if answers and not has_answer(example):
        raise BadValueError(
            "Expected an answer to learn: a `completion`, an `output` or an assistant's message."
        )
    try:
        json.dumps(example, ensure_ascii=False).encode()
    except (TypeError, UnicodeError) as error:
        raise BadValueError("Expected only text, with no half of a surrogate pair.") from error
    return example


class _Source:
    """A text file that counts rows, and raises as soon as one grows too large."""

    def __init__(self, path: Path, file: Any) -> None:
        self.path, self._file = path, file
        self.row, self._size, self.continued = 1, 0, False

    @property
    def place(self) -> str:
        return f"{self.path}, row {self.row}"

    def next_row(self) -> None:
        self.row, self._size = self.row + 1, 0

    def __iter__(self) -> Iterator[str]:
        return iter(lambda: self.readline(MAX_ROW_CHARACTERS + 1), "")

    def readline(self, most: int) -> str:
        line: str = self._file.readline(most)
        self._size += len(line)
        if self._size > MAX_ROW_CHARACTERS:
            raise BadValueError(_TOO_LARGE)
        # Bytes that are not UTF-8 are read as surrogates, so that the error can name their row.
        if "\0" in line or len(line.encode(errors="ignore").decode()) < len(line):
            raise BadValueError(_NOT_UTF8)
        return line

    def read(self, most: int) -> bytes:
        return self.readline(most).encode()


def _columns(value: Any) -> _Columns:
    if not isinstance(value, dict):
        raise BadValueError('Expected a JSON object, such as {"text": "..."}.')
    return list(value.items())


def _json_lines(source: _Source) -> Iterator[_Columns]:
    for line in source:
        try:
            yield _columns(json.loads(line)) if line.strip() else []
        except json.JSONDecodeError as error:
            raise BadValueError(
                f"Expected one JSON object on each line ({error.msg}: column {error.pos + 1}). "
                "The name of a file that is one JSON list must end in .json."
            ) from error


def _json(source: _Source) -> Iterator[_Columns]:
    """A list of objects, or objects one after another, as `Dataset.to_json` writes them."""
    import ijson

    try:
        events = ijson.parse(source, multiple_values=True, use_float=True)
        first = next(events)
        prefix = "item" if first[1] == "start_array" else ""
        yield from map(_columns, ijson.items(chain([first], events), prefix))
    except ijson.JSONError as error:
        cause = str(error).splitlines()[0]
        raise BadValueError(f"Expected a list of JSON objects ({cause}).") from error


def _csv(source: _Source) -> Iterator[_Columns]:
    lines = iter(source)
    for first in lines:
        if any(map(str.isalnum, first.removeprefix("sep="))):  # Excel's line for the separator
            break
        yield []
    else:
        return
    separator, spaced = "\t" if source.path.suffix.lower() == ".tsv" else ",", False
    with suppress(csv.Error):  # one column has no separator
        found = csv.Sniffer().sniff(first[:1000].replace('"', ""), ",;\t|")
        separator, spaced = found.delimiter, found.skipinitialspace
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = chain([first], lines)
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        header = next(rows)
        require_known(header)
        yield []
        for cells in rows:
            unmatched = cells[len(header) :] + header[len(cells) :]
            if any(map(str.strip, cells)) and any(map(str.strip, unmatched)):
                raise BadValueError(
                    f"Expected {len(header)} cells, as in the header, but found {len(cells)}. "
                    f"A cell that holds {separator!r} or a line break needs double quotes."
                )
            yield [] if cells == header else list(zip(header, cells, strict=False))
    except csv.Error as error:
        raise BadValueError(
            f"Expected each quoted cell to end in a quote, with those in it doubled ({error})."
        ) from error


def _parquet(source: _Source) -> Iterator[_Columns]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(source.path, buffer_size=_BLOCK, pre_buffer=False) as file:
            for batch in file.iter_batches(16, use_threads=False):
                for index in range(len(batch)):
                    yield [  # other columns may hold images
                        (name, cells[index].as_py() if column_name(name) in COLUMNS else "unused")
                        for name, cells in zip(batch.schema.names, batch.columns, strict=True)
                    ]
    except (ArrowException, OSError) as error:
        raise BadValueError(f"Expected a whole Parquet file ({error}).") from error


def _plain_text(source: _Source) -> Iterator[_Columns]:
    """One text, in blocks that end with a line. Its rows are its lines."""
    lines: list[str] = []
    size = 0
    while line := source.readline(_BLOCK):
        if size >= _BLOCK:
            source.continued = True
            yield [("text", "".join(lines))]
            lines, size, source.row = [], 0, source.row - 1
        lines.append(line)
        size += len(line)
        source.row += line.endswith("\n")
    source.continued = False
    yield [("text", "".join(lines).rstrip())]


_READERS: dict[str, Callable[[_Source], Iterator[_Columns]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
    ".txt": _plain_text,
    ".md": _plain_text,
    "": _plain_text,
}
