"""The tuned settings that ship with the package."""

import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from limpet.lab.settings import read_setting
from limpet.lab.values import unknown

# A strength tuned under one value of these says little about another.
CONDITIONS = ("hidden", "train_classes", "calibrate")


@cache
def shipped_entries() -> dict[str, dict[str, list[dict[str, Any]]]]:
    return tomllib.loads((files("limpet.lab") / "tuned.toml").read_text(encoding="utf-8"))


def tuned_settings(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The first entry that was tuned for what the user asks for; empty if there is none."""
    for entry in shipped_entries().get(defaults["benchmark"], {}).get(defaults["method"], []):
        tuned = {key: read_setting(key, value) for key, value in entry.items() if key != "when"}
        when = {key: read_setting(key, value) for key, value in entry.get("when", {}).items()}
        if strange := when.keys() - CONDITIONS:
            raise unknown("condition in tuned.toml", min(strange), CONDITIONS)
        tuned_for = {**defaults, **tuned, **when}
        asked_for = {**defaults, **tuned, **given}
        if all(tuned_for[key] == asked_for[key] for key in CONDITIONS):
            return tuned
    return {}
