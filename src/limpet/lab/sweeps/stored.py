"""A sweep's records and experiment as JSON holds them, and the checks on reading them back."""

from dataclasses import fields
from typing import Annotated, Any

from pydantic import BaseModel, Field

from limpet.errors import NewerFormatError, UnreadableError
from limpet.lab import records
from limpet.lab.records import Record
from limpet.lab.settings import MEANINGS, Settings
from limpet.lab.sweeps.experiment import Entry, Experiment
from limpet.lab.sweeps.grids import Label
from limpet.lab.sweeps.migration import upgraded
from limpet.lab.values import checked

FORMAT = 1

_Number = Annotated[float, Field(gt=-1e18, lt=1e18)]


class _Record(BaseModel, strict=True, defer_build=True):
    """What a report reads from any record."""

    scenario: str
    device: str
    threads: int
    description: str | None = None
    curvature: str | None
    warnings: list[str]
    versions: dict[str, str]
    seconds: dict[str, _Number]
    state_bytes: _Number


class _Diverged(_Record):
    divergence: str


class _Finished(_Record):
    accuracy: list[list[_Number | None]]
    final_accuracy: _Number
    mean_accuracy: _Number
    forgetting: _Number
    peak_forgetting: _Number | None = None
    backward_transfer: _Number | None = None
    forward_transfer: _Number | None = None
    pooled_accuracy: _Number | None = None


class _Validated(_Finished):
    final_validation_accuracy: _Number


def encode_experiment(experiment: Experiment) -> dict[str, Any]:
    entries = [
        {each.name: getattr(entry, each.name) for each in fields(entry)}
        | _encode(entry.settings)
        | {"grid": list(map(_encode, entry.grid))}
        for entry in experiment.entries
    ]
    heading = {key: getattr(experiment, key) for key in ("title", "summary", "migrated_digests")}
    return {"format": FORMAT, **heading, "entries": entries}


def decode_experiment(stored: Any) -> Experiment:
    _require_known(stored, FORMAT)
    if not stored["entries"]:
        raise UnreadableError("it lists no method")
    entries = [
        {"has_penalty": entry.get("strength_source") is not None}
        | entry
        | {
            "settings": decode_settings(entry),
            "grid": list(map(decode_settings, entry.get("grid", ()))),
        }
        for entry in stored["entries"]
    ]
    return Experiment(
        title=checked("title", Label, stored["title"]),
        summary=stored["summary"],
        entries=checked("entries", tuple[Entry, ...], entries),
        migrated_digests=checked("digests", dict[str, str], stored.get("migrated_digests", {})),
    )


def _encode(settings: Settings) -> dict[str, Any]:
    return {"settings": settings.to_dict(), "strength_source": settings.strength_source}


def decode_settings(stored: Any) -> Settings:
    """A setting that did not exist when these were stored takes its default."""
    if strange := sorted(stored["settings"].keys() - MEANINGS.keys()):
        raise NewerFormatError(f"has the setting {strange[0]!r}")
    return Settings(**stored["settings"], strength_source=stored.get("strength_source"))


def decode_record(record: Any) -> tuple[Settings, Record]:
    """The record under its key, once all that a report reads from it is known to be there."""
    _require_known(record, records.FORMAT)
    settings = decode_settings(record)
    finished = _Validated if settings.validation > 0 else _Finished
    (finished if record["status"] == "finished" else _Diverged).model_validate(record)
    if {"total", "curvature", "limpet", "torch"} - {*record["seconds"], *record["versions"]}:
        raise UnreadableError("a time or a version is missing")
    if record["status"] == "finished":
        matrix = record["accuracy"]
        if {len(matrix), *map(len, matrix)} != {settings.tasks}:
            raise UnreadableError("its accuracy matrix has the wrong size")
        if any(None in row[: trained + 1] for trained, row in enumerate(matrix)):
            raise UnreadableError("a number is missing")
    return settings, upgraded(record)


def _require_known(stored: Any, newest: int) -> None:
    if stored["format"] > newest:
        raise NewerFormatError(f"has format {stored['format']}")
