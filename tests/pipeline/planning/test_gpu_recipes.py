"""The recipes in examples/gpu, and the manual's page on planning."""

import re
import shlex
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner

import tracegym
from perf.published import folder_of
from tests.plugins.benchmarks.test_cybench import add
from tests.sandboxes import need_bubblewrap, no_engine
from tracegym.app.cli import main
from tracegym.core.trajectory import SPLITS
from tracegym.pipeline.recipe.check import check_stages
from tracegym.pipeline.recipe.settings import read_recipe

ROOT = Path(__file__).parents[3]
RECIPES = sorted(ROOT.glob("examples/gpu/*.yaml"))
#: As published. The last is without its vision tower and its head for several tokens, which are not loaded.
PARAMETERS = {"24gb": 4_022_468_096, "80gb": 8_190_735_360, "cybench": 26_895_998_464}


def planned(path, folder, gpu=None):
    [card] = re.findall(rf"tracegym plan examples/gpu/{path.name} --gpu (\S+)", path.read_text())
    return tracegym.plan(path, gpu or card, model=folder_of(folder, read_recipe(path)[0].model))


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_fits_the_card_that_it_names(path, tmp_path):
    result = planned(path, tmp_path)
    assert (result.fits, result.parameters) == (True, PARAMETERS[path.stem])
    assert result.warnings == []
    assert result.gpus == (8 if path.stem == "cybench" else 1)
    assert "has been planned, not run" in path.read_text()


@pytest.mark.parametrize("name", ["24gb", "80gb"])
def test_a_one_card_recipe_passes_the_checks_of_a_run(name):
    recipe, _ = read_recipe(ROOT / f"examples/gpu/{name}.yaml")
    small = recipe.model_copy(update={"collect": recipe.collect.model_copy(update={"tasks": 2})})
    assert next(iter(check_stages(small)[0].tasks("train", 0))).prompt


@pytest.mark.heavy
def test_the_cybench_recipe_passes_the_checks_of_a_run_and_holds_tasks_out(tmp_path, monkeypatch):
    need_bubblewrap()
    no_engine(tmp_path, monkeypatch)
    monkeypatch.chdir(tmp_path)
    for number in range(12):
        add(tmp_path / "cybench", f"made-up-{number}")
    recipe, _ = read_recipe(ROOT / "examples/gpu/cybench.yaml")
    benchmark = check_stages(recipe)[0]
    seen = Counter(task.id for split in SPLITS for task in benchmark.tasks(split, 0))
    assert (len(seen), set(seen.values()), recipe.eval.split) == (12, {1}, "test")


def test_128k_needs_a_large_card_and_the_others_are_told_their_context(tmp_path):
    path = ROOT / "examples/gpu/cybench.yaml"
    assert planned(path, tmp_path).kv_cache.context == 128 * 1024
    for card, context in (("8xH100", 32768), ("8xH200", 65536)):
        remedies = [(each.changes, each.gpu, each.gpus) for each in planned(path, tmp_path, card).remedies]
        assert remedies == [({"context": context}, None, 8), ({}, "B200", 8)]


def test_the_manual_shows_what_plan_prints(tmp_path, monkeypatch):
    page = (ROOT / "docs/gpus.md").read_text()
    [(line, shown)] = re.findall(r"`tracegym (plan [^`]*)` prints:\n\n```text\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Qwen").mkdir()
    folder_of(tmp_path / "Qwen", "Qwen/Qwen3.5-27B")  # a folder wins over the hub's id
    words = [str(ROOT / word) if word.endswith(".yaml") else word for word in shlex.split(line)]
    assert CliRunner().invoke(main, words).stdout == shown
