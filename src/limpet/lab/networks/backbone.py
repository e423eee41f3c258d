"""A pretrained backbone, frozen or not."""

import hashlib
from copy import deepcopy
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from limpet.errors import BadValueError, MismatchError
from limpet.lab.data.dataset import Dataset
from limpet.lab.data.seeding import seeded
from limpet.lab.networks.factories import find_factory
from limpet.lab.networks.lora import add_lora
from limpet.lab.networks.pretrained import files_digest, load_pretrained, locate
from limpet.lab.settings import Settings
from limpet.lab.user_code.importing import user_errors
from limpet.lab.values import names_function

AT_ONCE = 32
"""Examples in a pass without gradients: small inputs may be enlarged a hundredfold."""
_OVERSHOOT = 0.25  # a user's bicubic resizing leaves the range a little


class Backbone(nn.Module):
    """Maps a task's inputs to features. Frozen or with LoRA, it stays in evaluation mode."""

    features: int

    def __init__(self, body: nn.Module, *, frozen: bool) -> None:
        super().__init__()
        self.body, self.frozen = body, frozen
        self._stays_in_eval = frozen
        if frozen:
            body.requires_grad_(False)

    def add_lora(self, rank: int) -> None:
        add_lora(self.body, rank)
        self._stays_in_eval = True
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self._stays_in_eval)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.frozen or not (self.training or torch.is_grad_enabled()):
            return torch.cat([self._features(part) for part in inputs.split(AT_ONCE)])
        return self._features(inputs)

    def _features(self, inputs: Tensor) -> Tensor:
        features = self.body(inputs.clone())  # it may change its input in place
        if not isinstance(features, Tensor) or features.ndim not in (2, 4):
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features)
            raise BadValueError(f"it returned {found}, not a vector or a feature map an example")
        return features.mean((2, 3)) if features.ndim == 4 else features


class _Pixels(nn.Module):
    """Undoes the standardising of a data set, so that values run from 0 to 1."""

    centre: Tensor
    scale: Tensor

    def __init__(self, dataset: Dataset) -> None:
        super().__init__()
        is_centred = np.any(dataset.centre)  # only shipped bytes are
        self.register_buffer("centre", torch.tensor(dataset.centre / 255 if is_centred else 0.0))
        self.register_buffer("scale", torch.tensor(dataset.scale / 255 if is_centred else 1.0))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.scale + self.centre


def backbone_digest(name: str) -> str:
    """Of its weights, and of its code or configuration."""
    return call_factory(name)[1] if names_function(name) else files_digest(locate(name))


def build_backbone(settings: Settings, dataset: Dataset, device: torch.device) -> Backbone:
    """In evaluation mode, and tried on the data. It moves no random stream."""
    name = settings.backbone or ""
    sample = torch.from_numpy(dataset.scaled(dataset.train_inputs[:AT_ONCE]))
    if names_function(name):
        body, digest = call_factory(name)
    else:
        folder, pixels = locate(name), _Pixels(dataset)
        _require_pixels(pixels(sample), name)
        with seeded(0):
            body = nn.Sequential(pixels, load_pretrained(folder, settings.backbone_size))
        digest = files_digest(folder)
    if digest != settings.backbone_code:
        raise MismatchError(
            f"The backbone {name!r} differs from the one that these settings were made with. Start "
            "again; on a cluster, give the workers the same code and weights."
        )
    backbone = Backbone(body, frozen=settings.freeze_backbone).to(device).eval()
    failure = (
        f"The backbone {name!r} failed on float32 inputs, each of shape {tuple(sample.shape[1:])}"
    )
    remedy = "Try it without backbone_size." if settings.backbone_size else ""
    with user_errors(failure, remedy), seeded(0), torch.no_grad():
        backbone.features = backbone(sample[:2].to(device)).shape[1]
    return backbone


def _require_pixels(sample: Tensor, name: str) -> None:
    least, most = sample.min().item(), sample.max().item()
    if least < -_OVERSHOOT or most > 1 + _OVERSHOOT:
        raise BadValueError(
            f"The backbone {name!r} normalises images itself, and takes uint8 values or ones from "
            f"0 to 1. These run from {least:.3g} to {most:.3g}. Leave out your own normalisation, "
            "or set the data's scale."
        )


def call_factory(name: str, code: str | None = None) -> tuple[nn.Module, str]:
    """Its module, and a digest of the weights and of `code`, by default the function's digest."""
    factory = find_factory(name, "backbone")
    digest = hashlib.sha256((code or factory.digest).encode())
    # Seeded, so that a layer which the function leaves untrained has one digest.
    with user_errors(f"The backbone {name!r} failed"), seeded(0):
        if not isinstance(body := factory.build(), nn.Module):
            raise TypeError(f"it returned {type(body).__name__}, not a torch.nn.Module")
        body = deepcopy(body).float()  # the function may keep it, and a run must not train that one
        for tensor in (*body.parameters(), *body.buffers()):
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return body, digest.hexdigest()
