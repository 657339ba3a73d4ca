"""`tracegym run` when a run fails and is mended, or its files change between sittings."""

import json

import pytest
from click.testing import CliRunner

import tracegym
from tests import tiny
from tracegym import InputError, TracegymError
from tracegym.app.cli import main
from tracegym.pipeline.episodes import Episodes
from tracegym.pipeline.recipe.folder import RunFolder
from tracegym.pipeline.recipe.settings import Recipe

pytestmark = pytest.mark.filterwarnings("ignore::tracegym.TracegymWarning")

QUIZ = "id,prompt,answer,split\na,One?,1,train\nb,Two?,2,train\nc,Three?,3,test\n"
SMALL = {"max_tokens": 4, "sft": {"epochs": 1}, "grpo": False}
GRPO = {"steps": 1, "tasks_per_step": 1, "rollouts": 2}


class Reviewer:
    name = "reviewer"

    async def complete(self, request):
        return tracegym.Step.answering(request, tracegym.Message(role="assistant", content="```\nGo.\n```"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("base"))


@pytest.fixture
def run(base, tmp_path):
    (tmp_path / "quiz.csv").write_text(QUIZ)
    usual = {"model": base, "benchmark": f"tasks:{tmp_path / 'quiz.csv'}", **SMALL}
    return lambda **keys: tracegym.run(usual | keys, tmp_path / "out")


def stored(tmp_path):
    with tracegym.Store(tmp_path / "out/traces.db") as store:
        return [each.task for each in store.summaries()]


def test_grpo_needs_a_validation_split_only_if_it_is_to_choose_by_one(run, tmp_path):
    with pytest.raises(InputError, match=r"grpo\.validation_tasks: .*no task in its validation split"):
        run(sft=False, grpo=GRPO | {"validation_tasks": 2})
    report = run(sft=False, grpo=GRPO)
    assert [each.name for each in report.stages] == ["base", "grpo"]
    assert "kept_step" not in tracegym.Checkpoint.read(tmp_path / "out/checkpoint").recipe[0].data


def test_what_stopped_a_stage_can_be_mended_and_finished_work_stays(run, base, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/config.json").write_text("{}")
    with pytest.raises(InputError, match="Cannot load the model"):
        run(model=str(tmp_path / "broken"))
    with pytest.raises(TracegymError, match=r"teacher solved no task.*cut off"):
        run(collect={"model": base})
    with pytest.raises(InputError, match="max-length"):
        run(sft={"max_length": 2})
    with pytest.raises(InputError, match=r"begun with collect\.tasks = None"):
        run(collect={"tasks": 1})
    assert [each.name for each in run().stages] == ["base", "sft"]
    assert sorted(stored(tmp_path)) == [*"aabbcc"]  # two teachers, and two models


def test_the_timeout_may_change_except_while_the_teacher_is_at_work(run, monkeypatch):
    def collect(episodes, *given, **more):
        if episodes.title == "Collecting":
            raise KeyboardInterrupt
        return real(episodes, *given, **more)

    real = Episodes.run
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Episodes, "run", collect)
        run(timeout=800)
    with pytest.raises(InputError, match="begun with timeout = 800"):
        run(timeout=900)
    assert run(timeout=800).stages[-1].results == run(timeout=900).stages[-1].results


def test_changed_tasks_are_named_and_every_model_is_measured_on_the_new_ones(run, tmp_path):
    assert run().warnings == []
    (tmp_path / "quiz.csv").write_text(QUIZ + "d,Four?,4,train\n")
    assert "The train split changed" in run().warnings[0]
    assert stored(tmp_path).count("c") == 2
    (tmp_path / "quiz.csv").write_text(QUIZ + "d,Four?,4,train\ne,Five?,5,test\n")
    for report in run(), run():
        assert [each.tasks for each in report.stages] == [2, 2]
        assert ["The test split changed" in each for each in report.warnings] == [False, True]
    assert stored(tmp_path).count("e") == 2


def test_a_run_that_an_earlier_release_finished_opens_and_is_never_measured_on_other_tasks(run, tmp_path):
    first = run(sft=False, grpo=GRPO)
    state = json.loads((path := tmp_path / "out/run.json").read_text())
    state["settings"]["grpo"] |= {
        "rewards": {"composite": None},
        "curriculum": "adaptive",
        "validation_tasks": 32,
    }
    path.write_text(json.dumps(state))
    with pytest.raises(InputError, match=r"begun with grpo\."):
        run(sft=False, grpo=GRPO)
    path.write_text(json.dumps(state | {"version": 1}))
    assert run(sft=False, grpo=GRPO) == first
    with pytest.raises(InputError, match=r"begun with grpo\.rewards"):
        run(sft=False, grpo=GRPO | {"rewards": "format"})
    report = (tmp_path / "out/report.json").read_text()
    (tmp_path / "quiz.csv").write_text(QUIZ.replace("2,train", "2,test"))
    with pytest.raises(InputError, match="finished by an earlier release"):
        run(sft=False, grpo=GRPO)
    assert (tmp_path / "out/report.json").read_text() == report


def test_traces_that_sft_has_finished_with_may_be_gone(run, tmp_path):
    tracegym.collect(f"tasks:{tmp_path / 'quiz.csv'}", "expert", store=tmp_path / "mine.db")
    sft = {"store": str(tmp_path / "mine.db"), "epochs": 1}
    first = run(sft=sft)
    (tmp_path / "mine.db").unlink()
    assert run(sft=sft) == first


def test_a_finite_teachers_benchmark_is_collected_whole_and_an_endless_one_384_times(run, monkeypatch):
    asked = []

    def collect(episodes, *given, **more):
        if episodes.title != "Collecting":
            return real(episodes, *given, **more)
        asked.append(len(episodes.tasks))
        raise TracegymError("Enough.")

    real = Episodes.run
    monkeypatch.setattr(Episodes, "run", collect)
    for keys in {}, {"benchmark": "minictf:basic"}:
        with pytest.raises(TracegymError, match="Enough"):
            run(collect=keys)
    assert asked == [2, 384]


def test_a_kill_just_after_evolution_does_not_repeat_it(run, tmp_path, monkeypatch):
    (tmp_path / "quiz.csv").write_text(QUIZ + "d,Four?,4,validation\n")
    evolve, real = {"reviewer": f"{__file__}:Reviewer", "episodes": 2}, RunFolder.finish

    def finish(self, name):
        if name == "evolve":
            raise KeyboardInterrupt
        real(self, name)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "finish", finish)
        run(evolve=evolve)
    run(evolve=evolve)
    checkpoint = tracegym.Checkpoint.read(tmp_path / "out/checkpoint")
    assert [each.name for each in checkpoint.recipe] == ["sft", "evolve"]
    # SFT shares its folder with the prompt, and must be measured without it.
    checkpoint.model_copy(update={"system_prompt": "Go."}).write(tmp_path / "out/checkpoint")
    for path in (tmp_path / "out/evaluations").glob("*.json"):
        path.unlink()
    sources = [each.provenance.system_prompt_from for each in run(evolve=evolve).stages]
    assert sources == ["benchmark", "benchmark", "checkpoint"]


def test_test_tasks_that_are_trained_or_chosen_on_are_named(base, tmp_path):
    keys = {"model": base, "benchmark": "tests.tiny:Coin", "sft": False, "eval": {"tasks": 2}}
    (tmp_path / "r.yaml").write_text(json.dumps(SMALL | keys | {"grpo": GRPO | {"validation_tasks": 1}}))
    done = CliRunner().invoke(main, ["run", str(tmp_path / "r.yaml"), "--out", str(tmp_path / "out")])
    assert "2 of the 2 tasks that measure the model are also in the train and validation" in done.stdout
    assert "Held-out" not in done.stdout


def test_a_key_that_the_earlier_release_lacked_is_a_change_only_if_the_recipe_sets_it(tmp_path):
    def opened(**grpo):
        return RunFolder(tmp_path, Recipe(model="m", benchmark="b", grpo=grpo), 10)

    opened().begin("grpo")
    state = json.loads((tmp_path / "run.json").read_text())
    del state["settings"]["grpo"]["advantages"]
    (tmp_path / "run.json").write_text(json.dumps(state))
    opened(), opened(advantages="group")
    with pytest.raises(InputError, match=r"begun with grpo\.advantages = 'group'"):
        opened(advantages="tree")
