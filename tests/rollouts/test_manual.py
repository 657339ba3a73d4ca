import pytest

from tests.manual.pages import blocks
from tracegym import TracegymWarning


@pytest.mark.parametrize("block", blocks("docs/agent-function.md", "python"))
def test_the_examples_print_what_they_say(block, capsys, recwarn):
    exec(block, {"__name__": "manual"})
    assert capsys.readouterr().out == block.rpartition("# ")[2]
    said = [str(each.message) for each in recwarn if each.category is TracegymWarning]
    assert ["--allow-programs" in each for each in said] == [True] * ("subprocess" in block)
