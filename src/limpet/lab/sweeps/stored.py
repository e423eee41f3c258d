"""A sweep's records and experiment as JSON holds them, and the checks on reading them back."""

from typing import Any

from limpet.lab import records
from limpet.lab.records import Record
from limpet.lab.settings import MEANINGS, Settings
from limpet.lab.sweeps.experiment import Entry, Experiment
from limpet.lab.sweeps.grids import label, seed_list, strength_list
from limpet.lab.sweeps.reading import FORMAT
from limpet.lab.values import flag


class FromNewerLimpet(Exception):
    """Unlike a damaged file, such a one must not be passed over or replaced."""


def encode_experiment(experiment: Experiment) -> dict[str, Any]:
    entries = [
        {
            "name": entry.name,
            "settings": entry.settings.to_dict(),
            "strength_source": entry.settings.strength_source,
            "strengths": entry.strengths,
            "tuning_seeds": entry.tuning_seeds,
            "seeds": entry.seeds,
            "retrain": entry.retrain,
        }
        for entry in experiment.entries
    ]
    return {
        "format": FORMAT,
        "title": experiment.title,
        "summary": experiment.summary,
        "entries": entries,
    }


def decode_experiment(stored: Any) -> Experiment:
    _require_known(stored, FORMAT)
    entries = tuple(
        Entry(
            name=label(entry["name"]),
            settings=decode_settings(entry),
            strengths=strength_list(entry["strengths"]),
            tuning_seeds=seed_list(entry["tuning_seeds"]),
            seeds=seed_list(entry["seeds"]),
            retrain=flag(entry["retrain"]),
        )
        for entry in stored["entries"]
    )
    if not entries:
        raise ValueError("it lists no method")
    return Experiment(title=label(stored["title"]), summary=stored["summary"], entries=entries)


def decode_settings(stored: Any) -> Settings:
    """A setting that did not exist when these were stored takes its default."""
    if strange := sorted(stored["settings"].keys() - MEANINGS.keys()):
        raise FromNewerLimpet(f"has the setting {strange[0]!r}")
    return Settings(**stored["settings"], strength_source=stored.get("strength_source"))


def decode_record(record: Any) -> tuple[Settings, Record]:
    """The record under its key, once all that a report reads from it is known to be there."""
    _require_known(record, records.FORMAT)
    settings = decode_settings(record)
    numbers = [record["state_bytes"], *(record["seconds"][part] for part in ("total", "curvature"))]
    words = [record["scenario"], record["device"], record["curvature"] or "", *record["warnings"]]
    words += [record["versions"]["limpet"], record["versions"]["torch"], str(record["threads"])]
    if record["status"] == "finished":
        numbers += [record[key] for key in ("final_accuracy", "mean_accuracy", "forgetting")]
        numbers += [record["final_validation_accuracy"]] if settings.validation > 0 else []
        matrix = record["accuracy"]
        if {len(matrix), *map(len, matrix)} != {settings.tasks}:
            raise ValueError("its accuracy matrix has the wrong size")
        numbers += [cell for trained, row in enumerate(matrix) for cell in row[: trained + 1]]
    else:
        words.append(record["divergence"])
    if not all(isinstance(each, int | float) and abs(each) < 1e18 for each in numbers):
        raise ValueError("a number is missing")
    if not all(isinstance(each, str) for each in words):
        raise ValueError("a description is missing")
    return settings, record


def _require_known(stored: Any, newest: int) -> None:
    if stored["format"] > newest:
        raise FromNewerLimpet(f"has format {stored['format']}")
