"""What a benchmark is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    summary: str
    dataset: str
    """A key of `limpet.lab.data.DATASETS`."""
    network: str = "mlp"
    """A key of `limpet.lab.networks.built_in.NETWORKS`."""
    scenario: Literal["task-incremental", "class-incremental", "domain-incremental"]
    """Only in the first is the task known at test time, so that it picks the head."""
    classes_per_task: int | None = None
    """Without it, each task holds every class under its own permutation of the pixels."""
    shuffle_classes: bool = False
    protocol: Mapping[str, Any]
    ewc_anchors: Literal["latest", "each"]
    fisher_strength: float
    """A guess at a good strength for the exact Fisher, from which the other guesses follow."""
