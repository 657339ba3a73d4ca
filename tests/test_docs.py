"""Runs the manual's code. The pages on recording and the store have tests of their own."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

import tracegym
from tracegym.app.cli import main

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


def training_commands():
    return [shlex.split(line)[1:] for line in blocks("docs/training.md", "bash")[0].splitlines()]


@pytest.mark.parametrize("block", blocks("docs/plugins.md", "python"))
def test_the_plugin_examples_run(block):
    exec(block, {})


def test_the_readmes_example_records_a_run(tmp_path, monkeypatch):
    from tests import tiny

    monkeypatch.chdir(tmp_path)
    tiny.saved(tmp_path / "runs/demo/checkpoint", max_position_embeddings=128)
    exec(blocks("README.md", "python")[0], {})
    [trajectory] = tracegym.Store("traces.db").trajectories()
    assert (trajectory.status, len(trajectory.steps)) == ("done", 1)


@pytest.mark.parametrize("words", training_commands())
def test_the_training_commands_parse(words):
    command, words = main, list(words)
    while isinstance(command, click.Group):
        command = command.get_command(click.Context(command), words.pop(0))
    assert command.make_context("tracegym", words).params["model"]


@pytest.mark.parametrize("line", blocks("docs/performance.md", "bash")[0].splitlines())
def test_the_benchmarks_commands_parse(line):
    from perf.run import main as benchmark

    assert any(
        benchmark.make_context("run", shlex.split(line)[2:]).params[key] for key in ("as_json", "names")
    )


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]
    links = [
        page.parent / link for page in pages for link in re.findall(r"\]\(([^):#]+)[)#]", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_training_commands_teach_the_model(tmp_path):
    for words in training_commands():
        subprocess.run([sys.executable, "-m", "tracegym", *words], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "eval.json").read_text())["rate"] >= 0.6
