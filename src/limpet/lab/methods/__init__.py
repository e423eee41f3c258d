"""The methods: which estimator each one uses, and the settings it brings along."""

# Annotations stay unevaluated, so that listing the methods does not import torch.
from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import limpet
from limpet.lab.settings import Settings

MakeEstimator = Callable[[Settings], "limpet.Estimator"]


@dataclass(frozen=True)
class Method:
    summary: str
    estimator: MakeEstimator | None = None
    """Without one, there is no penalty."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    guess: Callable[[float], float] = lambda fisher_strength: fisher_strength
    """A sensible strength, given one for the exact Fisher on the same benchmark."""
    is_ewc: bool = False
    """Takes the anchors that the benchmark's paper gives to EWC."""
    replays: bool = False
    """Trains on the data of all tasks so far."""
    reads_optimizer: bool = False
    integrates_path: bool = False
    """Its importances come from the training itself, not from the estimator."""


def _diagonal(kind: Literal["exact", "sample", "empirical", "batched"]) -> MakeEstimator:
    return lambda settings: limpet.DiagonalFisher(
        kind,
        max_examples=settings.max_examples,
        batch_size=settings.group_size,
        reduction=settings.reduction,
    )


def _hessian_free(direction: Literal["momentum", "eigenvector"]) -> MakeEstimator:
    return lambda settings: limpet.HessianFree(
        direction,
        max_examples=settings.max_examples,
        normalize=settings.normalize,
        tolerance=settings.tolerance,
        max_iterations=settings.max_iterations,
    )


def _kronecker(*, merge: bool) -> MakeEstimator:
    return lambda settings: limpet.KroneckerFisher(
        settings.kronecker_kind, max_examples=settings.max_examples, merge=merge
    )


METHODS = {
    "none": Method("No protection: the lower bound"),
    "joint": Method("Trains on all tasks so far: the upper bound", replays=True),
    "l2": Method(
        "The same pull on every weight", lambda _: limpet.Identity(), guess=lambda _: 0.01
    ),
    "ewc-exact": Method("EWC with the exact diagonal Fisher", _diagonal("exact"), is_ewc=True),
    "ewc-exact-500": Method(
        "EWC with the exact diagonal Fisher of 500 examples",
        _diagonal("exact"),
        {"max_examples": 500},
        is_ewc=True,
    ),
    "ewc-sample": Method("EWC with one sampled label an example", _diagonal("sample"), is_ewc=True),
    "ewc-empirical": Method("EWC with the true labels", _diagonal("empirical"), is_ewc=True),
    "ewc-batched": Method(
        "EWC with squared gradients of whole batches",
        _diagonal("batched"),
        guess=lambda fisher_strength: 100 * fisher_strength,
        is_ewc=True,
    ),
    "hf-momentum": Method(
        "Hessian-free curvature along the optimizer's momentum",
        _hessian_free("momentum"),
        guess=lambda fisher_strength: fisher_strength / 10,
        reads_optimizer=True,
    ),
    "hf-eigenvector": Method(
        "Hessian-free curvature along the top eigenvector",
        _hessian_free("eigenvector"),
        {"max_examples": 1000},
        guess=lambda fisher_strength: fisher_strength / 10,
    ),
    "kronecker": Method("Kronecker-factored Fisher, one term a task", _kronecker(merge=False)),
    "kronecker-merged": Method(
        "Kronecker-factored Fisher in constant memory", _kronecker(merge=True)
    ),
    "kronecker-tuned": Method(
        "Merged Kronecker with a rate that falls within each task",
        _kronecker(merge=True),
        {
            "rate": 0.006,
            "momentum": 0.9,
            "schedule": "linear",
            "batch_size": 256,
            "epochs": 5,
            "label_smoothing": 0.02,
        },
    ),
    "kronecker-preconditioned": Method(
        "Merged Kronecker that turns gradients away from old tasks' inputs",
        _kronecker(merge=True),
        {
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
        },
        guess=lambda _: 0.0,
    ),
    "si": Method(
        "Synaptic Intelligence",
        lambda _: limpet.Identity(),
        guess=lambda _: 1.0,
        integrates_path=True,
    ),
    "mas": Method(
        "Memory Aware Synapses",
        lambda settings: limpet.MemoryAware(max_examples=settings.max_examples),
        guess=lambda _: 0.1,
    ),
}
