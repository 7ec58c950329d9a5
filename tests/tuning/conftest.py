import pytest

from fastgru.checking import first_use
from fastgru.dispatch import gpu


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    """An empty directory of the user's tables, and no verdict of any check."""
    monkeypatch.setenv("FASTGRU_TABLES", str(tmp_path / "tables"))
    monkeypatch.setenv("FASTGRU_CHECKS", str(tmp_path / "checks"))
    monkeypatch.setattr(first_use, "verdicts", {})
    monkeypatch.setattr(first_use, "warned", set())
    gpu.reload_tables()
    yield tmp_path / "tables"
    gpu.reload_tables()
