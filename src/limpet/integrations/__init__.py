"""limpet inside other libraries' trainers. Each module needs the extra that it names."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in (
        "avalanche",
        "lightning",
        "peft",
        "sentence_transformers",
        "transformers",
        "trl",
    ):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
