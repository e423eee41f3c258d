"""Drawing examples from a data file and tokenising them, in memory that does not grow with it."""

import hashlib
import json
import random
import sqlite3
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from limpet import Keep
from limpet.cli.job import log
from limpet.cli.model_options import KeptFile
from limpet.errors import ArgumentError, BadValueError, FileError
from limpet.support.modes import evaluating
from limpet.text.chats import IGNORED
from limpet.text.encoding import Example, batched, encode
from limpet.text.files import Row, read_rows
from limpet.text.rows import has_answer

HELD_OUT = 64  # or a tenth of the distinct examples, if that is less
KEPT = 1024  # examples that are drawn from a file of --keep


class Shuffled:
    """A uniform sample of at most `most` of the values that are added, in random order.

    It lies in SQLite's temporary file, which has no name, so that even a kill leaves no copy.
    """

    def __init__(self, seed: int, most: int | None = None) -> None:
        self.seen = 0
        self._most, self._random = most, random.Random(seed)
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("CREATE TABLE t (place INTEGER PRIMARY KEY, value TEXT)")
        weakref.finalize(self, self._db.close)

    def add(self, value: Any) -> None:
        end, place = self.seen, self._random.randrange(self.seen + 1)
        self.seen += 1
        try:
            if end < len(self):
                self._db.execute("UPDATE t SET place = ? WHERE place = ?", (end, place))
            if place < len(self):
                self._db.execute("REPLACE INTO t VALUES (?, ?)", (place, json.dumps(value)))
        except sqlite3.OperationalError as error:
            raise FileError(
                f"Could not hold the examples in a temporary file ({error}). Free some space, set "
                "TMPDIR to another folder, or use fewer examples by --steps."
            ) from error

    def __len__(self) -> int:
        return min(self.seen, self._most or self.seen)

    def __getitem__(self, place: int) -> Any:
        (value,) = self._db.execute("SELECT value FROM t WHERE place = ?", (place,)).fetchone()
        return json.loads(value)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


@dataclass(frozen=True)
class Examples:
    train: Shuffled  # of `Example`
    held_out: list[Example]  # none of which is among `train`
    digest: str


class Sample:
    """Checks every row of a file, and draws enough for `most` examples (None: all of them)."""

    def __init__(self, path: Path, most: int | None, seed: int, *, answers: bool = True) -> None:
        self.path, self._seed = path.expanduser(), seed
        self._most = most and max(most + HELD_OUT, 10 * HELD_OUT)
        log.info("Reading %s", path)
        self._rows = Shuffled(seed, self._most)
        for row in read_rows(self.path, answers=answers):
            self._rows.add(row)

    def tokenised(self, tokenizer: Any, max_length: int) -> Shuffled:
        """Texts are cut into pieces. Chats and pairs lose their end. A prompt alone stays a row."""
        examples = Shuffled(self._seed, self._most)
        read = cut = lost = 0
        for row in map(Row._make, self._rows):
            if self._most and examples.seen > 20 * self._most:  # long texts have given enough
                break
            read += 1
            if not has_answer(row.example):
                examples.add(row.example)
                continue
            whole = _encoded(row, tokenizer)
            cut += len(whole["input_ids"]) > max_length
            pieces = _pieces(whole, max_length, tokenizer.bos_token_id)
            count = examples.seen
            for piece in pieces if "text" in row.example else islice(pieces, 1):
                if set(piece["labels"][1:]) - {IGNORED}:
                    examples.add(piece)
            lost += examples.seen == count
        if not examples:
            raise BadValueError(
                f"No example in {self.path} has any of its answer left in its first {max_length} "
                "tokens. Raise --max-length, or shorten the prompts."
            )
        log.info(
            "%s: using %d of %d rows. %d were cut at --max-length %d, and %d had no answer left. "
            "That gives %d examples.",
            *(self.path, read, self._rows.seen, cut, max_length, lost, len(examples)),
        )
        return examples

    def split(self, tokenizer: Any, max_length: int) -> Examples:
        """The tokenised examples, with some held out."""
        examples = self.tokenised(tokenizer, max_length)
        distinct: dict[tuple[int, ...], Example] = {}
        for example in examples:
            distinct.setdefault(tuple(example["input_ids"]), example)
            if len(distinct) == 10 * HELD_OUT:
                break
        if len(distinct) < 2:
            raise BadValueError(
                f"{self.path} gives only one distinct example, so none can be held out. Add "
                "examples, or cut a text into more pieces with a lower --max-length."
            )
        held_out = dict(islice(distinct.items(), max(1, len(distinct) // 10)))
        train, digest = Shuffled(self._seed), hashlib.sha256()
        for example in examples:
            digest.update(json.dumps(example).encode())
            if tuple(example["input_ids"]) not in held_out:
                train.add(example)
        return Examples(train, list(held_out.values()), digest.hexdigest())


def _encoded(row: Row, tokenizer: Any) -> Example:
    try:
        tokens = encode(tokenizer, row.example, max_length=None)
    except ArgumentError as error:
        raise BadValueError(f"{row.place}: {error}") from error
    goes_on = row.continued and tokens["input_ids"][-1] == tokenizer.eos_token_id
    return {key: tokens[key][: -1 if goes_on else None] for key in ("input_ids", "labels")}


def _pieces(whole: Example, length: int, bos: int | None) -> Iterator[Example]:
    """Each begins with the start token if the whole does, for some models fail without it."""
    head = int(whole["input_ids"][:1] == [bos])
    for start in range(head, len(whole["input_ids"]), length - head):
        yield {key: ids[:head] + ids[start : start + length - head] for key, ids in whole.items()}


def kept(files: list[KeptFile], tokenizer: Any, max_length: int, seed: int) -> dict[str, Keep]:
    """What `own_kinds` and the trainers take as `keep`."""
    kinds = {}
    for name, path, limit in files:
        sample = path and Sample(path, KEPT, seed, answers=False)
        rows = sample and list(sample.tokenised(tokenizer, max_length))
        kinds[name] = Keep(rows, max_drift=limit)
    return kinds


def batches(rows: Any, tokenizer: Any, size: int = 4) -> list[dict[str, torch.Tensor]]:
    return batched(list(rows), tokenizer.eos_token_id or 0, size)


@torch.no_grad()
def mean_loss(model: Any, held_out: list[dict[str, torch.Tensor]]) -> float:
    """In nats a labelled token."""
    total = count = 0.0
    for batch in held_out:
        labelled = (batch["labels"][:, 1:] != IGNORED).sum().item()
        with evaluating(model, copy_buffers=False):
            loss = model(**{key: value.to(model.device) for key, value in batch.items()}).loss
        total, count = total + labelled * loss.item(), count + labelled
    return total / count
