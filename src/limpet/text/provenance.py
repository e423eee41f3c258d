"""Telling a published model from one that was tuned on the user's data."""

import os
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import nn

from limpet.distributed.fsdp import full_tensor
from limpet.text import models
from limpet.weights.digest import unwrapped_name


def is_untuned(model: nn.Module) -> bool:
    """Apart from its adapters. If it is sharded, every process calls this.

    Only a download from the Hub is known to be so. A user who has named a folder for the cache
    vouches for any other model, unless the files beside it show that it was trained.
    """
    inner = models.transformer(model)
    name = str(inner.name_or_path)
    if _has_weights_of(inner, downloads := _downloads(name)):
        return True
    traces = [Path(name, file) for file in ("training_args.bin", "report.json") if name]
    is_vouched = bool(os.environ.get("LIMPET_CACHE_DIR")) and not any(map(Path.exists, traces))
    return is_vouched and not downloads


def _downloads(name: str) -> list[Path]:
    """The weights of a model's revisions in the Hub's cache."""
    from huggingface_hub import constants

    if (folder := Path(name)).is_dir():
        return list(folder.glob("*.safetensors")) if folder.parent.name == "snapshots" else []
    folder = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    return list(folder.glob("snapshots/*/*.safetensors"))


def _has_weights_of(model: Any, paths: list[Path]) -> bool:
    """It may have been trained since it was loaded. Quantised or renamed weights do not count."""
    prefix, stored = f"{model.base_model_prefix}.", dict[str, list[tuple[Path, str]]]()
    for path in paths:
        for key in safe_open(path, "pt").keys():  # noqa: SIM118
            stored.setdefault(key.removeprefix(prefix), []).append((path, key))
    same = []
    for name, parameter in model.named_parameters():
        weight, places = (
            full_tensor(parameter),
            stored.get(unwrapped_name(name).removeprefix(prefix)),
        )
        if places and weight.is_floating_point():
            originals = (safe_open(path, "pt").get_tensor(key) for path, key in places)
            same.append(any(weight.equal(each.to(weight)) for each in originals))
    return bool(same) and all(same)
