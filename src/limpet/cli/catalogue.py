"""`limpet list`."""

from limpet.lab.benchmarks import BENCHMARKS
from limpet.lab.methods import METHODS
from limpet.lab.methods.options import declared_options
from limpet.lab.settings import MEANINGS, SETTABLE_KEYS
from limpet.lab.sweeps.experiment_file import SHIPPED
from limpet.lab.terminal import console, table


def list_choices() -> None:
    """List the benchmarks, methods, settings and experiments."""
    benchmarks = table("Benchmark", "Scenario", "Tasks")
    for name, benchmark in BENCHMARKS.items():
        benchmarks.add_row(name, benchmark.scenario, benchmark.summary)
    methods = table("Method", "What it does")
    for name, method in METHODS.items():
        methods.add_row(name, method.summary)
    settings = table("Setting (--set KEY=VALUE)", "Meaning")
    for key in SETTABLE_KEYS:
        settings.add_row(key, MEANINGS[key])
    for name, method in METHODS.items():
        for key, option in declared_options(method).items():
            settings.add_row(key, f"{name}: {option.description}")
    console().print(benchmarks, methods, settings)
    console().print("Name your own benchmark or method as module:Class. Join methods with +.")
    console().print(f"Experiments for `limpet sweep`: {', '.join(SHIPPED)}")
