"""What a result says beside its rate: attempts, hashes, tasks that cannot run, and training overlap."""

import hashlib
import json
from itertools import count, islice
from pathlib import Path

import pytest
from click.testing import CliRunner

import tracegym
from tests.scripted import ScriptedModel, say
from tracegym import Checkpoint, Evaluation, InputError, Score, Task, TracegymWarning, Trajectory
from tracegym.app.cli import main
from tracegym.app.cli.results import print_evaluation
from tracegym.core.benchmark import training_tasks
from tracegym.core.checkpoint import Stage
from tracegym.core.overlap import marks_of, overlap_of
from tracegym.core.protocols import as_model
from tracegym.core.specs import open_benchmark
from tracegym.core.splits import likeness
from tracegym.evaluation.statistics import wilson

YES = ScriptedModel(lambda _: say("yes"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Listed(tracegym.Benchmark):
    """Each task is (id, prompt, files). One whose files are "docker" cannot run."""

    finite = True

    def __init__(self, *rows):
        self.rows = {id: (prompt, files) for id, prompt, files in rows}

    def tasks(self, split, seed):
        return [Task(id=id, prompt=prompt, split=split) for id, (prompt, _) in self.rows.items()]

    def fingerprint(self, task):
        return self.rows[task.id][1]

    def unavailable(self, task):
        return "It needs Docker.\x1b" if self.rows[task.id][1] == "docker" else None

    def verify(self, task, environment, answer):
        return answer == "yes"


def attempted(*tasks, **fields):
    runs = [
        Trajectory(
            id=f"r{at}-{attempt}",
            task=Task(id=f"t{at}", family="ab"[at % 2], difficulty=2 - at // 2, **fields),
            status="infra_error" if outcome is None else "done",
            score=None if outcome is None else Score(outcome=outcome, answer="yes"),
        )
        for at, outcomes in enumerate(tasks)
        for attempt, outcome in enumerate(outcomes)
    ]
    return Evaluation.of(runs, attempts=len(tasks[0]))


def test_each_task_counts_once_however_many_of_its_attempts_were_scored(capsys):
    result = attempted([1, 1, 1], [1, 0, 0], [None, None, 0], [None] * 3, choices=["yes", "no"])
    assert (result.tasks, result.solved, result.rate, result.infra_errors) == (3, 4 / 3, 4 / 9, 5)
    assert [(each.tasks, each.rate) for each in result.pass_at_k.values()] == [(3, 4 / 9), (2, 5 / 6), (2, 1)]
    assert [each.rate for each in result.pass_all_k.values()] == [4 / 9, 0.5, 0.5]
    assert {name: each.rate for name, each in result.by_family.items()} == {"a": 0.5, "b": 1 / 3}
    assert [(tier, each.rate) for tier, each in result.by_tier.items()] == [("1", 0), ("2", 2 / 3)]
    assert result.by_family["a"].ci95 == wilson(1, 2)
    assert (result.commonest.solved, result.commonest.lost, result.commonest.difference) == (3, 2, -5 / 9)
    print_evaluation(result, as_json=False)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert [line.rsplit(" ", 3)[0] for line in lines[3:8]] == [
        "tier 1 0/1 0.0%",
        "tier 2 1.3/2 66.7%",
        "all 1.3/3 44.4%",
        "any of 3 (pass@3) 2/2 100.0%",
        "all of 3 (pass^3) 1/2 50.0%",
    ]


def test_compare_takes_the_task_as_the_unit(no_warning):
    once = tracegym.compare(attempted(*[[0]] * 4, [1]), attempted(*[[1]] * 5))
    assert tracegym.compare(attempted(*[[0]] * 4, [1]), attempted(*[[1] * 8] * 5)) == once
    partly = tracegym.compare(attempted([0, 0], [1, 0], [1, 1]), attempted([1, 0], [1, 1], [None, 1]))
    assert (partly.tasks, partly.difference, partly.gained_tasks, partly.p_value) == (
        3,
        1 / 3,
        ["t0", "t1"],
        0.5,
    )


def test_attempts_have_their_own_seeds_and_greedy_ones_are_warned_of():
    benchmark = Listed(("1", "Q", None), ("2", "R", None))
    with pytest.warns(TracegymWarning, match="At temperature 0"):
        seeds = [each.seed for each in tracegym.evaluate(benchmark, YES, attempts=3).results]
    assert len(set(seeds)) == 6
    assert [each.seed for each in tracegym.evaluate(benchmark, YES).results] == seeds[::3]


def test_the_recorded_settings_repeat_the_run():
    first = tracegym.evaluate("minictf:basic", "expert", tasks=2, seed=5, system_prompt="Go.")
    again = tracegym.evaluate(**json.loads(first.to_json())["settings"])
    assert (again.provenance, again.turns_to_solve) == (first.provenance, first.turns_to_solve)
    assert first.provenance.system_prompt == hashlib.sha256(b"Go.").hexdigest()
    assert first.provenance.versions["tracegym"] == tracegym.__version__
    assert tracegym.evaluate("minictf:basic", "expert", tasks=2).provenance.tasks != first.provenance.tasks


def test_compare_knows_tasks_by_their_files_too():
    one, other, unknown = (tracegym.evaluate(Listed(("1", "Q", files)), YES) for files in ("a", "b", None))
    assert one.provenance.tasks != other.provenance.tasks
    with pytest.raises(InputError, match="same id and other content"):
        tracegym.compare(one, other)
    with pytest.warns(TracegymWarning, match="Only one result has hashes"):
        assert tracegym.compare(one, unknown).tasks == 1


def test_a_task_that_cannot_run_is_listed_and_in_no_rate(capsys):
    benchmark = Listed(("web", "P", "docker"), ("1", "Q", "a"), ("2", "R", "b"))
    result = tracegym.evaluate(benchmark, YES, tasks=2, out="a.json")
    assert (result.tasks, result.rate, result.infra_errors) == (2, 1, 0)
    assert json.loads(result.to_json())["unavailable"] == [{"task": "web", "reason": "It needs Docker.\x1b"}]
    print_evaluation(result, as_json=False)
    assert r"Cannot run here, in no rate: web. It needs Docker.\x1b" in capsys.readouterr().out
    with pytest.warns(TracegymWarning, match="such as 'web': It needs Docker"):
        assert {task.id for task in islice(training_tasks(benchmark, 0), 9)} == {"1", "2"}
    tracegym.evaluate(Listed(("web", "P", "w"), ("1", "Q", "a"), ("2", "R", "b")), YES, out="b.json")
    assert "1 tasks could not run for A or B" in CliRunner().invoke(main, "compare a.json b.json").stdout


def test_a_run_with_no_task_that_can_run_stops_with_the_reason():
    class Endless(Listed):
        def tasks(self, split, seed):
            return (Task(id="web") for _ in count())

    for kind in (Listed, Endless):
        with pytest.raises(
            InputError, match=r"No task of the test split can run here. 'web': It needs Docker"
        ):
            tracegym.evaluate(kind(("web", "P", "docker")), YES, out="e.json")
    assert list(Path().iterdir()) == []


def trained(tasks, benchmark=None, **fields):
    stage = Stage(
        name="grpo" if benchmark else "sft", settings={}, data=marks_of(tasks, benchmark), history=[]
    )
    return Checkpoint(base_model="base", recipe=[stage], **fields)


@pytest.mark.parametrize(
    ("train", "test", "sft", "grpo"),
    [
        ([("1", "Who  is it?", None)], [("9", "who is it?", None), ("1", "Other", None)], ["9"], ["9"]),
        ([("1", "Q", "a")], [("9", "Q", "a"), ("8", "R", "a")], ["9"], ["9"]),
        ([("1", "Q", "a")], [("9", "Q", None)], ["9"], ["9"]),
        ([("1", "Q", "a")], [("1", "Q", "b"), ("2", "Q", "c")], [], []),
        ([("1", "Q", "a")], [("8", "Q", "a"), ("9", "Q", "c")], [], ["8"]),
    ],
)
def test_a_training_task_is_known_under_another_id(train, test, sft, grpo):
    train, test = Listed(*train), Listed(*test)
    checkpoints = (trained(train.tasks("train", 0), benchmark) for benchmark in (None, train))
    assert [overlap_of(each, test.tasks("test", 0), test).tasks for each in checkpoints] == [sft, grpo]


@pytest.mark.parametrize("with_benchmark", [False, True])
def test_minictf_tasks_that_share_a_prompt_give_no_false_alarm(with_benchmark):
    benchmark = open_benchmark("minictf:basic")
    train, test = (list(islice(benchmark.tasks(split, 0), 140)) for split in ("train", "test"))
    checkpoint = trained(train, benchmark if with_benchmark else None)
    assert {*map(likeness, train)} & {*map(likeness, test)}
    assert overlap_of(checkpoint, test, benchmark).tasks == []
    assert overlap_of(checkpoint, train[:9], benchmark).tasks == [task.id for task in train[:9]]


@pytest.fixture
def model(monkeypatch):
    """Stands for the weights in the folder `model`."""
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    monkeypatch.setattr("tracegym.pipeline.episodes.open_model", lambda *_: as_model(scripted))
    return (scripted := ScriptedModel(lambda _: say("yes")))


def test_eval_warns_of_training_tasks_and_records_them(model):
    benchmark = Listed(("1", "Q", None), ("2", "R", None))
    Checkpoint(base_model="base").write(Path("model"))
    assert tracegym.evaluate(benchmark, "model").overlap is None
    trained([Task(id="old", prompt="R")]).write(Path("model"))
    with pytest.warns(TracegymWarning, match=r"1 of the 2 tasks, such as '2', are in the training data"):
        result = tracegym.evaluate(benchmark, "model")
    assert (result.overlap.tasks, result.overlap.stages) == (["2"], ["sft"])


@pytest.mark.parametrize(
    ("options", "prompt", "source"),
    [
        ({}, "Evolved.", "checkpoint"),
        ({"system_prompt": "Mine."}, "Mine.", "option"),
        ({"evolved_prompt": False}, tracegym.Benchmark.system_prompt, "benchmark"),
    ],
)
def test_the_system_prompt_is_the_options_or_else_the_checkpoints(model, options, prompt, source, capsys):
    benchmark = Listed(("1", "Q", None))
    Checkpoint(base_model="base", system_prompt="Evolved.").write(Path("model"))
    result = tracegym.collect(benchmark, "model", store="s.db", **options)
    assert (model.requests[0].messages[0].content, result.provenance.system_prompt_from) == (prompt, source)
    assert benchmark.system_prompt == tracegym.Benchmark.system_prompt
    print_evaluation(result, as_json=False)
    assert ("evolved one" in capsys.readouterr().out) == (source == "checkpoint")
