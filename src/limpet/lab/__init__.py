"""Benchmarks for continual learning: `run(resolve("split-mnist", "ewc-exact"))`."""

from limpet.lab.benchmarks import Benchmark
from limpet.lab.benchmarks.own_data import OwnData
from limpet.lab.methods import Method
from limpet.lab.reports.reporting import report
from limpet.lab.runs.resolving import resolve
from limpet.lab.runs.running import run
from limpet.lab.settings import Settings
from limpet.lab.sweeps.experiment import Experiment
from limpet.lab.sweeps.reading import read_experiment
from limpet.lab.sweeps.results import Results, read_results
from limpet.lab.sweeps.sweeping import sweep

__all__ = [
    "Benchmark",
    "Experiment",
    "Method",
    "OwnData",
    "Results",
    "Settings",
    "read_experiment",
    "read_results",
    "report",
    "resolve",
    "run",
    "sweep",
]
