import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """Small ops gain nothing from more, and on busy cores lose a great deal."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
