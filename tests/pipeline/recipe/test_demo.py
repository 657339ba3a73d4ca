import json

import pytest

import tracegym
from tests import tiny
from tracegym.app.cli.demo import print_report
from tracegym.app.demo import Recipe, run_recipe
from tracegym.core.settings import GRPOSettings
from tracegym.pipeline.recipe.report import StageResult
from tracegym.rollouts.session import Limits


@pytest.mark.filterwarnings("ignore:Every task's attempts")
def test_a_small_recipe_runs_every_stage_and_keeps_the_splits_apart(tmp_path, capsys):
    recipe = Recipe(
        model=tiny.saved(tmp_path / "base"),
        test_tasks=11,
        traces=4,
        limits=Limits(max_tokens=8),
        grpo=GRPOSettings(steps=1, tasks_per_step=1, validation_tasks=2),
    )
    out = tmp_path / "demo"
    print_report(run_recipe(recipe, out, seed=3))

    report = json.loads((out / "report.json").read_text())
    assert [(stage["name"], stage["tasks"]) for stage in report["stages"]] == [
        ("base", 11),
        ("sft", 11),
        ("grpo", 11),
    ]
    assert all({"solved", "rate", "ci95", "seconds"} <= stage.keys() for stage in report["stages"])
    runs = tracegym.Store(out / "traces.db").trajectories()
    used = {(each.tags["stage"], each.task.split, each.task.difficulty) for each in runs}
    assert {each for each in used if each[1] != "test"} == {
        ("collect", "train", 1),
        ("rollout", "train", 2),
        ("validation", "validation", 2),
    }
    checkpoint = tracegym.Checkpoint.read(out / "checkpoint")
    assert [(stage.name, stage.settings["seed"]) for stage in checkpoint.recipe] == [("sft", 3), ("grpo", 3)]
    assert checkpoint.evaluation["tasks"] == 11
    printed = capsys.readouterr().out
    for part in ("Before training", "After training", "95% interval", "teacher is a script"):
        assert part in printed
    assert f"tracegym view --store {out / 'traces.db'}" in printed
    page = (out / "report.html").read_text()
    assert all(
        part in page for part in ("tracegym demo --seed 3", '"title": "Loss"', '"title": "Solve rate"')
    )
    assert f'tracegym.load("{out / "checkpoint"}", framework="langchain")' in printed
    with pytest.raises(tracegym.InputError, match="would be replaced"):
        run_recipe(recipe, out, seed=3)


def test_gains_and_losses_pair_the_tasks_that_both_stages_scored():
    def evaluation(**outcomes):
        return tracegym.Evaluation.of(
            [
                tracegym.Trajectory(
                    id=name,
                    task=tracegym.Task(id=name),
                    score=None if each is None else tracegym.Score(outcome=each),
                )
                for name, each in outcomes.items()
            ]
        )

    before, after = evaluation(a=0, b=1, c=1, d=None, e=1), evaluation(a=1, b=0, c=1, d=1, e=None)
    stage = StageResult.following(before, "grpo", after, 1.0)
    assert (stage.gained, stage.lost) == (["a"], ["b"])
