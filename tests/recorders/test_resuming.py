"""A paused run is claimed once, and goes on as the same trajectory."""

from contextlib import ExitStack

import pytest

from tests.recorders.samples import investigation, play, reply, run, start_python, step, user
from tracegym import Score, Store, TracegymWarning
from tracegym.core.episode import open_recorder
from tracegym.recorders.traces import open_traces


def paused(id="a", keys=("thread",), at=10.0, **fields):
    return run(id, status="paused", resume_keys=[*keys], ended_at=at, **fields)


def read(path):
    with open_traces(path) as traces:
        return list(traces.trajectories())


def test_a_resumed_run_continues_its_steps_and_stores_only_what_is_new(path):
    whole = investigation()
    half = {"steps": whole.steps[:1], "tool_results": whole.tool_results[:1], "answer": None, "score": None}
    play(open_recorder(path), investigation(**half, status="paused", resume_keys=["x", "é\0"], ended_at=5.0))
    assert read(path)[0].resume_keys == ["x", "é\0"]
    other = open_recorder(path)
    assert other.resume("unknown") is None
    assert other.resume("é\0") == investigation(
        **half, status="running", ended_at=None, resume_keys=["x", "é\0"]
    )
    assert read(path)[0].resume_keys == []
    assert other.resume("x") is None
    other.tool_result(whole.id, 1, whole.tool_results[1])
    other.step(whole.id, 1, whole.steps[1])
    other.episode_end(whole)
    assert read(path) == [whole]
    if isinstance(other, Store):
        other.close()
    assert path.read_bytes().count("Is café.log bad?".encode()) == 1


def test_the_run_that_paused_last_is_claimed_first(path):
    recorder = open_recorder(path)
    play(recorder, paused("late", at=30.0), paused("early", at=20.0), run("done", resume_keys=["thread"]))
    assert [recorder.resume("thread").id for _ in range(2)] == ["late", "early"]
    assert recorder.resume("thread") is None


def test_a_run_can_pause_again_under_another_key(path):
    recorder = open_recorder(path)
    play(recorder, paused())
    recorder.resume("thread")
    again = paused(keys=["next"], at=20.0, steps=[step("a"), step(messages=[user("a"), reply("re: a")])])
    recorder.episode_end(again)
    if path.suffix == ".jsonl":
        path.write_bytes(path.read_bytes() * 2)  # as `cat` joins two copies
    assert read(path) == [again]
    assert recorder.resume("thread") is None
    assert open_recorder(path).resume("next").steps == again.steps


def test_a_late_score_from_whoever_paused_it_does_not_undo_the_resumption(path):
    first, second = open_recorder(path), open_recorder(path)
    play(first, paused())
    second.resume("thread")
    first.episode_end(paused(score=Score(outcome=0.5)))
    assert first.resume("thread") is None
    second.episode_end(run("a", steps=[step("a"), step("b")], answer="end"))
    first.episode_end(paused(score=Score(outcome=1)))
    assert read(path) == [run("a", steps=[step("a"), step("b")], answer="end", score=Score(outcome=1))]


@pytest.mark.heavy
def test_processes_never_claim_the_same_run_and_a_killed_one_leaves_it_interrupted(path):
    ids = [f"run{number}" for number in range(30)]
    play(open_recorder(path), *map(paused, ids))
    script = """
        from tracegym.core.episode import open_recorder
        recorder = open_recorder(argv[1])
        print(flush=True)
        input()
        claimed = []
        while found := recorder.resume("thread"):
            recorder.step(found.id, 1, step("more"))
            claimed.append(found.id)
        print(*claimed, flush=True)
        input()
    """
    with ExitStack() as stack:
        rivals = [stack.enter_context(start_python(script, path)) for _ in range(2)]
        for rival in rivals:
            stack.callback(rival.kill)
            rival.stdout.readline()
        for rival in rivals:
            print(file=rival.stdin, flush=True)
        assert sorted(id for rival in rivals for id in rival.stdout.readline().split()) == sorted(ids)
        if path.suffix == ".db":
            assert {each.status for each in read(path)} == {"running"}
    assert {(each.status, len(each.steps)) for each in read(path)} == {("interrupted", 2)}


def test_a_paused_run_with_a_lost_line_is_not_continued(tmp_path):
    path = tmp_path / "t.jsonl"
    play(open_recorder(path), paused())
    start, _, end = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(start + end)
    with pytest.warns(TracegymWarning, match="cannot be continued"):
        assert open_recorder(path).resume("thread") is None
