"""Text files as sequences of tokens, for training and held out."""

import random
import sysconfig
from pathlib import Path

import torch

_MOST_CHARACTERS = 2_000_000


def standard_library():
    """The top-level modules of Python's own library; every tenth file is held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    random.Random(0).shuffle(files)
    return [file for place, file in enumerate(files) if place % 10], files[::10]


def sequences(tokenizer, files, length, count):
    """`count` stretches of `length` tokens, the same whatever the run's seed."""
    share = max(1, _MOST_CHARACTERS // len(files))
    pieces = []
    for file in files:
        try:
            text = file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise SystemExit(f"Cannot read {file}: {error}. Give a text file in UTF-8.") from error
        tokens = torch.tensor(tokenizer(text[:share], verbose=False)["input_ids"])
        pieces += [piece for piece in tokens.split(length) if len(piece) == length]
    if not pieces:
        raise SystemExit(f"{files[0]} is shorter than {length} tokens. Give a longer text.")
    random.Random(0).shuffle(pieces)
    return [{"input_ids": piece, "labels": piece} for piece in pieces[:count]]
