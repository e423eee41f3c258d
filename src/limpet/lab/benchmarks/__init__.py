"""The benchmarks: sequences of tasks, each with a protocol."""

from limpet.lab.benchmarks.base import Benchmark
from limpet.lab.benchmarks.published import BENCHMARKS

__all__ = ["BENCHMARKS", "Benchmark"]
