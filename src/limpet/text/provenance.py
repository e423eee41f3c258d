"""Telling a published model from one that was tuned on the user's data."""

import os
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from limpet.distributed.fsdp import full_tensor
from limpet.support.sequences import common_length
from limpet.text import models
from limpet.weights.digest import is_of_an_adapter, unwrapped_name

_Stored = dict[tuple[int, ...], list[tuple[Path, str]]]
"""By shape, each tensor's file and key."""


def is_untuned(model: nn.Module) -> bool:
    """Apart from its adapters. If it is sharded, every process calls this.

    Only a model whose weights all equal those of a download from the Hub is known to be so. A user
    who has named a folder for the cache vouches for any other, unless a weight or the files beside
    it show that it was trained.
    """
    inner = models.transformer(model)
    name = str(inner.name_or_path)
    stored, verdicts = _stored(_downloads(name)), set[bool | None]()
    for key, parameter in inner.named_parameters():
        weight = full_tensor(parameter)
        if not is_of_an_adapter(key) and False not in verdicts:
            verdicts.add(_is_among(stored, unwrapped_name(key), weight))
    traces = [Path(name, file) for file in ("training_args.bin", "report.json") if name]
    is_vouched = bool(os.environ.get("LIMPET_CACHE_DIR")) and not any(map(Path.exists, traces))
    return verdicts == {True} or (is_vouched and False not in verdicts)


def _downloads(name: str) -> list[Path]:
    """The weights of a model's revisions in the Hub's cache."""
    from huggingface_hub import constants

    if (folder := Path(name)).is_dir():
        return list(folder.glob("*.safetensors")) if folder.match("models--*/snapshots/*") else []
    folder = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    return list(folder.glob("snapshots/*/*.safetensors"))


def _stored(paths: list[Path]) -> _Stored:
    stored: _Stored = {}
    for path in paths:
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                stored.setdefault(tuple(file.get_slice(key).get_shape()), []).append((path, key))
    return stored


def _is_among(stored: _Stored, name: str, weight: Tensor) -> bool | None:
    """Under any name, for loading may rename it. None if loading may have converted it."""
    places = stored.get(tuple(weight.shape), []) if weight.is_floating_point() else []
    places = sorted(places, key=lambda place: -common_length(place[1][::-1], name[::-1]))
    if any(weight.equal(safe_open(path, "pt").get_tensor(key).to(weight)) for path, key in places):
        return True
    return False if places and places[0][1].split(".")[-2:] == name.split(".")[-2:] else None
