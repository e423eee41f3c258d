"""The methods that are a penalty and no more: each names an estimator of the library."""

from __future__ import annotations

from typing import ClassVar, Literal

import limpet
from limpet.errors import BadValueError
from limpet.lab.methods.base import Method
from limpet.lab.settings import Settings


class L2(Method):
    summary = "The same quadratic penalty on every weight"
    default_strength = 0.01

    def estimator(self) -> limpet.Estimator:
        return limpet.Identity()


class MemoryAwareSynapses(Method):
    summary = "Memory Aware Synapses"
    default_strength = 0.1

    def estimator(self) -> limpet.Estimator:
        return limpet.MemoryAware(max_examples=self.settings.max_examples)


class ExactEWC(Method):
    summary = "EWC with the exact diagonal Fisher"
    is_ewc = True
    kind: ClassVar[Literal["exact", "sample", "empirical", "batched"]] = "exact"

    def estimator(self) -> limpet.Estimator:
        return limpet.DiagonalFisher(
            self.kind,
            max_examples=self.settings.max_examples,
            batch_size=self.settings.group_size,
            reduction=self.settings.reduction,
        )


class OnlineEWC(ExactEWC):
    summary = "Exact EWC with one anchor, the latest weights, on every benchmark"
    is_ewc = False


class ExactEWCOn500(ExactEWC):
    summary = "EWC with the exact diagonal Fisher of 500 examples"
    defaults = {"max_examples": 500}


class SampledEWC(ExactEWC):
    summary = "EWC with one sampled label an example"
    kind = "sample"


class EmpiricalEWC(ExactEWC):
    summary = "EWC with the true labels"
    kind = "empirical"


class BatchedEWC(ExactEWC):
    summary = "EWC with squared gradients of whole batches"
    kind = "batched"

    @classmethod
    def guess_strength(cls, fisher_strength: float) -> float:
        return 100 * fisher_strength


class _HessianFree(Method):
    direction: ClassVar[Literal["momentum", "eigenvector"]]

    @classmethod
    def guess_strength(cls, fisher_strength: float) -> float:
        return fisher_strength / 10

    def estimator(self) -> limpet.Estimator:
        return limpet.HessianFree(
            self.direction,
            max_examples=self.settings.max_examples,
            normalize=self.settings.normalize,
            tolerance=self.settings.tolerance,
            max_iterations=self.settings.max_iterations,
        )


class AlongMomentum(_HessianFree):
    summary = "Hessian-free curvature along the optimizer's momentum"
    direction = "momentum"

    @classmethod
    def check(cls, settings: Settings) -> None:
        if settings.lora_rank:
            raise BadValueError(
                f"{settings.method} reads the momentum of each weight, which merged weights lack. "
                "Leave out lora_rank, or use hf-eigenvector."
            )
        if settings.momentum == 0:
            raise BadValueError(
                f"{settings.method} reads the optimizer's momentum: set momentum above 0."
            )
        if settings.direction_decay is not None and settings.optimizer != "adam":
            raise BadValueError("direction_decay is for Adam. Leave it out, or use that optimizer.")


class AlongEigenvector(_HessianFree):
    summary = "Hessian-free curvature along the top eigenvector"
    direction = "eigenvector"
    defaults = {"max_examples": 1000}


class Kronecker(Method):
    summary = "Kronecker-factored Fisher, one term a task"
    merge: ClassVar[bool] = False

    def estimator(self) -> limpet.Estimator:
        return limpet.KroneckerFisher(
            self.settings.kronecker_kind, max_examples=self.settings.max_examples, merge=self.merge
        )


class MergedKronecker(Kronecker):
    summary = "Kronecker-factored Fisher in constant memory"
    merge = True


class TunedKronecker(MergedKronecker):
    summary = "Merged Kronecker with a learning rate that falls within each task"
    defaults = {
        "rate": 0.006,
        "momentum": 0.9,
        "schedule": "linear",
        "batch_size": 256,
        "epochs": 5,
        "label_smoothing": 0.02,
    }


class RotatedKronecker(TunedKronecker):
    summary = "Merged Kronecker with Adam in the eigenbases of its factors"
    rotates = True
    defaults = TunedKronecker.defaults | {
        "rate": 0.012,
        "batch_size": 512,
        "epochs": 4,
        "max_examples": 15_000,
        "restart_optimizer": True,
    }


class PreconditionedKronecker(MergedKronecker):
    summary = "Merged Kronecker that preconditions gradients by old tasks' inputs"
    default_strength = 0.0
    defaults = {
        "optimizer": "sgd",
        "rate": 0.15,
        "first_rate": 0.1,
        "momentum": 0.9,
        "schedule": "linear",
        "clip_norm": 1.0,
        "batch_size": 128,
        "epochs": 5,
        "damping": 1e-3,
        "label_smoothing": 0.1,
    }
