import pytest
import torch

from fastgru.dispatch import cache
from tests import card

collect_ignore_glob = [] if card.SIMULATED else ["test_*.py"]


@pytest.fixture(autouse=True)
def afresh(tmp_path, monkeypatch):
    """Unlike other tests, these keep the first-use check and PyTorch's default of TF32."""
    monkeypatch.setenv("FASTGRU_CHECKS", str(tmp_path / "checks"))
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
    cache.forget()
    torch.manual_seed(0)
