"""What the store keeps and finds for the viewer."""

import pytest

import tracegym
from tests.app.viewer.pages import ask
from tests.scripted import call, say
from tests.stores import in_split, recording, store_of
from tracegym import Score, Step, Store, Task, Trajectory
from tracegym.core.settings import GRPOSettings
from tracegym.core.trajectory import Tokens
from tracegym.recorders.sqlite import search, trainings
from tracegym.trainers.grpo.advantages import group_examples, rewarded, scored_group

LONG = "x" * 80


@pytest.fixture(params=[0, 9], ids=["scanning", "run by run"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(search, "_BEFORE_SCANNING", request.param)


def values(chart):
    return [y for _, y, _ in chart["series"][0]["points"]]


def found(store, **filters):
    return [line.run.id for line in search.page(store, search.Filters(**filters)).lines]


@pytest.mark.parametrize("padding", ["", LONG], ids=["inline", "shared"])
@pytest.mark.parametrize("phrase", ["100%_", 'say "hi"\\', "ÜBER straße", "a\nb", "'; DROP TABLE steps; --"])
def test_a_search_finds_its_phrase_literally_in_any_case(tmp_path, phrase, padding, either_way):
    runs = [recording(1, answer=f"{padding} {phrase.lower()}."), recording(2, answer=f"{padding} 1000 über")]
    assert found(Store(store_of(tmp_path / "t.db", runs)), q=phrase) == ["run-1-0"]


@pytest.mark.parametrize(
    "phrase",
    ["role", "started_at", "assistant", "sist", "calls", "call_1", "1000000001", "$tracegym", "shared"],
)
def test_a_search_finds_nothing_in_how_runs_are_stored(tmp_path, phrase, either_way):
    store = Store(store_of(tmp_path / "t.db", [recording(1, system=LONG)]))
    assert (found(store, q=phrase), found(store, q="xxx")) == ([], ["run-1-0"])
    with store._reading() as (connection, _):  # nor would a large store be read run by run to learn that
        assert [*search.Search(connection, phrase).narrow([1])] == [1] * bool(search._BEFORE_SCANNING)


@pytest.mark.parametrize("padding", ["", LONG], ids=["inline", "shared"])
@pytest.mark.parametrize(
    ("text", "phrase"),
    [("λήψεσθε", "ΨΕΣ"), ("bad \udcff byte", "BYTE"), ('{"role":"x"}', 'role":'), ("calls", "call")],
)
def test_a_search_finds_text_however_it_is_stored(tmp_path, text, phrase, padding, either_way):
    store = Store(store_of(tmp_path / "t.db", [recording(1, system=padding + text), recording(2)]))
    assert found(store, q=phrase) == ["run-1-0"]


@pytest.mark.parametrize("padding", ["", LONG], ids=["inline", "shared"])
def test_a_search_finds_text_as_a_page_shows_it(tmp_path, padding, either_way):
    outputs = [
        call("scan", host="web-1", more=padding),
        call("stop"),
        say(f"one\r\n  two\xa0\x1b[0m {padding}"),
    ]
    runs = [recording(at, steps=[Step(messages=[], output=each)]) for at, each in enumerate(outputs)]
    store = Store(store_of(tmp_path / "t.db", runs))
    phrases = ['an {"host": "web', " stop {} ", r"one two \x1b[0m", 'stop {"host"']
    assert [found(store, q=each) for each in phrases] == [["run-0-0"], ["run-1-0"], ["run-2-0"], []]


def test_a_search_finds_the_answer_of_a_later_label(tmp_path, either_way):
    store = Store(store_of(tmp_path / "t.db", [recording(1), recording(2)]))
    store.score("a2", answer="phishing")
    assert found(store, q="phish") == ["run-2-0"]


def test_the_task_filter_takes_an_id_as_it_is_shown(tmp_path):
    runs = [recording(at, task=Task(id=id)) for at, id in enumerate(["café", "x9", "\ud800"])]
    store = Store(store_of(tmp_path / "t.db", runs))
    assert (found(store, task="FÉ"), found(store, task="x")) == (["run-0-0"], ["run-1-0"])


def test_a_page_stays_in_place_when_the_run_before_it_is_labelled_or_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "PAGE", 2)
    store = Store(store_of(tmp_path / "t.db", [recording(at, score=None) for at in range(4)]))
    after = search.page(store, search.Filters(score="unscored")).after
    store.score("a2", 1)
    assert found(store, score="unscored", after=after) == ["run-1-0", "run-0-0"]
    store.delete("a2")
    assert found(store, score="unscored", after=after) == ["run-1-0", "run-0-0"]


@pytest.mark.heavy
def test_a_label_on_a_rollout_does_not_rewrite_what_grpo_saw(serve, folder):
    url = serve(folder)
    key = ask(f"{url}/api/groups")[1]["groups"][0]["key"]
    views = "run?run=grpo", "groups", f"group?id={key}"
    before = [ask(f"{url}/api/{view}") for view in views]
    other = 1 - ask(f"{url}/api/transcript?id={key}")[1]["outcome"]
    assert ask(f"{url}/api/label", {"id": key, "score": other})[0] == 200
    assert ask(f"{url}/api/transcript?id={key}")[1]["outcome"] == other
    assert [ask(f"{url}/api/{view}") for view in views] == before


def test_sft_trains_on_what_a_label_passes(serve, tmp_path):
    from tests import tiny

    runs = [in_split("train", 0), in_split("train", 1, answer="wrong"), in_split("train", 2)]
    url = serve(labelled := store_of(tmp_path / "a.db", runs))
    for id, score in ("run-0-0", 0), ("run-1-0", 1):
        assert ask(f"{url}/api/label", {"id": id, "score": score})[0] == 200
    passed = store_of(tmp_path / "b.db", [each.model_copy(update={"score": None}) for each in runs[1:]])
    model = tiny.saved(tmp_path / "base")
    a, b = (tracegym.train_sft(model, store=each, out=tmp_path / each.stem) for each in (labelled, passed))
    assert a.recipe[0].data["left_out"] == {"scored below 1 (see --min-score)": 1}
    assert a.recipe[0].history[0]["loss"] == pytest.approx(b.recipe[0].history[0]["loss"])


def test_sft_does_not_train_on_what_is_left_out_and_shows_in_its_store(serve, tmp_path):
    from tests import tiny

    both, one = (store_of(tmp_path / f"{n}.db", [in_split("train", at) for at in range(n)]) for n in (2, 1))
    url, model = serve(both), tiny.saved(tmp_path / "base")
    assert ask(f"{url}/api/leave-out", {"id": "run-1-0", "left_out": True}) == (200, 1)
    with_choice, without_run = (
        tracegym.train_sft(model, store=store, out=tmp_path / store.stem, epochs=2).recipe[0]
        for store in (both, one)
    )
    assert with_choice.data["left_out"] == {"marked as left out of training": 1}
    assert with_choice.data["sha256"] == without_run.data["sha256"]
    shown = ask(f"{url}/api/run?run=sft")[1]
    assert (shown["status"], shown["folder"]) == ("finished", str(tmp_path / "2"))
    assert values(shown["charts"][0]) == [each["loss"] for each in with_choice.history]


def test_the_later_choice_wins_a_merge_and_an_export_keeps_it(tmp_path):
    ours, theirs = (Store(store_of(tmp_path / name, [recording(1)])) for name in ("a.db", "b.db"))
    theirs.leave_out("a1")
    assert (ours.merge(theirs.path).updated, ours.merge(theirs.path).unchanged) == (1, 1)
    assert found(ours, left_out=True) == ["run-1-0"]
    tracegym.export_traces(ours.path, format="native", out=tmp_path / "out.jsonl")
    ours.leave_out("run-1-0", False)
    assert (ours.merge(theirs.path).unchanged, ours.get("run-1-0")) == (1, recording(1))

    tracegym.import_traces(tmp_path / "out.jsonl", store=tmp_path / "c.db")
    imported = Store(tmp_path / "c.db")
    assert found(imported, left_out=True) == ["run-1-0"]
    imported.leave_out("a1", False)
    assert (found(imported, left_out=True), imported.get("run-1-0").tags) == ([], {})
    assert imported.delete("a1") == 1
    with pytest.raises(tracegym.InputError, match="no task or trajectory"):
        imported.leave_out("a1")


def test_each_steps_advantage_is_that_of_its_example_and_an_unsampled_step_has_none(serve, tmp_path):
    settings, store = GRPOSettings(rollouts=3), Store(tmp_path / "t.db")
    scores = [Score(outcome=at, components={"binary": at}) for at in (0, 1)]
    runs = []
    for at, score in enumerate([*scores, Score(outcome=1, absent={"binary": "It failed."})]):
        run = in_split("train", 1, at, score=score, tags={"stage": "rollout", "step": "1"})
        sampled = run.steps[1].model_copy(update={"tokens": Tokens(prompt=[1], completion=[2 + at])})
        runs.append(run.model_copy(update={"steps": [run.steps[0], sampled]}))
    group = rewarded(runs, {"binary": 1})
    with trainings.recorded(store, "grpo", "m", tmp_path / "out", settings, {"binary": 1}) as keep:
        store_of(store.path, runs)
        keep.groups(1, [scored_group(group, settings, runs)])
        keep("grpo", 1, {"solve_rate": 0.5})
    url = serve(store)
    taught, *own = (
        ask(f"{url}/api/tokens?id=run-1-{at}&step={step}")[1] for at, step in [(0, 1), (0, 2), (1, 2), (2, 2)]
    )
    trained = [each.advantage for each in group_examples([group], settings, 1)]
    assert [each["advantage"] for each in own] == [*trained, None]
    assert trained == pytest.approx([-1 / 2**0.5, 1 / 2**0.5], abs=1e-3)
    assert "did not sample this reply" in taught["no_loss"] and "lacks a reward" in own[2]["no_loss"]


def test_a_last_step_that_is_done_again_shows_its_new_groups(serve, tmp_path):
    store, settings = Store(tmp_path / "t.db"), GRPOSettings()
    url = serve(store)
    for at in 0, 1:
        score = Score(outcome=at, components={"binary": at})
        run = in_split("train", 1, at, score=score, tags={"stage": "rollout", "step": "1"})
        with trainings.recorded(store, "grpo", "m", tmp_path / "out", settings, {"binary": 1}) as keep:
            store.add(run)
            ask(f"{url}/api/groups")  # a page that is open looks before the step ends
            keep.groups(1, [scored_group(rewarded([run], {"binary": 1}), settings)])
            keep("grpo", 1, {"solve_rate": at})
        assert [each["key"] for each in ask(f"{url}/api/groups")[1]["groups"]] == [run.id]


def test_each_training_keeps_its_own_curves_and_its_last_rollouts_of_a_step(serve, tmp_path):
    store, settings = Store(tmp_path / "t.db"), GRPOSettings(rollouts=2)

    def sitting(name, out, steps, *, ends=True):
        with trainings.recorded(store, "grpo", "m", tmp_path / out, settings) as keep:
            for step in steps:
                for at in range(4):  # one task, drawn twice
                    fields = {"tags": {"stage": "rollout", "step": str(step)}, "score": Score(outcome=at % 2)}
                    store.add(
                        Trajectory(id=f"{name}-{step}-{at}", task=Task(id="t"), status="done", **fields)
                    )
                keep("grpo", step, {"solve_rate": len(name) / 10})
            if not ends:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sitting("cut", "a", [1, 2], ends=False)
    sitting("resumed", "a", [2])
    sitting("next", "b", [1])
    url = serve(store)
    runs = ask(f"{url}/api/runs")[1]["runs"]
    assert [(run["key"], values(run["chart"])) for run in runs] == [("2", [0.4]), ("1", [0.3, 0.7])]
    for run, step, name in (1, 1, "cut"), (1, 2, "resumed"), (2, 1, "next"):
        groups = ask(f"{url}/api/groups?run={run}&step={step}")[1]["groups"]
        assert [each["key"] for each in groups] == [f"{name}-{step}-0", f"{name}-{step}-2"]
    assert ask(f"{url}/api/group?id=cut-2-0")[0] == 400
    assert [*tmp_path.glob("*-live-*")] == []
