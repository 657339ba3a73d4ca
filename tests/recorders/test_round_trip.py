"""Both kinds of file give back what they were given, in space that grows with what is new."""

import dataclasses
import datetime
import json
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.recorders.samples import TOOLS, investigation, play, reply, run, step, user
from tracegym import InputError, Message, Score, Step, Store, Task, ToolCall, TracegymWarning
from tracegym.core.episode import Episode, Sink, open_recorder
from tracegym.core.trajectory import Tokens
from tracegym.recorders import tagged_json
from tracegym.recorders.serialization import diff
from tracegym.recorders.traces import open_traces

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
AWKWARD = [
    "",
    "\0",
    "\ud800",
    "\ud83d\ude00",
    "😀",
    "\u2028\x85\r\n",
    "\\u0041",
    "$tracegym",
    "';--%_",
    "x" * 70,
]
texts = st.lists(st.sampled_from(AWKWARD), max_size=3).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


def read(path):
    with open_traces(path) as traces:
        return list(traces.trajectories())


def test_every_field_comes_back_with_its_type_and_key_order(path):
    play(open_recorder(path), investigation())
    assert repr(read(path)) == repr([investigation()])


def test_tools_with_different_schemas_borrow_no_keys_and_keep_their_order(path):
    reordered = [dict(reversed(tool.items())) for tool in TOOLS]
    given_tools = [TOOLS, reordered, [], TOOLS, [{"n": 1}], [{"n": 1.0}], [{"n": True}]]
    play(open_recorder(path), run("a", steps=[step(tools=tools) for tools in given_tools]))
    assert json.dumps([each.tools for each in read(path)[0].steps]) == json.dumps(given_tools)


@seeded
@given(values)
def test_any_value_is_written_as_strict_json_and_read_back_exactly(value):
    text = tagged_json.dumps(value)
    json.loads(text.encode(), parse_constant=pytest.fail)
    assert ascii(tagged_json.loads(text)) == ascii(value)


@seeded
@given(st.lists(st.integers(0, 3), max_size=40), st.lists(st.integers(0, 3), max_size=40), st.integers(1, 3))
def test_runs_join_into_the_new_list(old, new, anchor):
    pieces = [(old if copied else new)[start:stop] for copied, start, stop in diff(old, new, anchor)]
    assert [item for piece in pieces for item in piece] == new


@pytest.mark.heavy
@seeded
@given(name=texts, value=values, histories=st.lists(st.lists(st.integers(0, 5), max_size=7), max_size=5))
def test_awkward_text_and_any_sequence_of_histories_come_back(path, name, value, histories):
    pool = [user(name), reply(name), user(""), Message(role="user")]
    pool += [Message(role="user", attachments=[{"v": each}]) for each in (value, [value])]
    steps = [
        Step(
            agent=name,
            messages=[pool[at] for at in history],
            output=pool[1],
            tools=[{name: value}],
            tokens=Tokens(prompt=[at for at in history for _ in range(9)], completion=history),
        )
        for history in histories
    ]
    whole = run(name, task=Task(id=name, input=value), steps=steps, answer=name, tags={name: name})
    path.unlink(missing_ok=True)
    play(open_recorder(path), whole)
    with open_traces(path) as traces:
        assert ascii([traces.get(name), *traces.trajectories(task=name)]) == ascii([whole, whole])


def test_messages_that_are_equal_but_spelt_differently_stay_different(path):
    parts = [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"b": 2, "a": True}]
    whole = run("a", steps=[step(messages=[Message(role="user", attachments=[part])]) for part in parts])
    play(open_recorder(path), whole)
    assert repr(read(path)) == repr([whole])


def test_a_change_to_any_one_field_of_a_message_is_kept(path):
    call = ToolCall(name="f")
    first = Message(role="assistant", tool_calls=[call])
    others = {"role": "user", "tool_calls": [], "attachments": [{}]}
    changes = [{name: others.get(name, "x")} for name in Message.model_fields]
    changes += [{"tool_calls": [call.model_copy(update={name: "x"})]} for name in ToolCall.model_fields]
    steps = [step(messages=[each]) for change in changes for each in (first, first.model_copy(update=change))]
    play(open_recorder(path), run("a", steps=steps))
    assert read(path)[0].steps == steps


def test_a_subclass_of_task_does_not_make_the_file_unreadable(path):
    class Puzzle(Task):
        secret: str

    with pytest.warns(TracegymWarning, match="secret of Puzzle is not recorded"):
        play(open_recorder(path), run("a", task=Puzzle(id="t", secret="s")))
    assert read(path) == [run("a", task=Task(id="t"))]


def test_a_step_that_could_not_be_read_back_is_not_written(path):
    recorder = open_recorder(path)
    with pytest.raises(ValueError, match="content"):
        recorder.step("a", 0, step(output=reply("").model_copy(update={"content": ["text"]})))
    play(recorder, run("a"))
    assert read(path) == [run("a")]


def test_an_input_that_is_not_json_keeps_the_run_and_is_not_consumed(path):
    @dataclasses.dataclass
    class Alert:
        day: datetime.date

    class Mute:
        def __str__(self):
            raise RuntimeError

    loop, stream = [], iter([1, 2])
    loop.append(loop)
    given_input = {"alert": Alert(datetime.date(2020, 1, 2)), (1, 2): {3}, "loop": loop, "mute": Mute()}
    with pytest.warns(TracegymWarning, match=r"Task\.input is not JSON.*Alert"):
        episode = Episode(Sink(path), Task(id="t", input=[given_input, stream, 10**5000]))
        episode.add_step(step())
        episode.finish()
    [found] = read(path)
    assert (found.status, found.steps, list(stream)) == ("done", [step()], [1, 2])
    expected = {"alert": {"day": "2020-01-02"}, "(1, 2)": [3], "loop": ["..."], "mute": "<Mute>"}
    assert found.task.input[0] == expected


def test_a_tool_schema_that_is_not_json_keeps_the_step(path):
    with pytest.warns(TracegymWarning, match=r"Step\.tools is not JSON"):
        play(open_recorder(path), run("a", steps=[step(tools=[{"default": datetime.date(2020, 1, 2)}])]))
    assert read(path)[0].steps[0].tools == [{"default": "2020-01-02"}]


def test_the_end_writes_the_events_that_were_missed(path):
    recorder, whole = open_recorder(path), investigation()
    recorder.step(whole.id, 1, whole.steps[1])
    recorder.episode_end(whole)
    assert read(path) == [whole]


def test_a_score_after_the_end_updates_the_run_and_repeats_no_step(path):
    episode = Episode(Sink(path))
    episode.add_step(step("unmistakable"))
    episode.finish()
    episode.score(0.5)
    assert read(path) == [episode.trajectory]
    del episode
    assert path.read_bytes().count(b"re: unmistakable") == 1


@pytest.mark.filterwarnings("ignore:.*(was removed or replaced|lacks 1 of its steps)")
def test_a_file_removed_during_a_run_is_made_again_with_the_whole_run(path):
    recorder, whole = open_recorder(path), investigation()
    recorder.step(whole.id, 0, whole.steps[0])
    path.unlink()
    recorder.step(whole.id, 1, whole.steps[1])
    assert read(path)[0].steps == whole.steps[1:]
    recorder.episode_end(whole)
    assert read(path) == [whole]


def test_filters_order_and_counts_are_the_same_for_both_kinds(path):
    play(
        open_recorder(path),
        run("late", started_at=3, task=Task(id="t"), score=Score(outcome=0)),
        investigation("latest"),
        run("early", started_at=1, task=Task(id="t"), status="agent_error"),
    )
    with open_traces(path) as traces:

        def ids(**filters):
            listed = [each.id for each in traces.summaries(**filters)]
            assert [each.id for each in traces.trajectories(**filters)] == listed
            return listed

        assert ids() == ["early", "late", "latest"]
        assert ids(task="t") == ids(limit=2) == ["early", "late"]
        assert ids(status="done") == ids(scored=True) == ["late", "latest"]
        assert ids(task="t", status="done") == ["late"]
        assert ids(scored=False) == ["early"]
        assert ids(limit=0) == ids(task="none") == []
        assert [each.id for each in traces.summaries(newest_first=True, offset=1, limit=1)] == ["late"]
        assert dict(traces.stats()) == {
            "trajectories": 3,
            "model_turns": 4,
            "tool_calls": 2,
            "tool_results": 2,
            "scored": 2,
            "solved": 1,
            "statuses": {"agent_error": 1, "done": 2},
        }
        assert (len(traces), traces.get("late").id, traces.get("e").id) == (3, "late", "early")
        for wrong, cause in ("la", "Several ids"), ("%", "no trajectory"), ("", "no trajectory"):
            with pytest.raises(InputError, match=cause):
                traces.get(wrong)
        with pytest.raises(InputError, match="no status 'Done'"):
            traces.trajectories(status="Done")
        with pytest.raises(InputError, match="limit is -1"):
            traces.trajectories(limit=-1)


REWRITES = {
    "appended": lambda history, turn: history,
    "trimmed": lambda history, turn: history[:1] + history[1 + 2 * (turn // 2) :],
    "clock in the system prompt": lambda history, turn: [user(f"It is turn {turn}."), *history],
    "old results cleared": lambda history, turn: [
        user("(cleared)") if at % 2 == 0 and 0 < at < len(history) - 4 else each
        for at, each in enumerate(history)
    ],
    "last reply put first": lambda history, turn: history[-2:-1] + history,
}


def conversation(turns, rewrite, members):
    chance = random.Random(0)
    histories, steps = [[user(f"job {member}")] for member in range(members)], []
    for turn in range(turns):
        history, output = histories[turn % members], reply(chance.randbytes(30).hex())
        messages = [each.model_copy() for each in rewrite(history, turn // members)]
        prompt = [*"".join(each.content for each in messages).encode()]
        tokens = Tokens(prompt=prompt, completion=[*output.content.encode()])
        steps.append(Step(messages=messages, output=output, tools=TOOLS, tokens=tokens))
        history += [output, user("ok" if turn % 2 else chance.randbytes(30).hex())]
    return run("long", steps=steps)


@pytest.mark.heavy
@pytest.mark.parametrize(("rewrite", "members"), [*((name, 1) for name in REWRITES), ("appended", 3)])
def test_ten_times_the_turns_take_about_ten_times_the_bytes(path, rewrite, members):
    sizes = []
    for turns in 0, 20, 200:
        file, whole = path.with_stem(str(turns)), conversation(turns, REWRITES[rewrite], members)
        play(open_recorder(file), whole)
        assert read(file) == [whole]
        sizes.append(file.stat().st_size)
    # SQLite's first pages are there, and partly free, before anything is written.
    assert sizes[2] - sizes[0] < 13 * (sizes[1] - sizes[0] + 8192 * (path.suffix == ".db"))
    assert sizes[2] < 200 * 1500


def test_the_store_keeps_what_trajectories_share_once(tmp_path):
    prompt, tools = "One long system prompt. " * 20, [{"description": "A long tool description. " * 20}]
    with Store(tmp_path / "t.db") as store:
        for number in range(8):
            tokens = Tokens(prompt=[*range(100000, 100300), number], completion=[1])
            store.add(run(str(number), steps=[step(messages=[user(prompt)], tools=tools, tokens=tokens)]))
    written = store.path.read_bytes()
    marks = prompt.encode(), tools[0]["description"].encode(), b"100200,100201"
    assert [written.count(mark) for mark in marks] == [1, 1, 1]
