"""What a sweep shows in the terminal."""

from rich.table import Table
from rich.text import Text

from limpet.lab import terminal
from limpet.lab.records import Record
from limpet.lab.settings import Settings, format_value
from limpet.lab.sweeps.experiment import Experiment
from limpet.lab.sweeps.grids import format_seeds
from limpet.lab.sweeps.jobs import Failure
from limpet.lab.sweeps.results import Results


def run_line(name: str, settings: Settings, result: Record | Failure) -> str:
    strength = "" if settings.strength_source is None else f", strength {settings.strength:g}"
    if isinstance(result, Failure):
        outcome = f"FAILED. {result.error}"
    elif result["status"] == "diverged":
        outcome = "diverged"
    else:
        held_out = result.get("final_validation_accuracy")
        outcome = f"test {result['final_accuracy']:.2f}%"
        outcome = outcome if held_out is None else f"validation {held_out:.2f}%, {outcome}"
    return f"{name}{strength}, seed {settings.seed}: {outcome}"


def show_plan(experiment: Experiment, notes: list[str]) -> None:
    out = terminal.console()
    out.print(f"{experiment.title}: {experiment.run_count:,} runs", soft_wrap=True)
    for entry in experiment.entries:
        parts = [f"strengths {format_value(entry.strengths)}"] if entry.has_strength else []
        if len(entry.strengths) > 1:
            parts.append(f"tuning seeds {format_seeds(entry.tuning_seeds)}")
        parts.append(
            f"seeds {format_seeds(entry.seeds)}" + (", on all data" if entry.retrain else "")
        )
        parts.append(f"{entry.settings.tasks} tasks of {entry.settings.task_length}")
        out.print(f"  {entry.name}, {entry.run_count:,} runs: {'; '.join(parts)}", soft_wrap=True)
    for note in notes:
        out.print(note, soft_wrap=True)


def show_results(results: Results) -> None:
    out = terminal.console()
    out.print(_results_table(results))
    for method in results.methods:
        for remark in method.remarks:
            out.print(f"{method.name}: {remark}.", style="yellow", soft_wrap=True)
    for damage in results.damaged:
        out.print(f"{damage} It is left out.", style="yellow", soft_wrap=True)


def _results_table(results: Results) -> Table:
    table = terminal.table("Method", "Strength", "Test accuracy, %", "Seeds", numeric=True)
    for method in results.methods:
        is_chosen = method.entry.has_strength and method.strength is not None
        table.add_row(
            Text(method.name),
            f"{method.strength:g}" if is_chosen else "–",
            str(method.accuracy or "–"),
            str(len(method.final.finished)),
        )
    return table
