"""Detecting that a frozen weight has changed, without a copy of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

# Above what the order of a float32 sum can change.
_LEAST_ROUNDING = 1e-5


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """Each row's product with one fixed vector."""

    rows: Tensor
    rounding: float
    """That of the weight's dtype. A cast, or a merge that was undone, is no change."""

    @staticmethod
    def of(weight: Tensor) -> "Fingerprint":
        return Fingerprint(_project(weight.detach().flatten(1).float()), _rounding(weight))

    def excess(self, weight: Tensor) -> Tensor:
        return excesses([self], [weight])


def excesses(
    fingerprints: Sequence[Fingerprint], weights: Sequence[Tensor], rows: slice = slice(None)
) -> Tensor:
    """For weights of one shape: positive or NaN where these rows differ by more than rounding."""
    parts = [weight.detach()[rows] for weight in weights]
    matrices = (torch.stack(parts) if parts[1:] else parts[0][None]).flatten(2).float()
    expected = torch.stack([each.rows for each in fingerprints])[:, rows].to(matrices)
    rounding = max(fingerprints[0].rounding, _rounding(weights[0]))
    gaps = torch.linalg.vector_norm(_project(matrices) - expected, dim=1)
    return gaps - rounding * torch.linalg.vector_norm(matrices, dim=(1, 2))


def _rounding(weight: Tensor) -> float:
    return max(torch.finfo(weight.dtype).eps, _LEAST_ROUNDING)


def _project(matrix: Tensor) -> Tensor:
    with torch.autocast(matrix.device.type, enabled=False):
        return matrix @ _chirp(matrix.shape[-1], matrix.device)


@lru_cache(maxsize=64)
def _chirp(width: int, device: torch.device) -> Tensor:
    """A pseudo-random vector with no small entry, from a formula since fingerprints are saved."""
    with torch.inference_mode(False):
        wave = torch.arange(1, width + 1, dtype=torch.float64, device="cpu").square().cos()
        return (wave.sign() * (0.7 + wave.abs() / 2)).to(device, torch.float32)
