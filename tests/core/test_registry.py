import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tracegym import InputError, Lazy, hookimpl
from tracegym.core.registry import Registry, registry

PLUGIN = """
import tracegym

class Sums(tracegym.Benchmark):
    def tasks(self, split, seed):
        yield tracegym.Task(id="1", prompt="2 + 2?")
    def verify(self, task, environment, answer):
        return answer == "4"

class Always:
    name = "always"
    def __init__(self, text):
        self.text = text
    async def complete(self, request):
        return tracegym.Step.answering(request, tracegym.Message(role="assistant", content=self.text))

@tracegym.hookimpl
def tracegym_benchmarks():
    return {"sums": Sums}

@tracegym.hookimpl
def tracegym_models():
    return {"always": Always}

@tracegym.hookimpl
def tracegym_step(step):
    open("heard.txt", "w").write(step.output.content)
"""


def install(folder, name, source):
    (folder / f"{name}.py").write_text(source)
    info = folder / f"{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[tracegym]\n{name} = {name}\n")


def offering(hook="tracegym_rewards", **offers):
    return SimpleNamespace(**{hook: hookimpl(lambda: offers)})


def test_an_outside_package_is_found_and_a_broken_one_is_named_while_the_rest_work(tmp_path):
    install(tmp_path, "sums_plugin", PLUGIN)
    install(tmp_path, "broken_plugin", "import not_there")
    command = [sys.executable, "-m", "tracegym", "eval", "--benchmark=sums", "--model=always:4", "--json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["solved"] == 1
    assert "broken_plugin failed to load: ModuleNotFoundError" in done.stderr
    assert (tmp_path / "heard.txt").read_text() == "4"


def test_built_ins_come_from_entry_points_alone():
    assert registry().entries("benchmark")["minictf"].package == "tracegym"
    assert Registry().entries("benchmark") == {}


def test_two_plugins_with_one_name_are_an_error_naming_both():
    plugins = Registry()
    plugins.register(offering(speed=min), "first")
    with pytest.raises(InputError, match="Both first and second offer a reward named 'speed'"):
        plugins.register(offering(speed=max), "second")
    assert plugins.load("reward", "speed") is min


def test_a_misspelt_hook_is_an_error_naming_the_package():
    with pytest.raises(InputError, match=r"typo implements an unknown hook.*Did you mean tracegym_rewards\?"):
        Registry().register(offering("tracegym_reward"), "typo")


def test_a_lazy_plugin_is_imported_on_use_and_names_its_extra():
    plugins = Registry()
    plugins.register(offering(heavy=Lazy("not_installed:reward", extra="gpu")), "pack")
    with pytest.raises(InputError, match=r"needs the 'gpu' extra.*\[gpu\]"):
        plugins.load("reward", "heavy")


def test_a_file_or_module_stands_wherever_a_name_does(tmp_path):
    (tmp_path / "my rewards.py").write_text("def half(*_):\n    return 0.5\n")
    assert Registry().load("reward", f"{tmp_path}/my rewards.py:half")() == 0.5
    assert Registry().load("reward", "os.path:join") is os.path.join


def test_importing_the_package_and_listing_plugins_loads_nothing_heavy():
    program = "import sys, tracegym; tracegym.list_plugins(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert not {"torch", "langchain", "strands", "litellm", "bashkit"} & set(loaded.split())
