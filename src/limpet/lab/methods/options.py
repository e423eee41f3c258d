"""The settings that a method declares for itself."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic.fields import FieldInfo

from limpet.errors import ExtensionError
from limpet.lab.methods.base import Method
from limpet.lab.settings import GRID_KEYS, MEANINGS
from limpet.lab.values import Flag, Integer, Number, checked, key_spelling

_TAKEN = {*MEANINGS, *GRID_KEYS, "format", "title", "methods", "device"}
_TYPES = {bool: Flag, int: Integer, float: Number, str: Annotated[str, BeforeValidator(str)]}


def declared_options(method: type[Method]) -> dict[str, FieldInfo]:
    """A subclass adds to those of its bases."""
    declared = {
        key: each if isinstance(each, FieldInfo) else Field(each)
        for base in reversed(method.__mro__)
        for key, each in vars(base).get("options", {}).items()
    }
    for key, field in declared.items():
        if key in _TAKEN or key != key_spelling(key):
            raise ExtensionError(
                f"{method.__name__} can't have an option {key!r}. Choose a name in lower case "
                "that is no setting yet; to change a setting's default, put it under `defaults`."
            )
        if type(field.default) not in _TYPES:
            raise ExtensionError(
                f"The option {key!r} of {method.__name__} needs a default that shows its type: a "
                "number, a string, True or False."
            )
    return declared


def read_options(declared: Mapping[str, FieldInfo], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The value of every declared option, converted from text if need be."""
    return {
        key: checked(key, Annotated[_TYPES[type(field.default)], field], chosen[key])
        if key in chosen
        else field.default
        for key, field in declared.items()
    }
