import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where an archive goes. One that is opened as a ledger keeps its projection in the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "archive"
