import pytest


@pytest.fixture(autouse=True)
def own_key_and_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("TRACEGYM_REDACTION_KEY", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.chdir(tmp_path)
