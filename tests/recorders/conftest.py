import pytest


@pytest.fixture(params=["traces.db", "traces.jsonl"])
def path(request, tmp_path):
    """Where to record, once for each kind of file."""
    return tmp_path / request.param
