"""A redacted run is held back from its store, and still outlives its process."""

from contextlib import closing
from pathlib import Path

import pytest

import tracegym
from tests.recorders.redaction.fakes import ADDRESS, PASSWORD, bytes_of
from tests.recorders.samples import start_python
from tests.scripted import call, say
from tracegym import Message, Step, ToolResult
from tracegym.core.episode import Episode, Sink
from tracegym.recorders.redaction import Redactor, redacted, redactor

#: Two redactions, as when an agent and its episode each ask for one. The password is bare before it is named.
RUN = """
    from tests.scripted import call
    from tracegym.adapters.recording.episodes import RecordedEpisode
    from tracegym.app.record import _redaction, _sink
    secret, address, *stores = argv[1:]
    asked = user(f"I am {address}, badge B-1234 of ACME-7. Try {secret}.")
    episode = RecordedEpisode()
    episode.also_write_to(_sink(None, _redaction(["B-[0-9]+"])))
    episode.begin_run(Task(id="ticket-42", prompt=asked.content))
    episode.also_write_to(_sink(stores, _redaction(["ACME-[0-9]"])))
    episode.add_step(Step(messages=[asked], output=call("look")))
    episode.add_tool_result(ToolResult(name="look", content=f"found {secret}"))
    episode.add_step(Step(messages=[asked, call("look")], output=call("login", password=secret)))
    episode.add_step(Step(messages=[asked, call("look")], output=reply(f"{secret} works")))
    print("ready", flush=True)
    input()
"""


def read(path):
    with tracegym.open_traces(path) as traces:
        return list(traces.trajectories())


@pytest.mark.parametrize("secret", [PASSWORD, "swordfish"])
def test_a_kill_loses_no_step_and_leaves_no_secret(secret, no_warning):
    def leaks():
        return [
            each for each in (secret, ADDRESS, "B-1234", "ACME-7") if each.encode() in bytes_of("traces.")
        ]

    paths = [Path(name).absolute() for name in ("traces.db", "traces.jsonl")]
    with tracegym.Store(paths[0]) as open_all_along:
        with start_python(RUN, secret, ADDRESS, *paths) as process:
            assert process.stdout.readline() == "ready\n"
            assert [read(path)[0].steps for path in paths] == [[], []]
            process.kill()
        assert leaks() == []
        [run] = open_all_along.trajectories()
    assert (run.status, run.task.id, len(run.steps)) == ("interrupted", "ticket-42", 3)
    assert run.tool_results[0].content.split()[1] in run.task.prompt
    assert (read(paths[1]), leaks()) == ([run], [])
    assert not list(Path().glob("*-draft-*"))


@pytest.mark.parametrize("path", ["traces.db", "traces.jsonl"])
def test_a_draft_goes_at_the_end_and_one_that_stays_does_not_undo_it(path, no_warning):
    episode = Episode(Sink(redacted(path)), "ticket-42")
    episode.add_step(Step(messages=[], output=say("Done.")))
    [draft] = Path().glob("*-draft-*")
    lines = draft.read_bytes()
    episode.finish()
    assert not draft.exists()
    draft.write_bytes(lines)
    assert (read(path), draft.exists()) == ([episode.trajectory], False)


def test_a_history_is_searched_for_secrets_once_and_not_at_every_step(monkeypatch):
    given, value = [], Redactor.value
    monkeypatch.setattr(
        Redactor, "value", lambda self, it, *more: given.append(repr(it)) or value(self, it, *more)
    )
    episode, history = Episode(Sink(redacted("traces.db"))), ["unmistakable"]
    for number in range(10):
        history.append(f"user{number}@example.org")
        messages = [Message(role="user", content=each) for each in history]
        episode.add_step(Step(messages=messages, output=call("look")))
    assert sum("unmistakable" in each for each in given) == 1


def test_a_token_that_the_last_result_showed_leaves_the_draft_and_the_rest_is_not_searched_again(
    tmp_path, monkeypatch
):
    searched, spans_in = [], redactor.spans_in
    monkeypatch.setattr(redactor, "spans_in", lambda *given: searched.append(1) or spans_in(*given))

    def searches(steps):
        searched.clear()
        with closing(redacted(tmp_path / f"{steps}.db")) as recorder:
            episode, history = Episode(Sink(recorder)), [Message(role="user", content="List all.")]
            for at in range(steps):
                output = call("list", page_token=f"CjkKEw{at:04}x9")
                episode.add_step(Step(messages=[*history], output=output))
                page = f"Row {at} and then CjkKEw{at + 1:04}x9"
                episode.add_tool_result(ToolResult(call_id="c", name="list", arguments="{}", content=page))
                history += [output, Message(role="tool", content=page, tool_call_id="c")]
            [draft] = tmp_path.glob(f"{steps}.db-draft-*")
            assert (draft.read_text().count("CjkKEw"), len(draft.read_text().splitlines())) == (1, 2 * steps)
        return len(searched)

    assert searches(40) < 5 * searches(10)
