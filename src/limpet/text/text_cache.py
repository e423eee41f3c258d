"""A base model's own texts in the cache, under a key of all that they depend on."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from limpet.distributed.processes import Processes
from limpet.support.tensors import raw_bytes
from limpet.text import models
from limpet.text.cache import FolderCache
from limpet.text.provenance import is_untuned
from limpet.text.reading import row_digest
from limpet.text.shipped import shipped
from limpet.text.writer import Sides, Writer
from limpet.weights.base_model import runs_as_base
from limpet.weights.digest import model_digest

_SOURCES = sorted(p for p in Path(__file__).parent.rglob("*") if p.suffix in (".py", ".toml"))
_VERSION = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()
"""Of this package's code and prompts, so that no version number can be forgotten."""


class TextCache:
    """Every process of `group` makes the same calls. Only the first reads and writes files."""

    def __init__(self, writer: Writer) -> None:
        model, tokenizer = writer.model, writer.tokenizer
        self._processes = Processes(writer.group)
        self._key = None
        # A tuned model was made from the user's data, and may write some of it.
        if all(self._processes.gather(runs_as_base(model) and is_untuned(model))):
            # Logits show what no weight does: autocast, hooks, kernels and libraries' versions.
            logits = row_digest(writer.logits([0, 1, 2, 3], 1)).hex()
            parts = [_VERSION, model_digest(model), logits, _tokenizer(tokenizer)]
            parts += [sorted(models.end_tokens(model, tokenizer)), self._processes.size]
            keys = set(self._processes.gather(_digest(parts)))
            self._key = keys.pop() if len(keys) == 1 else None

    def folder(self, options: Mapping[str, Any]) -> FolderCache | None:
        """None for what is made from the user's data, as tools and other texts in `options` are."""
        public = all(isinstance(value, bool | int | float) for value in options.values())
        return FolderCache() if self._key and public else None

    def texts(self, settings: Any, options: Mapping[str, Any], write: Callable[[], Sides]) -> Sides:
        folder, first = self.folder(options), self._processes.rank == 0
        if folder is None:
            return write()
        key = _digest([self._key, settings, options])
        if found := self._processes.gather(folder.get(key) if first else None)[0]:
            held_out, trained = json.loads(bytes(raw_bytes(found["texts"])))
            return held_out, trained
        sides = write()
        if first:
            encoded = bytearray(json.dumps(sides, separators=(",", ":")).encode())
            folder.put(key, {"texts": torch.frombuffer(encoded, dtype=torch.uint8)})
        return sides


def _digest(parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _tokenizer(tokenizer: Any) -> Any:
    texts = [text for each in shipped("documents", tokenizer).values() for text in each]
    encoded = tokenizer(["", *texts], verbose=False)["input_ids"]
    special = [tokenizer.bos_token_id, tokenizer.eos_token_id]
    return tokenizer.get_vocab(), special, encoded, getattr(tokenizer, "chat_template", None)
