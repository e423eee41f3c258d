"""A frozen backbone's features, computed once in place of at every step of every run."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from tqdm.auto import tqdm

from limpet.errors import FileError
from limpet.lab.data.dataset import Dataset
from limpet.lab.data.lazy import Inputs, LazyInputs
from limpet.lab.data.own import content_digest
from limpet.lab.networks.backbone import AT_ONCE, Backbone, build_backbone
from limpet.lab.settings import Settings
from limpet.support.writing import write_atomically

KEPT_BYTES = 2 * 2**30
_EXAMPLES_A_FILE = 160 * AT_ONCE

# A sweep's runs differ in their seed and method, and share these. The oldest come first.
_KEPT: dict[object, tuple[list[Dataset], int]] = {}


def as_features(settings: Settings, device: torch.device, datasets: list[Dataset]) -> list[Dataset]:
    """With features for inputs, or as they are if the backbone must see each batch.

    Those of the built-in data sets are also cached on disk. A user's own data never is.
    """
    parts = [inputs for each in datasets for inputs in (each.train_inputs, each.test_inputs)]
    if not settings.freeze_backbone or any(map(_is_augmented, parts)):
        return datasets
    key = content_digest(datasets, (settings.backbone_code, settings.backbone_size, device.type))
    if key not in _KEPT:
        backbone = build_backbone(settings, datasets[0], device)
        size = 4 * backbone.features * sum(map(len, parts))
        if size > KEPT_BYTES:
            return datasets
        while size + sum(kept for _, kept in _KEPT.values()) > KEPT_BYTES:
            del _KEPT[next(iter(_KEPT))]
        is_built_in = all(each.names is None for each in datasets)
        folder = _cache_folder() / "features" / key if is_built_in else None
        _KEPT[key] = [_encoded(each, backbone, device, folder) for each in datasets], size
    return _KEPT[key][0]


def _is_augmented(inputs: Inputs) -> bool:
    return isinstance(inputs, LazyInputs) and inputs.store.is_augmented


def _cache_folder() -> Path:
    import pooch

    return Path(os.environ.get("LIMPET_CACHE_DIR") or pooch.os_cache("limpet")).expanduser()


def _encoded(
    dataset: Dataset, backbone: Backbone, device: torch.device, folder: Path | None
) -> Dataset:
    @torch.no_grad()
    def compute(inputs: Inputs) -> NDArray[Any]:
        spans = (slice(first, first + AT_ONCE) for first in range(0, len(inputs), AT_ONCE))
        batches = (torch.from_numpy(dataset.scaled(inputs[rows])).to(device) for rows in spans)
        return np.concatenate([backbone(batch).float().numpy(force=True) for batch in batches])

    def cached(inputs: Inputs, name: str) -> NDArray[Any]:
        if folder is None:
            return compute(inputs)
        try:
            return load_file(folder / name)["features"]
        except (OSError, SafetensorError, KeyError):
            features = compute(inputs)
        try:
            write_atomically(folder / name, save({"features": np.ascontiguousarray(features)}))
        except FileError:
            warnings.warn(f"Features can't be cached in {folder.parent}.", stacklevel=1)
        return features

    def features_of(inputs: Inputs, part: str) -> NDArray[Any]:
        """In several files, so that a run that is killed loses little."""
        starts, size = range(0, len(inputs), _EXAMPLES_A_FILE), _EXAMPLES_A_FILE
        bar = tqdm(starts, f"Features, {part}", disable=None, delay=2, leave=False)
        return np.concatenate(
            [cached(inputs[i : i + size], f"{part}-{i}.safetensors") for i in bar]
        )

    train, test = (
        features_of(dataset.train_inputs, "train"),
        features_of(dataset.test_inputs, "test"),
    )
    return replace(
        dataset, train_inputs=train, test_inputs=test, centre=0.0, scale=1.0, holds_features=True
    )
