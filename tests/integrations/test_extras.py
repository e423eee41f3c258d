import importlib
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "missing", "extra"),
    [
        ("transformers", "transformers", "transformers"),
        ("transformers", "accelerate", "transformers"),
        ("peft", "peft", "transformers"),
        ("trl", "trl", "trl"),
        ("sentence_transformers", "sentence_transformers", "sentence-transformers"),
        ("lightning", "lightning", "lightning"),
        ("avalanche", "avalanche", "avalanche"),
    ],
)
def test_a_missing_package_names_the_extra(module, missing, extra, monkeypatch):
    for name in [missing, *(name for name in sys.modules if name.startswith(f"{missing}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    for name in [name for name in sys.modules if name.startswith(f"limpet.integrations.{module}")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ModuleNotFoundError, match=rf"\[{extra}\]"):
        importlib.import_module(f"limpet.integrations.{module}")
