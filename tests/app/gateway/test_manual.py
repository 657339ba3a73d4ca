import pytest

from tests.manual.pages import blocks


@pytest.mark.usefixtures("no_warning")
def test_the_example_prints_what_it_says(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [block] = blocks("docs/gateway.md", "python")
    exec(block, {"__name__": "manual"})
    assert capsys.readouterr().out == block.rpartition("# ")[2]
