"""What a label, and a correction of it, leaves."""

import pytest

from tests.recorders.samples import begin, play, run
from tracegym import InputError, Score, Store, Task, TracegymWarning

pytestmark = pytest.mark.usefixtures("no_warning")


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "t.db") as store:
        store.add(run("right", task=Task(id="t"), answer='{"verdict": "Benign"}'))
        store.add(run("wrong", task=Task(id="t"), answer="malicious"))
        yield store


def scores(store):
    found = [each.score for each in store.trajectories()]
    assert [each and each.outcome for each in found] == [each.outcome for each in store.summaries()]
    return [each and (each.outcome, each.answer) for each in found]


def test_an_answer_alone_judges_each_run_and_replaces_an_earlier_score(store):
    store.score("t", 0.5, answer="malicious")
    assert store.score("t", answer="benign") == 2
    assert scores(store) == [(1, "benign"), (0, "benign")]


def test_a_score_alone_keeps_the_answer_and_warns_if_it_contradicts_it(store):
    store.score("t", answer="benign")
    store.score("wrong", 0.25)
    assert scores(store) == [(1, "benign"), (0.25, "benign")]
    with pytest.warns(TracegymWarning, match="'wrong' disagrees"):
        store.score("wrong", 1)
    store.score("right", answer="")
    assert scores(store) == [(1, None), (1, "benign")]


@pytest.mark.parametrize("pause", [False, True])
def test_an_answer_given_before_the_end_is_judged_at_the_end(store, pause):
    if pause:
        play(store, run("slow", status="paused", resume_keys=["k"], ended_at=5.0))
    else:
        begin(store, run("slow"))
    store.score("slow", answer="benign")
    assert scores(store)[-1] == (0, "benign")
    going = store.resume("k") if pause else run("slow")
    store.episode_end(going.model_copy(update={"status": "done", "answer": "benign"}))
    assert scores(store)[-1] == (1, "benign")
    assert store.stats().solved == 1


def test_a_score_at_the_end_keeps_an_answer_given_before(store):
    begin(store, run("slow"))
    store.score("slow", answer="benign")
    store.episode_end(run("slow", score=Score(outcome=0.5)))
    assert scores(store)[-1] == (0.5, "benign")


def test_the_label_of_a_task_leaves_rollouts_on_it_alone_but_deleting_it_does_not(store):
    store.add(run("rollout", task=Task(id="t", recorded_in="right"), score=Score(outcome=0.5)))
    assert store.score("t", 1) == 2
    assert scores(store) == [(1, None), (1, None), (0.5, None)]
    assert store.score("rollout", 0) == 1
    assert store.delete(task="t") == 3


def test_prose_and_an_answer_outside_the_choices_get_a_warning(store):
    store.add(run("prose", task=Task(id="p", choices=["benign", "bad"]), answer="It is benign, I think."))
    with pytest.warns(TracegymWarning, match="mentions the label"):
        store.score("p", answer="benign")
    with pytest.warns(TracegymWarning, match="not among the choices"):
        store.score("p", answer="bengin")


def test_a_short_id_works_only_as_listed_and_where_it_is_unambiguous(store):
    for id in "123456789abc" + "0" * 20, "f" * 32, "f" * 31 + "e":
        store.add(run(id))
    assert store.score("123456789abc", 1) == 1
    for name, cause in ("1234", "no task or trajectory"), ("f" * 12, "Several ids"):
        with pytest.raises(InputError, match=cause):
            store.score(name, 0)
    with pytest.raises(InputError, match="label is empty"):
        store.score("t")
    assert scores(store) == [None, None, (1, None), None, None]
