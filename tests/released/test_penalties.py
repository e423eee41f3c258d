"""What the release saved opens, and goes on as it did there. `make_files.py` wrote the files."""

import pytest
import torch
from safetensors.torch import load_file

from tests.released.penalties import CASES, FILES, sequel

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
