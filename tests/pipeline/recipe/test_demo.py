import json
from pathlib import Path

import pytest
import yaml

import tracegym
from tests import tiny
from tracegym.app.cli.demo import print_report
from tracegym.pipeline.recipe.report import StageResult
from tracegym.pipeline.recipe.settings import DEMO


@pytest.fixture
def small(tmp_path, monkeypatch):
    """The shipped recipe, with a tiny model and less of each job."""
    keys = yaml.safe_load(DEMO.read_text()) | {"model": str(tiny.saved(tmp_path / "base")), "max_tokens": 8}
    keys["collect"]["tasks"], keys["eval"]["tasks"] = 4, 11
    keys["grpo"] |= {"steps": 1, "tasks_per_step": 1, "validation_tasks": 2}
    (tmp_path / "demo.yaml").write_text(json.dumps(keys))
    monkeypatch.setattr("tracegym.app.run.DEMO", tmp_path / "demo.yaml")
    monkeypatch.chdir(tmp_path)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:Every task's attempts")
def test_the_demo_goes_on_where_it_was_stopped_and_keeps_the_splits_apart(small, monkeypatch, capsys):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tracegym.pipeline.recipe.stages.train_grpo", interrupted)
        tracegym.demo(seed=3)
    print_report(first := tracegym.demo(seed=3))

    out = Path("runs/demo")
    report = json.loads((out / "report.json").read_text())
    assert [(stage["name"], stage["tasks"]) for stage in report["stages"]] == [
        ("base", 11),
        ("sft", 11),
        ("grpo", 11),
    ]
    assert all({"solved", "rate", "ci95", "seconds"} <= stage.keys() for stage in report["stages"])
    runs = list(tracegym.Store(out / "traces.db").trajectories())
    assert sum(each.origin == "expert" for each in runs) == 4
    used = {(each.tags.get("stage", "collect"), each.task.split, each.task.difficulty) for each in runs}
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
        part in page
        for part in ("tracegym demo --seed 3", 'aria-label="Studying examples"', 'aria-label="Practising"')
    )
    assert f'tracegym.load("{out / "checkpoint"}", framework="langchain")' in printed
    assert tracegym.demo(out, seed=3) == first
    with pytest.raises(tracegym.InputError, match="begun with seed = 3"):
        tracegym.demo(out, seed=4)
    monkeypatch.setattr("tracegym.app.run._run", lambda recipe, document, out, *_: out)
    assert tracegym.demo(seed=3) == Path("runs/demo-2")
    (out / "report.json").unlink()
    Path("runs/demo-2").touch()
    assert (tracegym.demo(seed=3), tracegym.demo(seed=4)) == (out, Path("runs/demo-3"))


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
