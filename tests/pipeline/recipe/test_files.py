"""Reading and checking recipes. No model is loaded."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from tracegym import Store
from tracegym.app.cli import main
from tracegym.pipeline.collect import CollectOptions
from tracegym.pipeline.dagger import DAggerOptions
from tracegym.pipeline.evaluate import EvalOptions
from tracegym.pipeline.evolve import EvolveOptions
from tracegym.pipeline.grpo import GRPOOptions
from tracegym.pipeline.recipe.check import check_stages
from tracegym.pipeline.recipe.run import _overlaps, _tasks_used
from tracegym.pipeline.recipe.settings import DEMO, Recipe, read_recipe
from tracegym.pipeline.sft import SFTOptions

ROOT = Path(__file__).parents[3]
START = "model: some/model\nbenchmark: minictf\n"
PLAIN = START.replace("minictf", "plain.py:Plain") + "sft: no\n"
QUIZ = START.replace("minictf", "tasks:quiz.csv")
EVOLVE = "evolve:\n  reviewer: litellm:openai/x\n"
CLEAN = START + "max_turns: 7\ngrpo:\n  learning_rate: 0.0001\n  rewards: {binary: null, format: null}\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    return read_recipe(tmp_path / "r.yaml")[0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN + "log: off", "utf-8-sig"),
        (CLEAN.replace("\n", "\r\n"), "utf-16"),
        (f"```yaml\n---\n# café\n{CLEAN}sft:\n\n```\n", "cp1252"),
        (CLEAN.replace("max_turns: 7", 'Max-Turns: "7"').replace("0.0001", "1e-4"), "utf-8"),
        (CLEAN.replace("{binary: null, format: null}", "binary, format"), "utf-8"),
        (CLEAN.replace("{binary: null, format: null}", "\n    - binary\n    - format:"), "utf-8"),
    ],
)
def test_a_recipe_as_people_type_it_reads_as_a_clean_one(text, encoding, tmp_path):
    assert read(tmp_path, text, encoding).model_dump() == read(tmp_path, CLEAN).model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (START + "grpo:\n  stesp: 3\n", r"line 4, grpo\.stesp: .*Did you mean steps\?"),
        (START + "epochs: 3\n", "line 3, epochs: .*belongs under sft"),
        (START + "sft:\n  epochs: many\n", r"line 4, sft\.epochs: .*integer"),
        (START + "teacher: expert", "line 3, teacher: .*as model, under collect"),
        (START + "grpo: {rewards: ''}", r"line 3, grpo\.rewards: It names no reward"),
        (START + "agent: LangChain.", "line 3, agent: .*langchain"),
        (START + "sft: maybe\n", "line 3, sft: "),
        ("benchmark: minictf\n", "model: it is missing"),
        ("model: some/model\nbenchmark: minctf\n", "line 2, benchmark: .*minictf"),
        ("model: litellm:openai/x\nbenchmark: minictf\n", "line 1, model: .*no weights"),
        (START + "agent: langchian\n", "line 3, agent: .*langchain"),
        (START + "log: tensorbored\n", "line 3, log"),
        (
            START + "grpo:\n  rewards:\n    binary: 1\n    formt: 1\n",
            r"line 6, grpo\.rewards\.formt: .*format",
        ),
        (START + "grpo:\n  rewards:\n    binary: lots\n", r"line 5, grpo\.rewards\.binary: .*number"),
        (START + "grpo:\n  stages: [easy]\n", r"line 4, grpo\.stages: .*TIERS:STEPS"),
        (START + "grpo:\n  curriculum: adaptive\n  stages: ['1:2']\n", "line 3, grpo: .*fixed curriculum"),
        (START + "sft:\n  store: absent.db\n", r"line 4, sft\.store: There is no store"),
        (START + "sft: off\ngrpo: off\n", "nothing to train"),
        (START + "sft: off\ncollect: {tasks: 3}\n", "line 4, collect: .*it is off"),
        (START + "collect: {split: test}\n", "line 3, collect: .*train split only"),
        (START + "evolve: on\n", r"evolve\.reviewer: it is missing"),
        (START + "grpo:\n\tsteps: 3\n", "line 4: .*not tabs"),
        (START.replace("minictf", "plain.py:Plain"), "collect: .*no scripted expert"),
        (PLAIN + "grpo: {difficulty: 2}", "line 4, grpo: "),
        (PLAIN + "grpo: {curriculum: fixed}", "line 4, grpo: .*have a difficulty"),
        (
            QUIZ + "grpo: {validation_tasks: 4}",
            r"grpo\.validation_tasks: .*no task in its validation.*Add some",
        ),
        (QUIZ.replace("quiz", "files"), "collect: .*no `expert` commands.*Name a teacher"),
        (START + "collect: {model: gpt-4o}", "line 3, collect: Cannot find the model gpt-4o.*litellm:"),
        (
            START + "collect: {model: litellm:openai/x, max_cost: 1}",
            "line 3, collect: max_cost needs the price",
        ),
        (START + "evolve: {reviewer: openai/gpt-4o}", r"line 3, evolve\.reviewer: Cannot find the model"),
        (START + EVOLVE + "  episodes: 20", "line 3, evolve: .*more episodes"),
        (START + EVOLVE + "eval: {system_prompt: Go.}", r"line 5, eval\.system_prompt: .*evolved"),
        (START + "eval: {split: train}", r"line 3, eval\.split: .*trained on"),
        (START + "sft: {store: empty.db}", r"line 3, sft\.store: .*nothing to train on"),
        (START + "grpo: {stages: ['1:2'], steps: 9}", r"line 3, grpo\.steps: .*stages"),
        (START + "grpo: {stages: ['1:2'], difficulty: 2}", r"line 3, grpo\.difficulty: .*stages"),
        (START + "grpo: {stages: ['1:2'], curriculum: none}", "line 3, grpo: .*fixed curriculum"),
        (START + "grpo: {curriculum: none, mastery: 0.5}", r"line 3, grpo\.mastery: .*adaptive"),
        (START + "grpo: {validation_tasks: 0, validate_every: 2}", r"line 3, grpo\.validate_every: "),
    ],
)
def test_a_fault_gets_the_file_line_and_field_before_anything_is_written(
    text, message, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    Store(tmp_path / "empty.db").close()
    (tmp_path / "quiz.csv").write_text("prompt,answer,split\nA?,1,train\nB?,2,test\n")
    (tmp_path / "files.csv").write_text(
        "prompt,answer,split,files\nA?,1,train,quiz.csv\nB?,2,test,quiz.csv\n"
    )
    (tmp_path / "plain.py").write_text(
        "import tracegym\nclass Plain(tracegym.Benchmark):\n    def verify(self, *_): return 0\n"
        "    def tasks(self, split, seed): return [tracegym.Task(id=split)]\n"
    )
    (tmp_path / "r.yaml").write_text(text)
    done = CliRunner().invoke(main, ["run", str(tmp_path / "r.yaml"), "--out", str(tmp_path / "out")])
    assert done.exit_code == 2
    assert re.search(rf"r\.yaml, .*{message}", done.stderr), done.stderr
    assert not (tmp_path / "out").exists()


def test_a_section_inherits_the_top_keys_unless_it_gives_its_own(tmp_path):
    recipe = read(tmp_path, START + "agent: strands\nmax_turns: 5\nseed: 3\neval: {max_turns: 9}\n")
    grpo, test, sft = (dict(recipe.options(each)) for each in (recipe.grpo, recipe.eval, recipe.sft))
    assert (grpo["agent"], grpo["max_turns"], grpo["seed"]) == ("strands", 5, 3)
    assert (test["agent"], test["max_turns"], test["split"]) == ("strands", 9, "test")
    assert (sft["agent"], sft["seed"]) == ([], 3)


def test_a_command_its_function_and_its_section_have_the_same_options_and_defaults():
    commands = {name: main.get_command(None, name) for name in ("collect", "eval", "evolve")}
    commands |= main.get_command(None, "train").commands
    kinds = {"collect": CollectOptions, "eval": EvalOptions, "evolve": EvolveOptions}
    kinds |= {"sft": SFTOptions, "dagger": DAggerOptions, "grpo": GRPOOptions}
    recipe = Recipe(model="m", benchmark="b", dagger=True, evolve={"reviewer": "r"})
    for name, kind in kinds.items():
        assert kind.model_fields.keys() <= {each.name for each in commands[name].params}
        assert recipe.options(getattr(recipe, name)).part(kind).model_dump() == kind().model_dump()


def test_an_option_of_the_adaptive_curriculum_or_of_validation_turns_it_on(tmp_path):
    grpo = read(tmp_path, START + "grpo: {mastery: 0.5, validate_every: 2}").grpo
    assert (grpo.curriculum, grpo.validation_tasks) == ("adaptive", 32)


def test_stages_make_the_curriculum_fixed_and_set_the_steps(tmp_path):
    text = (
        START
        + "grpo:\n  stages:\n    - {difficulty: 1, steps: 2}\n    - difficulty: [2, 3]\n      steps: 5\n"
    )
    grpo = read(tmp_path, text).grpo
    assert (grpo.curriculum, grpo.steps, grpo.schedule) == ("fixed", 7, [([1], 2), ([2, 3], 5)])


def test_files_are_found_beside_the_recipe_and_plugins_keep_their_names(tmp_path):
    for name in "minictf", "expert", "tasks.csv", "agent.js", "mine.py":
        (tmp_path / name).touch()
    text = START + (
        "agent: 'cmd:node agent.js'\ncollect: {model: expert, benchmark: 'tasks:tasks.csv'}\n"
        "grpo: {rewards: {'mine.py:short': 1}}\n"
    )
    recipe = read(tmp_path, text)
    assert (recipe.benchmark, recipe.collect.model) == ("minictf", "expert")
    assert recipe.agent == f"cmd:node {tmp_path / 'agent.js'}"
    assert recipe.collect.benchmark == f"tasks:{tmp_path / 'tasks.csv'}"
    assert list(recipe.grpo.rewards) == [f"{tmp_path / 'mine.py'}:short"]


def test_paths_are_found_within_a_value_and_a_functions_name_is_no_path(tmp_path):
    for name in "agent", "more.csv", "mine.py":
        (tmp_path / name).touch()
    text = START + (
        "agent: app:agent\ncollect: {benchmark: 'tasks:more.csv@train'}\n"
        "grpo:\n  rewards: binary, mine.py:short\n"
    )
    recipe = read(tmp_path, text)
    assert (recipe.agent, recipe.collect.benchmark) == ("app:agent", f"tasks:{tmp_path / 'more.csv'}@train")
    assert list(recipe.grpo.rewards) == ["binary", f"{tmp_path / 'mine.py'}:short"]


@pytest.mark.heavy
def test_the_example_recipe_and_the_manuals_pass_their_checks(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    assert blocks
    for text in [DEMO.read_text(), (ROOT / "examples/minictf/recipe.yaml").read_text(), *blocks]:
        recipe = read(tmp_path, text if "benchmark:" in text else START + text)
        benchmark, test = check_stages(recipe)
        assert list(_overlaps(recipe, benchmark, test.tasks, _tasks_used(recipe, benchmark))) == []
