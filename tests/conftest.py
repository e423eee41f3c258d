import os

import pytest
import torch

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or each of TRL's trainers reports its use


def pytest_collectstart():
    """What a module draws as it is imported comes before `seeded`."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIMPET_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
