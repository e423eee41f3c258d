"""A frozen backbone's features, computed once in place of at every step of every run."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from limpet.lab.data.dataset import Dataset
from limpet.lab.data.lazy import Inputs, LazyInputs
from limpet.lab.data.own import content_digest
from limpet.lab.networks.backbone import AT_ONCE, Backbone, build_backbone
from limpet.lab.settings import Settings

KEPT_BYTES = 2 * 2**30

# A sweep's runs differ in their seed and method, and share these. The oldest come first.
_KEPT: dict[object, tuple[list[Dataset], int]] = {}


def as_features(settings: Settings, device: torch.device, datasets: list[Dataset]) -> list[Dataset]:
    """With features for inputs, or as they are if the backbone must see each batch."""
    parts = [inputs for each in datasets for inputs in (each.train_inputs, each.test_inputs)]
    if not settings.freeze_backbone or any(map(_is_augmented, parts)):
        return datasets
    key = content_digest(datasets, (settings.backbone_code, settings.backbone_size, device))
    if key not in _KEPT:
        backbone = build_backbone(settings, datasets[0], device)
        size = 4 * backbone.features * sum(map(len, parts))
        if size > KEPT_BYTES:
            return datasets
        while size + sum(kept for _, kept in _KEPT.values()) > KEPT_BYTES:
            del _KEPT[next(iter(_KEPT))]
        _KEPT[key] = [_encoded(each, backbone, device) for each in datasets], size
    return _KEPT[key][0]


def _is_augmented(inputs: Inputs) -> bool:
    return isinstance(inputs, LazyInputs) and inputs.store.is_augmented


def _encoded(dataset: Dataset, backbone: Backbone, device: torch.device) -> Dataset:
    @torch.no_grad()
    def features_of(inputs: Inputs) -> NDArray[Any]:
        features = np.empty((len(inputs), backbone.features), np.float32)
        for first in range(0, len(inputs), AT_ONCE):
            rows = slice(first, first + AT_ONCE)
            batch = torch.from_numpy(dataset.scaled(inputs[rows])).to(device)
            features[rows] = backbone(batch).numpy(force=True)
        return features

    train, test = features_of(dataset.train_inputs), features_of(dataset.test_inputs)
    return replace(
        dataset, train_inputs=train, test_inputs=test, centre=0.0, scale=1.0, holds_features=True
    )
