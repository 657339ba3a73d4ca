import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import tracegym
from tests import tiny
from tracegym.app.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


def value(line):
    done = run(f"{line} --json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.filterwarnings("default")
def test_collect_train_and_evaluate_each_print_one_json_value():
    tiny.saved(Path("base"))
    assert (
        value("collect --benchmark minictf:basic --model expert --agent strands --tasks 4 --store s.db")[
            "solved"
        ]
        == 4
    )
    assert value("traces stats --store s.db")["model_turns"] == 16
    assert value("train sft --model base --store s.db --out sft --epochs 1")["checkpoint"] == "sft"
    trained = value(
        "train grpo --model hf:sft --benchmark minictf:basic --agent autogen --out rl --steps 1 "
        "--tasks-per-step 1 --max-tokens 4 --reward binary=2 --difficulty 2 --no-scale-rewards"
    )
    assert (trained["base_model"], trained["recipe"][1]["data"]["rewards"]) == ("base", {"binary": 2})
    result = value("eval --benchmark minictf:basic --model rl --tasks 3 --max-tokens 4 --out new/eval.json")
    assert [result[key] for key in ("tasks", "solved", "rate", "infra_errors")] == [3, 0, 0, 0]
    assert result["ci95"] == pytest.approx([0, 0.5615], abs=1e-4)
    assert json.loads(Path("new/eval.json").read_text()) == result


def test_eval_prints_a_table_for_the_test_split_of_the_chosen_tier():
    lines = run(
        "eval --benchmark minictf:basic --model expert --tasks 4 --difficulty 3 --store s.db"
    ).stdout.splitlines()
    assert [line.split()[0] for line in lines[1:]] == ["find+unpack+decode", "logs+unpack+decode", "all"]
    assert lines[-1].split() == ["all", "4/4", "100.0%", "51.0%", "to", "100.0%"]
    assert {each.task.split for each in tracegym.Store("s.db").trajectories()} == {"test"}


EVAL = "eval --benchmark minictf:basic --model expert"
GRPO = "train grpo --benchmark minictf:basic --out out --model"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval --benchmark minicft --model expert", "Did you mean minictf?"),
        ("eval --benchmark minictf:x --model expert", "cannot use the option 'x'"),
        ("eval --benchmark missing.py:Tasks --model expert", "there is no file"),
        ("eval --benchmark bench.py:Other --model expert", "has no attribute 'Other'"),
        ("eval --benchmark bench.py:Half --model expert", "abstract method"),
        ("eval --benchmark bench.py:Empty --model expert", "no tasks in its test split"),
        ("eval --benchmark bench.py:Bare --model expert", "has no expert"),
        ("eval --benchmark json:JSONDecoder --model expert", "is not a benchmark"),
        ("eval --benchmark minictf:basic --model ./nowhere", "no model folder ./nowhere"),
        ("eval --benchmark minictf:basic --model used", "has no config.json"),
        ("eval --benchmark minictf:basic --model 'not a model'", "Cannot find the model not a model"),
        ("eval --benchmark minictf:basic --model gpt:some-name", "Choose from expert, hf, litellm"),
        ("eval --benchmark minictf:basic --model litelm:gpt", "Did you mean litellm?"),
        ("eval --benchmark minictf:basic --model hf", "Write hf:VALUE"),
        ("eval --benchmark minictf:basic --model hf:", "model is empty"),
        ("eval --benchmark minictf:basic --model ''", "model is empty"),
        (f"{EVAL} --agent langchian", "Did you mean langchain?"),
        (f"{EVAL} --agent bench.py:run", "`def run(ctx)`"),
        (f"{EVAL} --sandbox jail", "no sandbox named 'jail'"),
        (f"{EVAL} --split dev", "Choose from train, validation, test"),
        (f"{EVAL} --difficulty 9", "Choose from 1, 2, 3"),
        (f"{EVAL} --attempts 0", "attempts is 0"),
        (f"{EVAL} --resume", "--resume needs a file"),
        (f"{EVAL} --keep-solved", "--keep-solved needs a --store"),
        (f"{EVAL} --max-cost 0", "max_cost is 0"),
        (f"{EVAL} --max-cost 1 --out e.json", "needs the price of expert"),
        (f"{EVAL} --input-price 1", "Give both --input-price and --output-price"),
        (f"{EVAL} --tasks 0", "tasks is 0"),
        (f"{EVAL} --temperature nan", "temperature is nan"),
        (f"{EVAL} --store notes.txt", "notes.txt"),
        (f"{EVAL} --out notes.txt", "would be replaced"),
        (f"{EVAL} --out notes.txt/eval.json", "is not a folder"),
        (f"{EVAL} --out same.db --store same.db", "same file"),
        ("train sft --model base --store empty.db --out out", "It is empty"),
        ("train sft --model base --store missing.db --out out", "missing.db"),
        ("train sft --model base --store notes.txt --out out", "notes.txt"),
        ("train sft --model base --store empty.db --out used", "would be replaced"),
        ("train sft --model base --store empty.db --out out --epochs 0", "epochs is 0"),
        (f"{GRPO} expert", "no weights to train"),
        (f"{GRPO} base --reward binray", "Did you mean binary?"),
        (f"{GRPO} base --reward binary=much", "not a valid float"),
        (f"{GRPO} base --reward bench.py:run", "function of (trajectory, environment)"),
        (f"{EVAL} --store notes.txt/s.db", "Choose another --store"),
        ("eval --benchmark bench.py:Bare --model expert --split Test", "There is no split 'Test'"),
        ("eval --benchmark bench.py:Bare --model expert --difficulty 1", "have no difficulty"),
        ("eval --benchmark minictf:basic --model sglang:x", "The model plugins are expert, hf, litellm"),
        (f"{GRPO} base --rollouts 1", "rollouts is 1"),
        ("demo --out notes.txt", "is not a folder"),
        ("demo --seed -1", "seed is -1"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_changes_nothing(line, message):
    Path("notes.txt").write_text("my notes")
    Path("used").mkdir()
    Path("used/README.md").write_text("mine")
    tracegym.Store("empty.db").close()
    Path("bench.py").write_text(
        "import tracegym\n"
        "def run(): ...\n"
        "class Half(tracegym.Benchmark):\n    def verify(self, *_): ...\n"
        "class Empty(Half):\n    def tasks(self, *_): return []\n"
        "class Bare(Half):\n    def tasks(self, *_): return [tracegym.Task(id='1')]\n"
    )
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    done = run(line)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    after = {
        path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"
    }
    assert after == before


def test_a_run_in_which_nothing_could_be_scored_exits_1():
    Path("down.py").write_text(
        "class Down:\n    name = 'down'\n"
        "    async def complete(self, request):\n        raise OSError('refused')\n"
    )
    done = run("eval --benchmark minictf:basic --model down.py:Down --tasks 2 --json")
    assert done.exit_code == 1
    assert "refused" in done.stderr
    assert [json.loads(done.stdout)[key] for key in ("tasks", "rate", "infra_errors")] == [0, None, 2]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("line", "extra"),
    [
        ("collect --benchmark minictf:basic --model expert --tasks 2", None),
        (f"{EVAL} --agent autogen", "autogen"),
        ("eval --benchmark minictf:basic --model some/model", "train"),
        ("eval --benchmark minictf:basic --model litellm:openai/x", "litellm"),
        (f"{GRPO} some/model", "train"),
        ("demo", "langchain"),
    ],
)
def test_without_the_extras_it_records_and_otherwise_names_the_one_to_install(line, extra):
    absent = [
        "torch",
        "transformers",
        "numpy",
        "openai",
        "httpx2",
        "litellm",
        "langchain",
        "autogen_agentchat",
    ]
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import tracegym.__main__"
    done = subprocess.run([sys.executable, "-c", program, *line.split()], capture_output=True, text=True)
    if extra is None:
        assert (done.returncode, len(tracegym.Store("traces.db"))) == (0, 2)
    else:
        assert done.returncode == 2
        assert f'pip install ".[{extra}]"' in done.stderr
        assert "Traceback" not in done.stderr


SUMS = """
import tracegym
print("imported")

class Sums(tracegym.Benchmark):
    def tasks(self, split, seed):
        return [tracegym.Task(id="1", prompt="2 + 2?")]
    def verify(self, task, environment, answer):
        print("verifying")
        return answer == "4"
    def expert(self, task):
        return "4"

class Broken(Sums):
    def verify(self, task, environment, answer):
        return 1 / 0
"""


def test_what_a_benchmark_prints_stays_out_of_the_json():
    Path("sums.py").write_text(SUMS)
    done = run("eval --benchmark sums.py:Sums --model expert --tasks 1 --json")
    assert json.loads(done.stdout)["solved"] == 1
    assert done.stderr.split()[:2] == ["imported", "verifying"]


def test_test_runs_stay_out_of_training_when_the_benchmark_does_not_mark_its_splits():
    Path("sums.py").write_text(SUMS)
    value("eval --benchmark sums.py:Sums --model expert --tasks 1 --store s.db")
    done = run("train sft --model base --store s.db --out out")
    assert done.exit_code == 2
    assert "1 from the test split" in done.stderr


def test_a_verifier_that_fails_on_every_answer_fails_the_run():
    Path("sums.py").write_text(SUMS)
    done = run("eval --benchmark sums.py:Broken --model expert --tasks 1 --json")
    assert (done.exit_code, json.loads(done.stdout)["verifier_errors"]) == (1, 1)
    assert "ZeroDivisionError" in done.stderr


def test_the_functions_take_the_flags_as_keywords():
    assert tracegym.evaluate("minictf:basic", "expert", tasks=1, difficulty=2).results[0].difficulty == 2
    with pytest.raises(tracegym.InputError, match="There is no option taks"):
        tracegym.evaluate("minictf:basic", "expert", taks=1)


def test_help_gives_each_commands_own_summary_and_imports_none_of_them():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tracegym", "--help"], capture_output=True, text=True
    )
    assert "pydantic" not in shown.stderr
    for name in main.list_commands(None):
        summary = main.get_command(None, name).help.splitlines()[0]
        assert f"{name} {summary}" in " ".join(shown.stdout.split())
