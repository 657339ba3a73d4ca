from langchain.agents import create_agent

from tests.adapters.recording.agents import LANGCHAIN
from tests.manual.pages import blocks
from tests.recorders.redaction.fakes import bytes_of
from tests.scripted import openai_server, say
from tracegym.recorders.redaction.placeholders import PLACEHOLDER


def test_the_manuals_examples_run(capsys, no_warning):
    with openai_server(lambda request: say("Done.")) as server:
        names = {"my_agent": create_agent(LANGCHAIN.model(server.url), [])}
        for block in blocks("docs/redaction.md", "python"):
            exec(block, names)
    [shown] = blocks("docs/redaction.md", "text")
    assert PLACEHOLDER.sub("@@", capsys.readouterr().out) == PLACEHOLDER.sub("@@", shown)
    assert [b"example.org" in bytes_of(each) for each in ("traces.db", "own.db", "shared.db")] == [
        False,
        True,
        False,
    ]
