"""Benchmarks for continual learning: `run(resolve("split-mnist", "ewc-exact"))`."""

from limpet.lab.resolving import resolve
from limpet.lab.running import run
from limpet.lab.settings import Settings

__all__ = ["Settings", "resolve", "run"]
