"""A DeepSpeed that has renamed what limpet reads is refused. tests/heavy runs the real one."""

import sys
from types import SimpleNamespace

import pytest

import limpet
from limpet.errors import UnsupportedError
from tests.helpers import coin


@pytest.mark.parametrize(
    ("read", "attribute"), [("_renamed", "_renamed"), ("_hp_mapping", "get_full_hp_param")]
)
def test_a_deepspeed_without_hp_mapping(read, attribute, monkeypatch):
    deepspeed = SimpleNamespace(
        comm=SimpleNamespace(is_initialized=lambda: True),
        utils=SimpleNamespace(safe_get_full_fp32_param=lambda p: hasattr(p, read) or None),
    )
    penalty = limpet.Penalty(coin(), limpet.Identity(), strength=1.0)
    penalty.consolidate([])
    setattr(penalty.model.weight, attribute, None)
    monkeypatch.setitem(sys.modules, "deepspeed", deepspeed)
    with pytest.raises(UnsupportedError, match="_hp_mapping"):
        penalty.backward()
