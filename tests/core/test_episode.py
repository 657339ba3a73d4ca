"""The way from an episode to its recorders."""

import pickle
from pathlib import Path

import pytest

import tracegym
from tests.recorders.redaction.fakes import ADDRESS, bytes_of
from tests.scripted import say
from tracegym import Step, ToolResult, TracegymWarning
from tracegym.core.episode import Episode, EventBuffer, Sink
from tracegym.core.registry import registry
from tracegym.recorders.redaction import Redactor, redaction_by

EVENTS = ["episode_start", "step", "tool_result", "episode_end"]


class FourMethods(list):
    """A recorder with nothing but what the manual asks for."""

    def episode_start(self, trajectory):
        self.append("episode_start")

    def step(self, trajectory_id, index, step):
        self.append("step")

    def tool_result(self, trajectory_id, index, result):
        self.append("tool_result")

    def episode_end(self, trajectory):
        self.append("episode_end")


@pytest.fixture(autouse=True)
def heard(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRACEGYM_REDACTION_KEY", "k" * 32)
    events = {}
    monkeypatch.setattr(registry(), "emit", lambda event, **arguments: events.update({event: arguments}))
    return events


def play(sink):
    episode = Episode(sink, "ticket-42")
    episode.add_step(Step(messages=[], output=say(f"Mail {ADDRESS}.")))
    episode.add_tool_result(ToolResult(name="mail", content=f"Sent to {ADDRESS}."))
    return episode.finish()


def test_a_store_that_fails_is_named_once_and_the_others_go_on(heard):
    class Full(FourMethods):
        def step(self, *_):
            raise OSError("full")

        tool_result = step

    with pytest.warns(TracegymWarning, match="cannot record to .*OSError: full") as warned:
        play(Sink([full := Full(), sound := FourMethods()]))
    assert (len(warned), full, sound, list(heard)) == (1, ["episode_start", "episode_end"], EVENTS, EVENTS)


def test_held_events_reach_nobody_until_they_are_replayed(heard):
    run = play(Sink(held := EventBuffer(), listeners=False))
    assert not heard
    with tracegym.Store("traces.db") as store:
        sink = Sink(store)
        for event in pickle.loads(pickle.dumps(held.events)):
            sink.receive(event)
        assert (sink.recorder, list(store.trajectories()), list(heard)) == (store, [run], EVENTS)


def test_a_lazy_sink_makes_no_file_before_an_event():
    sink = Sink("traces.jsonl", lazy=True)
    assert (sink.recorder, Path("traces.jsonl").exists()) == (None, False)
    play(sink)
    assert sink.recorder.path.exists()


def test_a_redaction_holds_for_an_adapter_that_makes_its_own_episodes(heard):
    play(Sink(["traces.db", "traces.jsonl", own := EventBuffer()], redaction=redaction_by(Redactor())))
    assert (len(own.events), list(heard)) == (4, EVENTS)
    assert b"Sent to [EMAIL_" in bytes_of("traces.jsonl")
    assert ADDRESS.encode() not in bytes_of("traces.") + str([heard, own.events]).encode()


def test_a_redacting_sink_gives_out_no_recorder_that_would_not_redact():
    sink = Sink("traces.jsonl", redaction=redaction_by(Redactor()))
    play(Sink(sink.recorder))
    assert b"Sent to [EMAIL_" in bytes_of("traces.jsonl")
