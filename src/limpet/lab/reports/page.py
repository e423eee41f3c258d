"""The report's HTML page."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from limpet.lab.reports.departures import departures, published_accuracy, published_table
from limpet.lab.reports.drawing import data_url
from limpet.lab.reports.tables import (
    LEGEND,
    main_table,
    measures_table,
    pairs_table,
    transfer_table,
)
from limpet.lab.reports.templating import render
from limpet.lab.reports.wording import protocol, shared_by_all
from limpet.lab.settings import MEANINGS, PENALTY_KEYS, format_value
from limpet.lab.sweeps.grids import format_seeds
from limpet.lab.sweeps.results import MethodResult, Results
from limpet.lab.terminal import SCENARIOS


def report_page(results: Results, figures: Mapping[str, Figure]) -> str:
    records = [record for method in results.methods for record in method.records.values()]
    departed = {method.name: departures(method) for method in results.methods}
    settings = {method.name: _settings(method) for method in results.methods}
    machines = {
        f"limpet {each['versions']['limpet']} and torch {each['versions']['torch']} on "
        f"{each['device']} (threads: {each['threads']})"
        for each in records
    }
    return render(
        "report.html",
        results=results,
        figures={name: data_url(figure) for name, figure in figures.items()},
        scenario=records[0]["scenario"] if records else None,
        scenarios=SCENARIOS,
        protocol=protocol(results),
        table=next(filter(None, map(published_table, results.methods)), None),
        tables=[main_table(results), measures_table(results), transfer_table(results)],
        pairs=pairs_table(results),
        legend=LEGEND,
        published_accuracy=published_accuracy,
        departures=departed,
        shared_departures=shared_by_all(list(departed.values())),
        settings=settings,
        shared_settings=_shared_settings(results.methods),
        format_seeds=format_seeds,
        format_value=format_value,
        machines=sorted(machines),
    )


def _shared_settings(methods: Sequence[MethodResult]) -> list[str]:
    """Those of the penalty need to be shared only by the methods that have one."""
    penalised = shared_by_all([_settings(each) for each in methods if each.entry.has_penalty])
    of_penalty = [each for each in penalised if each.partition("=")[0] in PENALTY_KEYS]
    return list(dict.fromkeys([*shared_by_all(list(map(_settings, methods))), *of_penalty]))


def _settings(method: MethodResult) -> list[str]:
    left_out = {"strength", "seed", "options", *(() if method.entry.has_penalty else PENALTY_KEYS)}
    settings = method.entry.final_settings
    values = {key: getattr(settings, key) for key in MEANINGS} | dict(settings.options or ())
    return [
        f"{key}={format_value(value)}"
        for key, value in values.items()
        if key not in left_out and value is not None
    ]
