"""The five published tables, and what their papers say of how they were made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from limpet.lab.sweeps.estimates import Estimate


@dataclass(frozen=True, kw_only=True)
class PublishedTable:
    """Its protocol is its benchmark's, in `limpet.lab.benchmarks`."""

    source: str
    accuracy: Mapping[str, Estimate]
    """By method: percent, the mean over tasks after the last one, at the best strength."""
    curves: Mapping[str, Mapping[float, float]] = field(default_factory=dict)
    """By method: accuracy by strength, read off the paper's plot to about half a point."""
    gpu_seconds: Mapping[str, int] = field(default_factory=dict)
    seeds: int | None = None
    strengths: Sequence[float] = ()
    networks: Sequence[tuple[int, ...]] = ()
    """The values of `hidden` that the paper searched, if it did."""
    unstated: Sequence[str] = ()
    """What the paper leaves open, so that our protocol is one reading of it."""


def _fisher_table(
    means: Sequence[float],
    errors: Sequence[float],
    seconds: Sequence[int],
    plot: Mapping[float, Sequence[float]],
    best: Sequence[float],
) -> PublishedTable:
    methods = ("ewc-exact", "ewc-exact-500", "ewc-sample", "ewc-empirical", "ewc-batched", "none")
    rows = zip(methods, means, errors, strict=True)
    return PublishedTable(
        source="van de Ven, “On the Computation of the Fisher Information in Continual Learning”, "
        "ICLR 2025 blog post (arXiv:2502.11756)",
        accuracy={method: Estimate(mean, error, 30) for method, mean, error in rows},
        curves={
            method: {each: row[index] for each, row in plot.items()} | {strength: means[index]}
            for index, (method, strength) in enumerate(zip(methods, best, strict=False))
        },
        gpu_seconds=dict(zip(methods, seconds, strict=True)),
        seeds=30,
        strengths=[10.0**power for power in range(14)],
    )


def _hessian_free_table(
    means: Sequence[float],
    *unstated: str,
    strengths: Sequence[float] = (),
    networks: Sequence[tuple[int, ...]] = (),
) -> PublishedTable:
    methods = ("ewc-exact", "hf-momentum", "hf-eigenvector", "kronecker")
    return PublishedTable(
        source="“Overcoming Catastrophic Forgetting via Hessian-free Curvature Estimates”, "
        "ICLR 2020 submission (OpenReview H1ls_eSKPH)",
        accuracy={method: Estimate(mean) for method, mean in zip(methods, means, strict=True)},
        strengths=strengths,
        networks=networks,
        unstated=(
            *unstated,
            "which form of the Fisher its EWC uses",
            "whether that keeps each task's anchor",
            "whether Adam restarts for each task",
            "whether its momentum of 0.5 is Adam's",
            "how many seeds it ran",
        ),
    )


_SOFTMAX = "which outputs the training softmax covers"

PUBLISHED = {
    "split-mnist": _fisher_table(
        (99.12, 98.93, 99.12, 99.12, 99.11, 85.41),
        (0.16, 0.15, 0.12, 0.12, 0.16, 0.88),
        (121, 58, 101, 100, 58, 53),
        plot={
            1e2: (91.8, 91.0, 84.9, 84.4, 84.8),
            1e4: (99.0, 97.4, 87.0, 87.0, 84.6),
            1e6: (99.1, 98.9, 95.9, 95.9, 86.8),
            1e7: (98.8, 98.9, 97.9, 97.9, 91.1),
            1e9: (98.8, 98.8, 99.1, 99.1, 97.9),
        },
        best=(1e5, 1e6, 1e9, 1e9, 1e11),
    ),
    "split-cifar10": _fisher_table(
        (84.91, 84.57, 83.77, 83.28, 83.38, 69.53),
        (0.65, 0.72, 0.72, 0.77, 0.66, 1.34),
        (972, 668, 817, 817, 667, 627),
        plot={1e5: (84.9, 84.6, 73.3, 69.9, 70.2)},
        best=(1e5, 1e5, 1e9, 1e9, 1e12),
    ),
    "permuted-mnist": _hessian_free_table(
        (51.62, 62.58, 61.63, 83.82),
        "which of its two networks each method had",
        strengths=(1, 2, 3, 10, 20, 30, 100, 300),
        networks=((100, 100), (200,)),
    ),
    "disjoint-mnist": _hessian_free_table(
        (86.11, 91.01, 72.69, 94.93), _SOFTMAX, strengths=[10.0**power for power in range(8)]
    ),
    "single-head-mnist": _hessian_free_table(
        (46.73, 57.54, 55.36, 57.2),
        _SOFTMAX,
        "the order of the pairs",
        "the optimizer and the number of epochs",
    ),
}
