"""Labels, SFT and `eval` go by one verifier."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

import tracegym
from tests.scripted import say
from tests.stores import store_of
from tracegym import InputError, Message, Step, Store, Task, TracegymWarning, Trajectory
from tracegym.app.cli import main
from tracegym.core.settings import SFTSettings
from tracegym.core.splits import Splits
from tracegym.trainers.sft.selection import Selection

LABELS = ["high", "low"] * 20
SAID = ["low" if at % 5 == 0 else label for at, label in enumerate(LABELS)]
RIGHT = {f"t{at}" for at, label in enumerate(LABELS) if label == SAID[at]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_of(at, answer):
    step = Step(messages=[Message(role="user", content=f"Alert {at}")], output=say(answer))
    task = Task(id=f"t{at}", prompt=f"Alert {at}")
    return Trajectory(id=f"r{at}", task=task, status="done", answer=answer, steps=[step], started_at=1e9 + at)


def labelled(form, path="t.db", by_sheet=True):
    store_of(path, (run_of(at, form.format(said)) for at, said in enumerate(SAID)))
    with Store(path) as store:
        if by_sheet:
            Path("labels.csv").write_text(
                "task,answer\n" + "".join(f"t{n},{y}\n" for n, y in enumerate(LABELS))
            )
            store.label("labels.csv")
        else:
            for at, label in enumerate(LABELS):
                store.score(f"t{at}", answer=label)


def solved_by_each(path="t.db"):
    """The tasks that the store, SFT and `eval` take as solved."""
    with Store(path) as store:
        runs, named = list(store.trajectories()), store.verifier()
        assert store.stats().solved == sum(run.solved for run in runs)
    choice = Selection(runs, SFTSettings(hold_out=False), verified=named is not None)
    results = (
        tracegym.evaluate(f"store:{path}", "recorded", split=each)
        for each in {Splits().of(r.task) for r in runs}
    )
    return [
        {run.task.id for run in runs if run.solved},
        {run.task.id for run in runs if not choice.why_not(run)},
        {each.task for result in results for each in result.results if each.solved},
    ]


def traces(*words):
    return CliRunner().invoke(main, ["traces", *words, "--store", "t.db"], catch_exceptions=False)


@pytest.mark.parametrize("by_sheet", [True, False])
@pytest.mark.parametrize(
    "form", ['{{"risk": "{}", "confidence": "high"}}', "Risk: {}\nConfidence: high\nTERMINATE"]
)
def test_all_read_the_field_that_follows_the_labels(form, by_sheet):
    labelled(form, by_sheet=by_sheet)
    assert solved_by_each() == [RIGHT] * 3


def test_a_hedge_among_free_answers_gains_nothing():
    labels = [f"CWE-{100 + at}" for at in range(40)]
    answers = [f"Answer: {label}" + f"\nOr {labels[at - 1]}" * (at % 2) for at, label in enumerate(labels)]
    store_of("t.db", map(run_of, range(40), answers))
    Path("labels.csv").write_text("task,answer\n" + "".join(f"t{n},{y}\n" for n, y in enumerate(labels)))
    traces("label", "labels.csv")
    assert solved_by_each() == [{f"t{at}" for at in range(0, 40, 2)}] * 3


def test_a_run_that_was_only_scored_gives_the_learnt_field_as_its_label():
    form = '{{"risk": "{}", "exposure": "high", "why": "reason {}"}}'
    store_of("t.db", (run_of(at, form.format(label, at)) for at, label in enumerate(LABELS * 2)))
    with Store("t.db") as store:
        for at, label in enumerate(LABELS * 2):
            store.score(f"t{at}", **({"answer": label} if at < 20 else {"outcome": 1}))
    assert tracegym.evaluate("store:t.db", "recorded").recall == {"high": 1, "low": 1}


def test_a_field_is_named_once_and_a_persons_score_stays():
    labelled('{{"risk": "{}", "verdict": "high"}}')
    assert solved_by_each()[0] != RIGHT
    assert "field:risk. Of 40 scored runs, 36 solved." in traces("verifier", "field:risk").stdout
    assert solved_by_each() == [RIGHT] * 3
    assert tracegym.evaluate("store:t.db", "recorded").settings["verifier"] == "field:risk"
    with Store("t.db") as store:
        store.score("t1", 0.5)
    assert "the default" in traces("verifier", "--default").stdout
    with Store("t.db") as store:
        assert store.get("r1").score.outcome == 0.5


def test_a_function_is_named_once_and_goes_through_a_merge():
    labelled("{}")
    Path("check.py").write_text("async def cautious(task, answer, label):\n    return answer == 'low'\n")
    traces("verifier", "check.py:cautious")
    with Store("all.db") as store:
        store.merge("t.db")
    low = {f"t{at}" for at, said in enumerate(SAID) if said == "low"}
    assert solved_by_each() == solved_by_each("all.db") == [low] * 3


def test_a_strangers_store_runs_no_code(monkeypatch):
    labelled("{}")
    Path("check.py").write_text("def any(task, answer, label):\n    open('ran', 'w').close()\n    return 1\n")
    traces("verifier", "check.py:any")
    Path("ran").unlink()
    monkeypatch.setenv("TRACEGYM_REDACTION_KEY", "the key of another user")
    with pytest.raises(InputError, match="named by another user"):
        tracegym.evaluate("store:t.db", "recorded")
    assert traces("label", "labels.csv").exit_code == traces("verifier").exit_code == 2
    assert not Path("ran").exists()
    assert traces("verifier", "--default").exit_code == 0


def test_a_verifier_that_fails_changes_no_label_and_costs_no_run():
    labelled("{}")
    Path("check.py").write_text("def odd(task, answer, label):\n    return 1 / len(answer) > 0\n")
    Path("bad.py").write_text("def broken(task, answer, label):\n    return 1 / (task.id != 't9')\n")
    assert "failed on the run 'r9'" in traces("verifier", "bad.py:broken").stderr
    assert solved_by_each()[0] == RIGHT
    with Store("t.db") as store:
        store.use_verifier("check.py:odd")
        store.episode_start(Trajectory(id="r99", task=Task(id="t99")))
        store.score("r99", answer="low")
        with pytest.warns(TracegymWarning, match="ZeroDivisionError"):
            store.episode_end(run_of(99, ""))
        assert (store.get("r99").status, store.get("r99").solved) == ("done", False)


def test_deleting_runs_leaves_none_of_their_labels_with_the_verifier():
    labelled("{}")
    with Store("t.db") as store:
        store.delete(task=[f"t{at}" for at in range(40)])
    with closing(sqlite3.connect("t.db")) as connection:
        assert json.loads(connection.execute("SELECT matcher FROM verifier").fetchone()[0]) == [
            [],
            [],
            "",
            [],
        ]
