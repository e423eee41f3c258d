"""What a sweep shows in the terminal."""

from limpet.lab import terminal
from limpet.lab.records import Record
from limpet.lab.settings import Settings, format_value
from limpet.lab.sweeps.experiment import Entry, Experiment
from limpet.lab.sweeps.grids import format_seeds
from limpet.lab.sweeps.jobs import Failure


def run_line(entry: Entry, settings: Settings, result: Record | Failure) -> str:
    strength = "" if settings.strength_source is None else f", strength {settings.strength:g}"
    if isinstance(result, Failure):
        outcome = f"FAILED. {result.error}"
    elif result["status"] == "diverged":
        outcome = "diverged"
    else:
        held_out = result.get("final_validation_accuracy")
        outcome = f"test {result['final_accuracy']:.2f}%"
        outcome = outcome if held_out is None else f"validation {held_out:.2f}%, {outcome}"
    point = f", {entry.grid_point(settings)}" if entry.grid else ""
    return f"{entry.name}{strength}{point}, seed {settings.seed}: {outcome}"


def show_plan(experiment: Experiment, notes: list[str]) -> None:
    out = terminal.console()
    out.print(f"{experiment.title}: {experiment.run_count:,} runs", soft_wrap=True)
    for entry in experiment.entries:
        parts = [f"strengths {format_value(entry.strengths)}"] if entry.has_strength else []
        parts += entry.searched()
        if entry.is_searched:
            parts.append(f"tuning seeds {format_seeds(entry.tuning_seeds)}")
        parts.append(
            f"seeds {format_seeds(entry.seeds)}" + (", on all data" if entry.retrain else "")
        )
        parts.append(f"{entry.settings.tasks} tasks of {entry.settings.task_length}")
        out.print(f"  {entry.name}, {entry.run_count:,} runs: {'; '.join(parts)}", soft_wrap=True)
    for note in notes:
        out.print(note, soft_wrap=True)
