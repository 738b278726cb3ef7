import pytest
import torch

from tests.adapters import cuda_stand_in


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def gpu():
    with cuda_stand_in.installed():
        yield
