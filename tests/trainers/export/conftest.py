import pytest

from tests.scripted import openai_server, say


def search(pattern: str, limit: int) -> str:
    """Search the logs."""
    return ""


@pytest.fixture(scope="session")
def sent_tools():
    """One tool, as each framework's own client sends it."""
    from tests.adapters.recording.agents import FRAMEWORKS

    with openai_server(lambda request: say("Done.")) as server:
        for framework in FRAMEWORKS:
            framework.ask(framework.agent(server.url, [search]), "Hello.")
    return {framework.name: body["tools"] for framework, body in zip(FRAMEWORKS, server.bodies, strict=True)}
