"""Noticing that a frozen weight has changed, without a copy of it."""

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

    def excess(self, weight: Tensor, rows: slice = slice(None)) -> Tensor:
        """Positive or NaN if these rows differ by more than rounding explains."""
        matrix = weight.detach()[rows].flatten(1).float()
        allowed = max(self.rounding, _rounding(weight)) * torch.linalg.vector_norm(matrix)
        return torch.dist(_project(matrix), self.rows[rows].to(matrix)) - allowed


def _rounding(weight: Tensor) -> float:
    return max(torch.finfo(weight.dtype).eps, _LEAST_ROUNDING)


def _project(matrix: Tensor) -> Tensor:
    with torch.autocast(matrix.device.type, enabled=False):
        return matrix @ _chirp(matrix.shape[1], matrix.device)


@lru_cache(maxsize=64)
def _chirp(width: int, device: torch.device) -> Tensor:
    """As good as noise, but fixed by a formula, for fingerprints are saved. No entry is small."""
    with torch.inference_mode(False):
        wave = torch.arange(1, width + 1, dtype=torch.float64, device="cpu").square().cos()
        return (wave.sign() * (0.7 + wave.abs() / 2)).to(device, torch.float32)
