"""The nearest class mean (Mensink et al. 2013)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from limpet.lab.methods.closed_form import ClosedForm

if TYPE_CHECKING:
    from torch import Tensor


class NearestMean(ClosedForm):
    """Predicts `argmin_c ‖x − μ_c‖`, with `μ_c` the mean of the class's features."""

    summary = "The class whose mean input, or mean backbone feature, is nearest"

    def start(self) -> None:
        super().start()
        self._sums: Any = 0

    def add(self, features: Tensor, targets: Tensor) -> None:
        self._sums += targets.T @ features

    def fit(self, counts: Tensor) -> None:
        self._means: Tensor = self._sums / counts.clamp(min=1)[:, None]

    def scores(self, features: Tensor) -> Tensor:
        return features @ self._means.T - self._means.square().sum(1) / 2

    def state_bytes(self) -> int:
        return int(getattr(self._sums, "nbytes", 0))
