import pytest
import torch


def pytest_collectstart():
    """What a module draws as it is imported comes before `seeded`."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
