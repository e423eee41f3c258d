"""Ridge regression on random features, as in RanPAC (McDonnell et al. 2023)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from limpet.errors import DegenerateError
from limpet.lab.methods.closed_form import ClosedForm

if TYPE_CHECKING:
    from torch import Tensor


class Ridge(ClosedForm):
    """With `h = relu(x P)` for a fixed Gaussian P, it sums `G = Σ hᵀh` and `C = Σ hᵀy`.

        scores = h (G + λ I)⁻¹ C,    λ = regularization · mean(diag G)

    The sums do not depend on the order of the tasks, so it equals a fit to all of them at once.
    """

    summary = "Ridge regression on random ReLU features of the inputs or the backbone's features"
    options = {
        "random_features": Field(5000, ge=1, description="Number of random features"),
        "regularization": Field(1e-3, gt=0, description="λ, over the Gram matrix's mean diagonal"),
    }

    def start(self) -> None:
        super().start()
        self._state: list[Tensor] = []

    def add(self, features: Tensor, targets: Tensor) -> None:
        import torch

        if not self._state:
            width = self.options["random_features"]
            self._state = [
                torch.randn(features.shape[1], width, generator=self.generator).to(features),
                features.new_zeros(width, width, dtype=torch.float64),
                features.new_zeros(width, targets.shape[1], dtype=torch.float64),
            ]
        projection, gram, correlation = self._state
        hidden = (features @ projection).relu()
        gram += hidden.T @ hidden
        correlation += hidden.T @ targets

    def fit(self, counts: Tensor) -> None:
        import torch

        projection, gram, correlation = self._state
        damped = gram.clone()
        damped.diagonal().add_(self.options["regularization"] * gram.diagonal().mean())
        factor, failure = torch.linalg.cholesky_ex(damped)
        if failure:
            raise DegenerateError("The Gram matrix is singular. Raise regularization.")
        self._weights = torch.cholesky_solve(correlation, factor).to(projection)

    def scores(self, features: Tensor) -> Tensor:
        return (features @ self._state[0]).relu() @ self._weights

    def describe(self) -> str:
        return (
            f"Ridge regression in closed form on {self.options['random_features']:,} random ReLU "
            "features, as in RanPAC (McDonnell et al. 2023), with λ = "
            f"{self.options['regularization']:g} times the Gram matrix's mean diagonal."
        )

    def state_bytes(self) -> int:
        return sum(each.nbytes for each in self._state)
