"""What the release saved opens, and goes on as it did there. `make_files.py` wrote the files."""

import pytest
import torch
from safetensors.torch import load_file

import limpet
from tests.released.penalties import CASES, FILES, dense, sequel, task

READINGS = load_file(FILES / "readings.safetensors")


def assert_goes_on_as_released(penalty, name):
    released = {k.partition("/")[2]: v for k, v in READINGS.items() if k.startswith(f"{name}/")}
    assert released["value"] > 0
    torch.testing.assert_close(sequel(penalty, CASES[name]), released, rtol=2e-4, atol=2e-6)


def opened(name):
    penalty = CASES[name].fresh()
    penalty.load(FILES / "penalties" / f"{name}.safetensors")
    return penalty


@pytest.mark.parametrize("name", CASES)
def test_a_saved_penalty_opens_and_takes_another_task(name):
    assert_goes_on_as_released(opened(name), name)


@pytest.mark.parametrize("name", CASES)
def test_it_survives_being_saved_again(name, tmp_path):
    opened(name).save(tmp_path / "again.safetensors")
    penalty = CASES[name].fresh()
    penalty.load(tmp_path / "again.safetensors")
    assert_goes_on_as_released(penalty, name)


@pytest.mark.parametrize("name", CASES)
def test_the_same_program_gives_the_same_values_without_a_file(name):
    assert_goes_on_as_released(CASES[name].consolidated(), name)


def test_a_state_dict_opens():
    penalty = CASES["kronecker-each"].fresh()
    penalty.load_state_dict(torch.load(FILES / "state-dict.pt", weights_only=True))
    assert_goes_on_as_released(penalty, "kronecker-each")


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
