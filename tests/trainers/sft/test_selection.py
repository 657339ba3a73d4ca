"""Which runs SFT takes, and its report on them."""

import json
import random
from datetime import UTC, date, datetime

import pytest
import torch
from click.testing import CliRunner

import tracegym
from tests import tiny
from tests.stores import in_split, recording, store_of
from tracegym import InputError, Score, Task
from tracegym.app.cli import main
from tracegym.core.settings import SFTSettings
from tracegym.core.specs import open_benchmark
from tracegym.trainers.policy import Policy
from tracegym.trainers.sft import preparation
from tracegym.trainers.sft.selection import Selection


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("base"))


def taken(runs, **options):
    choice = Selection(runs, SFTSettings(**options))
    return [run.task.id for run in runs if choice.why_not(run) is None]


def at(*moment):
    return datetime(*moment, tzinfo=UTC).timestamp()


def test_sft_takes_exactly_the_tasks_that_will_be_the_benchmarks_train_split(tmp_path):
    unlabelled = [recording(number, score=None) for number in range(40)]
    benchmark = open_benchmark(f"store:{store_of(tmp_path / 's.db', map(recording, range(40)))}")
    assert sorted(taken(unlabelled)) == sorted(task.id for task in benchmark.tasks("train", 0))
    assert len(taken(unlabelled)) < len(taken(unlabelled, hold_out=False)) == 40


def test_collected_runs_keep_their_own_splits():
    runs = [*(in_split("train", number) for number in range(30)), in_split("test", 30)]
    assert taken(runs) == taken(runs, hold_out=False) == [f"a{number}" for number in range(30)]


def test_a_recording_of_a_task_that_later_comes_as_a_test_task_is_left_out():
    runs = [recording(number) for number in range(10)]
    assert taken(runs)
    assert not taken([*runs, *(in_split("test", number, 1) for number in range(10))])


def test_a_run_whose_label_matches_only_an_unrelated_field_is_not_imitated():
    labels, said = ["low", "low", "high", "high"], ["low", "low", "high", "low"]
    answers = [json.dumps({"severity": each, "confidence": "high"}) for each in said]
    runs = [recording(n, answer=answers[n], score=Score(outcome=1, answer=labels[n])) for n in range(4)]
    assert taken(runs, hold_out=False) == ["a0", "a1", "a2"]
    assert len(taken(runs, hold_out=False, min_score=0)) == 4


def test_the_baselines_replies_are_not_imitated(tmp_path):
    store = store_of(tmp_path / "s.db", [in_split("train", 0)])
    tracegym.collect(f"store:{store}", "recorded", store=store)
    runs = list(tracegym.Store(store).trajectories())
    assert ([run.solved for run in runs], taken(runs)) == ([True, True], ["a0"])


@pytest.mark.filterwarnings("ignore:Every task's attempts")
def test_grpo_draws_only_train_tasks_and_its_rollouts_are_no_recordings(base, tmp_path):
    store = store_of(tmp_path / "s.db", map(recording, range(20, 26)))
    spec, sizes = f"store:{store}", {"steps": 1, "tasks_per_step": 4, "rollouts": 2, "max_tokens": 2}
    before = list(open_benchmark(spec).tasks("train", 0))
    tracegym.train_grpo(base, spec, out=tmp_path / "out", store=store, **sizes)
    rollouts = [run for run in tracegym.Store(store).trajectories() if run.task.recorded_in]
    assert (len(rollouts), {run.task.id for run in rollouts}) == (8, {task.id for task in before})
    assert list(open_benchmark(spec).tasks("train", 0)) == before


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({}, [0, 1, 2]),
        ({"scored_only": True}, [0, 2]),
        ({"min_score": 0.5}, [0, 1, 2, 3]),
        ({"agent": "review"}, [2]),
        ({"tag": ["team=red", "team=a=b"]}, [0, 1]),
        ({"tag": {"team": "red", "site": "x"}}, [0]),
        ({"since": "2025-03-02"}, [1, 2]),
        ({"until": date(2025, 3, 2)}, [0, 1]),
        ({"until": "2025-03-02T23:59:59"}, [0]),
        ({"since": "2025-03-02T01:00+02:00", "until": "2025-03-02"}, [0, 1]),
    ],
)
def test_selection(options, numbers):
    runs = [
        in_split("train", 0, started_at=at(2025, 3, 1, 23, 30), tags={"team": "red", "site": "x"}),
        in_split("train", 1, started_at=at(2025, 3, 2, 23, 59, 59), tags={"team": "a=b"}, score=None),
        in_split("train", 2, started_at=at(2025, 3, 3), agents=("triage", "review")),
        in_split("train", 3, score=Score(outcome=0.5)),
    ]
    assert taken(runs, **options) == [f"a{number}" for number in numbers]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": ["triage", "reveiw"]}, "no step by the agent 'reveiw'. Its agents: 'review', 'triage'"),
        ({"tag": "team=blue"}, "no run with the tag 'team=blue'.*Its tags: 'team=red'"),
        ({"since": "2020-01-01"}, "1 from another time.*began from 2001-09-09T01:46:40"),
        ({"since": "01/02/2024"}, "since is '01/02/2024'.*ISO date"),
        ({"tag": "team"}, "NAME=VALUE"),
    ],
)
def test_a_selection_that_matches_nothing_lists_what_is_there_before_a_model_loads(
    options, message, tmp_path
):
    run = in_split("train", 0, agents=("triage", "review"), tags={"team": "red"})
    with pytest.raises(InputError, match=message):
        tracegym.train_sft(
            "no/model", store=store_of(tmp_path / "s.db", [run]), out=tmp_path / "o", **options
        )


def test_the_report_accounts_for_every_trajectory_and_token(base, tmp_path):
    long = Task(id="long", prompt="very " * 500, split="train")
    runs = [
        *(in_split("train", number) for number in range(3)),
        in_split("train", 0, 1),
        in_split("train", 1, 1, answer="suspicious", score=Score(outcome=1, answer="Suspicious")),
        in_split("train", 3, answer="benign"),
        in_split("train", 4, score=None),
        in_split("test", 5),
        recording(6, task=long),
    ]
    store = store_of(tmp_path / "s.db", runs)
    report = tracegym.data_report(base, store=store, max_length=500, batch_size=4, epochs=3)
    chat = tiny.model().chat
    pairs = [chat.example(step.messages, step.tools, step.output) for run in runs for step in run.steps]
    total = sum(report.dropped.values(), report.kept)
    assert (total.trajectories, total.steps) == (9, 18)
    assert total.tokens == sum(len(prompt) + len(reply) for prompt, reply in pairs)
    assert total.reply_tokens == sum(len(reply) for _, reply in pairs)
    assert {reason: amount.trajectories for reason, amount in report.dropped.items()} == {
        "scored below 1 (see --min-score)": 1,
        "from the test split": 1,
        "steps longer than 500 tokens (see --max-length)": 1,
    }
    assert (report.labels, report.unlabelled) == ({"benign": 3, "suspicious": 2}, 1)
    assert dict(report.duplicates) == {"identical": 1, "repeated_tasks": 2, "conflicting_labels": 1}
    assert (report.lengths.longest, report.lengths.too_long) == (sum(map(len, pairs[-1])), 2)
    assert (report.lengths.context, report.updates) == (4096, 6)
    assert "No trajectory is kept for: malicious." in report.text()


def test_only_the_chosen_agents_steps_are_learnt(base, tmp_path):
    store = store_of(tmp_path / "s.db", [in_split("train", 0, agents=("triage", "review"))])
    report = tracegym.data_report(base, store=store, agent="review")
    step = recording(0).steps[1]
    assert report.kept.reply_tokens == len(
        tiny.model().chat.example(step.messages, step.tools, step.output)[1]
    )
    assert report.dropped["steps of other agents (see --agent)"].steps == 1


def test_the_estimate_changes_no_weight_gradient_or_random_state():
    policy = Policy(tiny.model(), SFTSettings())
    weights = [each.clone() for each in policy.network.parameters()]
    states = torch.get_rng_state(), random.getstate()
    _, report = preparation.prepare_dataset(policy, map(recording, range(8)), SFTSettings())
    assert report.estimated_seconds > 0
    assert policy.tokens_computed <= 128
    assert all(map(torch.equal, weights, policy.network.parameters()))
    assert all(each.grad is None for each in policy.parameters())
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()


def test_dry_run_prints_the_report_that_training_prints_and_keeps(base, tmp_path):
    odd = Score(outcome=1, answer="\x1b[2J\ud800")
    store = store_of(tmp_path / "s.db", [*map(recording, range(12)), recording(12, answer="odd", score=odd)])
    words = ["train", "sft", "--model", base, "--store", str(store), "--epochs", "1", "--no-hold-out"]

    def run(*more):
        return CliRunner().invoke(main, [*words, *more], catch_exceptions=False)

    assert (run().exit_code, "--out" in run().stderr) == (2, True)
    text, value = run("--dry-run").stdout, json.loads(run("--dry-run", "--json").stdout)
    assert r"\x1b[2J\ud800 1 (8%)" in text
    trained = run("--out", str(tmp_path / "out"))
    assert text.partition("Time:")[0] in trained.stderr
    [stage] = tracegym.Checkpoint.read(tmp_path / "out").recipe
    assert stage.data["report"] | {"estimated_seconds": 0} == value | {"estimated_seconds": 0}
    assert (stage.data["trajectories"], len(stage.history)) == (13, value["updates"])
    assert stage.settings["hold_out"] is False
    assert "cannot measure this model" in stage.data["warning"]


@pytest.mark.parametrize("split", ["val", "dev", "Test"])
def test_a_split_of_another_name_is_not_trained_on_and_neither_are_its_repeats(split):
    runs = [run for number in range(10) for run in (in_split(split, number), recording(number, 1))]
    assert taken(runs) == []
