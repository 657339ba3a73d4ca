"""`plugins new`, and what is done with its packages."""

import json
import runpy
import shlex
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from click.testing import CliRunner

import tracegym
from tracegym import InputError, TracegymWarning, new_plugin
from tracegym.app.cli import main
from tracegym.core.registry import KINDS, registry

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a package's own entry point visible to this process, as pip would."""

    def install(folder):
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        [(name, module)] = project["entry-points"]["tracegym"].items()
        (info := folder / f"{module}-0.1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 0.1.0\n")
        (info / "entry_points.txt").write_text(f"[tracegym]\n{name} = {module}\n")
        monkeypatch.syspath_prepend(folder.absolute())
        registry.cache_clear()
        return folder

    monkeypatch.chdir(tmp_path)
    yield install
    registry.cache_clear()
    for name in [name for name in sys.modules if name.startswith("tracegym_my_")]:
        del sys.modules[name]


def command(*words, code=0):
    result = CliRunner().invoke(main, list(words))
    assert result.exit_code == code, result.output
    return result


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_listed_passes_its_test_and_works(kind, install):
    name = f"my-{kind}"
    folder = install(Path(json.loads(command("plugins", "new", kind, name, "--json").stdout)["path"]))
    assert (kind, name) in [(each["kind"], each["name"]) for each in tracegym.list_plugins()]
    runpy.run_path(str(folder / f"tests/test_my_{kind}.py"))[f"test_the_{kind}_conforms"]()
    if kind in ("format", "trainer"):
        tracegym.collect("minictf", "expert", tasks=2, store="traces.db")
    if kind in ("reward", "trainer"):
        from tests import tiny

        model = tiny.saved("tiny")
    if kind == "trainer":
        checkpoint = tracegym.train_sft(model, store="traces.db", out="out", trainer=name, epochs=1)
        assert checkpoint.recipe[0].name == name
        return
    use = shlex.split((folder / "README.md").read_text().splitlines()[-2].replace("MODEL", "tiny"))
    small = ["--steps=1", "--tasks-per-step=1", "--rollouts=2", "--max-tokens=4"] * (kind == "reward")
    output = command(*use[1:], *small, *["--json"] * (kind != "format")).stdout
    if "expert" in use:
        assert json.loads(output)["rate"] == 1
    if kind == "format":
        Path("runs.jsonl").write_text(output)
        command("traces", "import", "runs.jsonl", "--store", "again.db")
        assert json.loads(command("traces", "stats", "--store=again.db", "--json").stdout)["scored"] == 2


def test_the_manuals_commands_run(install):
    block = (ROOT / "docs/plugins.md").read_text().split("```bash\n")[1].partition("```")[0]
    for program, *words in map(str.split, block.replace("log-hunt", "my-hunt").splitlines()):
        if program == "pip":  # the slow test runs pip itself
            install(Path(words[-1]))
        else:
            command(*words, *["--tasks=3"] * ("new" not in words))
    assert len(list(tracegym.Store("traces.db").trajectories())) == 3


def test_the_scaffolded_adapter_records_its_framework(install):
    from tests.scripted import ScriptedModel, say

    install(new_plugin("adapter", "my-loop"))
    from tracegym_my_loop.adapter import Agent

    agent = tracegym.record(Agent(ScriptedModel(lambda _: say("hello")), {}, "Greet."), store="traces.db")
    tracegym.core.system.threads.wait(agent.ask("Hi."))
    assert [run.answer for run in tracegym.Store("traces.db").trajectories()] == ["hello"]


@pytest.mark.parametrize("fault", ["import not_there", "raise SystemExit(3)", "tracegym.Store('')", "def ("])
def test_a_plugin_that_fails_at_import_is_named_and_the_rest_work(fault, install):
    hooks = install(new_plugin("reward", "my-bad")) / "tracegym_my_bad/__init__.py"
    hooks.write_text(f"{hooks.read_text()}\n{fault}\n")
    with pytest.warns(TracegymWarning, match="my-bad of tracegym-my-bad failed to load"):
        listed = tracegym.list_plugins()
    assert list(listed[-1].values())[:3] == ["broken", "my-bad", "tracegym-my-bad"]
    assert "FAILED   loads" in command("plugins", "check", "my-bad", code=1).stdout
    assert tracegym.evaluate("minictf", "expert", tasks=1).solved == 1


def test_a_plugin_that_fails_when_first_used_fails_its_check(install):
    (install(new_plugin("reward", "my-late")) / "tracegym_my_late/reward.py").write_text("import not_there")
    assert "No module named 'not_there'" in command("plugins", "check", "my-late", code=1).stdout


@pytest.mark.parametrize(
    "name", ["", "Log Hunt", "../up", "a/b", "1st", "é", "a--b", "x" * 41, 'a"b', "ab\n"]
)
def test_a_bad_name_is_refused(name, install):
    assert "cannot be a plugin's name" in command("plugins", "new", "benchmark", name, code=2).stderr
    assert list(Path().iterdir()) == []


def test_a_name_that_is_taken_is_refused(install):
    install(new_plugin("reward", "my-own"))
    for name, why in (
        ("minictf", "a benchmark of tracegym"),
        ("my_own", "installed"),
        ("composite", "meaning"),
    ):
        with pytest.raises(InputError, match=why):
            new_plugin("reward", name, out="other")


def test_nothing_is_overwritten(install):
    Path("mine").mkdir()
    Path("mine/README.md").write_text("Mine.")
    for out in ("mine", "mine/README.md"):
        command("plugins", "new", "reward", "my-own", "--out", out, code=2)
    assert [(path.name, path.read_text()) for path in Path("mine").iterdir()] == [("README.md", "Mine.")]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_scaffolded_benchmark_installs_into_a_clean_environment_passes_and_trains(tmp_path):
    from tracegym.testing.tiny import save_tiny_model

    def run(program, *words):
        line = [tmp_path / "venv/bin" / program, *words]
        return subprocess.run(line, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    venv.create(tmp_path / "venv", with_pip=True)
    run("pip", "install", "--quiet", ROOT)
    run("tracegym", "plugins", "new", "benchmark", "log-hunt")
    run("pip", "install", "--quiet", "./log-hunt")
    assert not {"torch", "pytest"} & set(run("pip", "list").split())
    assert "log-hunt" in [each["name"] for each in json.loads(run("tracegym", "plugins", "list", "--json"))]
    checks = json.loads(run("tracegym", "plugins", "check", "log-hunt", "--json"))["checks"]
    assert [each["status"] for each in checks] == ["passed"] * 12
    collected = run("tracegym", "collect", "--benchmark=log-hunt", "--model=expert", "--tasks=16", "--json")
    assert json.loads(collected)["solved"] == 16

    # Only now does it see torch and pytest: those of this environment, which spares gigabytes.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "heavy.pth").write_text("\n".join(site.getsitepackages()))
    assert str(packages) in run("python", "-c", "import tracegym; print(tracegym.__file__)")
    assert "1 passed" in run("python", "-m", "pytest", "log-hunt")
    model = save_tiny_model(tmp_path / "tiny")
    options = ["--store=traces.db", "--out=out", "--lora-rank=0", "--learning-rate=1e-2", "--epochs=4"]
    run("tracegym", "train", "sft", f"--model={model}", *options)
    [stage] = tracegym.Checkpoint.read(tmp_path / "out").recipe
    print("loss", stage.history[0]["loss"], stage.history[-1]["loss"])
    assert stage.data["trajectories"] == 16
    assert stage.history[-1]["loss"] < 0.75 * stage.history[0]["loss"]
