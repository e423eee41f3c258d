"""Learn something new without forgetting, by holding on to the weights that matter."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from limpet.comparison import compare
    from limpet.drift import Drift, Report
    from limpet.errors import LimpetError
    from limpet.estimators.base import Estimator
    from limpet.estimators.diagonal_fisher import DiagonalFisher
    from limpet.estimators.hessian_free import HessianFree
    from limpet.estimators.identity import Identity
    from limpet.estimators.kronecker_fisher import KroneckerFisher
    from limpet.estimators.measuring import importance
    from limpet.estimators.memory_aware import MemoryAware
    from limpet.likelihoods import Bernoulli, Categorical, Gaussian, Loss, Similarities
    from limpet.limit import Budget, DriftLimit, Keep
    from limpet.merging import merge
    from limpet.penalty import Penalty
    from limpet.repairing import repair
    from limpet.weights.adapters import Adapter
    from limpet.weights.statistics import freeze_statistics

__version__ = "0.3.0"

__all__ = [
    "Adapter",
    "Bernoulli",
    "Budget",
    "Categorical",
    "DiagonalFisher",
    "Drift",
    "DriftLimit",
    "Estimator",
    "Gaussian",
    "HessianFree",
    "Identity",
    "Keep",
    "KroneckerFisher",
    "LimpetError",
    "Loss",
    "MemoryAware",
    "Penalty",
    "Report",
    "Similarities",
    "compare",
    "freeze_statistics",
    "importance",
    "merge",
    "repair",
]

# Loaded on first use, so that `limpet --help` does not wait for torch.
_HOMES = {
    "Adapter": "weights.adapters",
    "Bernoulli": "likelihoods",
    "Budget": "limit",
    "Keep": "limit",
    "Categorical": "likelihoods",
    "DiagonalFisher": "estimators.diagonal_fisher",
    "Drift": "drift",
    "DriftLimit": "limit",
    "Estimator": "estimators.base",
    "Gaussian": "likelihoods",
    "HessianFree": "estimators.hessian_free",
    "Identity": "estimators.identity",
    "KroneckerFisher": "estimators.kronecker_fisher",
    "LimpetError": "errors",
    "Loss": "likelihoods",
    "MemoryAware": "estimators.memory_aware",
    "Penalty": "penalty",
    "Report": "drift",
    "Similarities": "likelihoods",
    "compare": "comparison",
    "freeze_statistics": "weights.statistics",
    "importance": "estimators.measuring",
    "merge": "merging",
    "repair": "repairing",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # type checkers would otherwise accept any name

    def __getattr__(name: str) -> Any:
        if name in ("errors", "extend", "integrations"):
            return import_module(f"limpet.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'limpet' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"limpet.{_HOMES[name]}"), name)
        return value
