import pytest
import torch

from fastgru.backends.cuda import driver
from fastgru.backends.gpu import cublas
from fastgru.checking import first_use
from tests.dispatch.cards import properties
from tests.tuning.conftest import tables  # noqa: F401


@pytest.fixture
def cards(monkeypatch):
    """The devices of `cards.py`. Which kernel fits them is real; all pass their first-use check."""
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: properties(device)[1:3])
    monkeypatch.setattr(driver, "load", lambda variant, device: None)
    monkeypatch.setattr(cublas, "serves", lambda device: True)
    monkeypatch.setattr(first_use, "problem", lambda *_: None)
