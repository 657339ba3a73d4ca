"""`redact=` and several stores, in every framework."""

from pathlib import Path

import pytest

import tracegym
from tests.adapters.recording.agents import LANGCHAIN
from tests.adapters.recording.pausing import APPS, Middleware, StrandsAgent
from tests.recorders.redaction.fakes import ADDRESS, PASSWORD, bytes_of
from tests.scripted import call, in_turn, openai_server, say
from tracegym.core.episode import EpisodeEnded, EventBuffer
from tracegym.core.registry import registry
from tracegym.recorders.redaction import redacted

PROMPT = f"I am {ADDRESS}, badge B-1234. Try {PASSWORD}."


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("TRACEGYM_REDACTION_KEY", "k" * 32)


def login(password: str) -> str:
    """Log in."""
    return "welcome" if password == PASSWORD else "refused"


@pytest.fixture(scope="module")
def logging_in():
    with openai_server(in_turn(call("login", password=PASSWORD), say(f"{PASSWORD} works."))) as server:
        yield server.url


def leaks(store):
    return [each for each in (ADDRESS, PASSWORD) if each.encode() in bytes_of(store)]


def test_the_agent_sees_the_secrets_and_no_store_or_plugin_does(framework, logging_in, stored, monkeypatch):
    heard = []
    monkeypatch.setattr(registry(), "emit", lambda event, **arguments: heard.append((event, arguments)))
    stores = ["traces.db", "traces.jsonl"]
    agent = tracegym.record(framework.agent(logging_in, [login]), stores, redact=[r"B-\d+"])
    assert framework.ask(agent, PROMPT) == f"{PASSWORD} works."
    [run] = stored()
    assert (run.status, len(run.steps), run.tool_results[0].content) == ("done", 2, "welcome")
    assert run.answer.split()[0] in run.task.prompt and "B-1234" not in run.task.prompt
    assert (leaks("traces."), stored("traces.jsonl")) == ([], [run])
    assert sorted(event for event, _ in heard) == [
        "episode_end",
        "episode_start",
        "step",
        "step",
        "tool_result",
    ]
    assert PASSWORD not in str(heard)


@pytest.mark.parametrize("asker", ["agent", "episode"])
def test_whoever_asks_every_store_of_the_run_is_redacted(asker, logging_in, stored):
    agent = tracegym.record(LANGCHAIN.agent(logging_in, [login]), "traces.db", redact=asker == "agent")
    with tracegym.episode("traces.jsonl", "ticket-42", redact=asker == "episode") as episode:
        LANGCHAIN.ask(agent, PROMPT)
    episode.score(1, answer=PASSWORD)
    assert leaks("traces.") == []
    assert stored() == stored("traces.jsonl") and stored()[0].solved


def test_one_store_may_be_redacted_and_another_not(logging_in):
    agent = tracegym.record(LANGCHAIN.agent(logging_in, [login]), ["own.db", redacted("shared.db")])
    with tracegym.episode("own.db"):
        LANGCHAIN.ask(agent, PROMPT)
    assert (leaks("own.db"), leaks("shared.db")) == ([ADDRESS, PASSWORD], [])


def test_of_two_ways_to_one_store_the_redacting_one_wins(logging_in, stored):
    agent = tracegym.record(LANGCHAIN.agent(logging_in, [login]), redacted("traces.db"))
    with tracegym.episode("traces.db"):
        LANGCHAIN.ask(agent, PROMPT)
    assert (leaks("traces.db"), len(stored()[0].steps)) == ([], 2)


def test_the_redacting_way_wins_for_a_recorder_that_has_no_path(logging_in):
    agent = tracegym.record(LANGCHAIN.agent(logging_in, [login]), [own := EventBuffer(), redacted(own)])
    LANGCHAIN.ask(agent, PROMPT)
    assert (len(own.events), PASSWORD in str(own.events)) == (5, False)


def test_a_block_redacts_a_resumption_that_goes_to_a_trajectory_of_its_own(url, stored):
    app = Middleware(url)
    app.start()
    with pytest.warns(tracegym.TracegymWarning, match="no store"), tracegym.episode(redact=["sold"]):
        StrandsAgent(url, stores=[None]).start()
        app.resume()
    assert stored()[0].tool_results[-1].content.startswith("[CUSTOM_")


def test_a_redacted_recorder_that_cannot_resume_is_not_told_of_the_pause_that_it_missed(url):
    Middleware(url).start()
    Middleware(url, stores=["traces.db", redacted(late := EventBuffer())]).resume()
    assert [len(each.trajectory.steps) for each in late.events if isinstance(each, EpisodeEnded)] == [3]


@pytest.mark.heavy
@pytest.mark.parametrize("kind", APPS)
def test_a_redacted_run_pauses_and_resumes(kind, url, stored):
    def app():
        made = kind(url, stores=())
        made.agent = tracegym.record(made.agent, ["traces.db", "traces.jsonl"], redact=["tea"])
        return made

    app().start()
    app().resume()
    assert app().resume() == "Sold."
    [run] = stored()
    assert (run.status, len(run.steps), len(run.tool_results), stored("traces.jsonl")) == (
        "done",
        4,
        3,
        [run],
    )
    assert b"Sell tea" not in bytes_of("traces.")


@pytest.mark.parametrize("redact", ["yes", ["("], 1])
def test_a_bad_redact_is_refused_before_a_store_is_made(redact, logging_in):
    with pytest.raises(tracegym.InputError, match="redact"):
        tracegym.record(LANGCHAIN.agent(logging_in), redact=redact)
    with pytest.raises(tracegym.InputError, match="redact"):
        tracegym.episode("traces.db", redact=redact)
    assert not Path("traces.db").exists()
