"""A program written against the release still finds every name, argument and flag."""

import dataclasses
import json
import pickle

import pytest
import torch

import limpet
from limpet.lab import run
from tests.released import interface
from tests.released.penalties import FILES, dense, task

SIGNATURES = json.loads((FILES / "signatures.json").read_bytes())
FLAGS = json.loads((FILES / "flags.json").read_bytes())
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture
def unpickled():
    return pickle.loads((FILES / "objects.pickle").read_bytes())


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_released_call_is_still_one(name):
    """Arguments may be added or become optional. None may move, go or change its default."""
    present = interface.parameters(name)
    now = {argument: (place, *rest) for place, (argument, *rest) in enumerate(present)}
    for place, (argument, kind, default) in enumerate(SIGNATURES[name]):
        if kind.startswith("VAR_"):
            assert kind in [each[1] for each in present]
            continue
        place_now, kind_now, default_now = now.pop(argument)
        assert kind_now in (kind, "POSITIONAL_OR_KEYWORD"), argument
        assert kind not in BY_POSITION or place_now == place, argument
        assert default in (None, default_now), argument
    for argument, (_, kind, default) in now.items():
        assert kind.startswith("VAR_") or default is not None, f"{argument} is new and required"


@pytest.mark.parametrize("name", FLAGS)
def test_every_released_flag_is_still_one(name):
    assert set(interface.flags(name)) >= set(FLAGS[name])


def importance(**options):
    torch.manual_seed(0)
    inputs, labels = task(1)
    batch = inputs if "likelihood" in options else (inputs, labels)
    return limpet.importance(dense(), [batch], generator=torch.Generator(), **options)


@pytest.mark.parametrize("kind", ["estimator", "likelihood"])
def test_pickled_estimators_and_likelihoods_equal_new_ones_and_work(unpickled, kind):
    for old, new in zip(unpickled[f"{kind}s"], interface.picklable()[f"{kind}s"], strict=True):
        assert (old, hash(old), repr(old)) == (new, hash(new), repr(new))
        torch.testing.assert_close(importance(**{kind: old}), importance(**{kind: new}))


def test_pickled_settings_equal_new_ones_and_run(unpickled):
    old, new = unpickled["settings"], interface.picklable()["settings"]
    assert (old, hash(old), old.strength_source) == (new, hash(new), "given")
    assert dataclasses.replace(old, seed=3).seed == 3
    assert run(old)["accuracy"] == run(new)["accuracy"]


def test_an_estimator_of_ones_own_may_call_a_built_in_one(tmp_path):
    class Delegating(limpet.Estimator):
        def estimate(self, task):
            return limpet.KroneckerFisher().estimate(task)

        def describe(self):
            return "The Kronecker factors, by way of a class of one's own."

    model = dense()
    own, built_in, opened = (
        limpet.Penalty(model, estimator, strength=1.0)
        for estimator in (Delegating(), limpet.KroneckerFisher(), Delegating())
    )
    own.consolidate([task(1)])
    built_in.consolidate([task(1)])
    own.save(tmp_path / "own.safetensors")
    opened.load(tmp_path / "own.safetensors")
    torch.nn.init.normal_(model[0].weight)
    torch.testing.assert_close(opened(), built_in())
