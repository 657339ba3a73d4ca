"""Installs the package outside the checkout, as users do."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def install(folder, source, extras, *others):
    venv.create(folder / "venv", with_pip=True)
    url = "git+" + ROOT.as_uri().replace("//", "//localhost", 1)  # older pips want a host
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
        url = next(folder.glob("*.whl")).as_uri()
    run(folder / "venv/bin/pip", "install", "--quiet", f"tracegym{extras} @ {url}", *others, cwd=folder)
    return folder / "venv/bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_base_install_records_without_torch(source, tmp_path):
    programs = install(tmp_path, source, "")
    assert "torch" not in run(programs / "pip", "list", cwd=tmp_path)
    run(programs / "tracegym", "collect", "--benchmark=minictf", "--model=expert", "--tasks=3", cwd=tmp_path)
    assert json.loads(run(programs / "tracegym", "traces", "stats", "--json", cwd=tmp_path))["scored"] == 3


@pytest.mark.parametrize(("source", "seed"), [("wheel", 0), ("git", 1)])
def test_the_installed_demo_learns(source, seed, tmp_path):
    programs = install(tmp_path, source, "[demo]", "torch==2.13.0")
    report = json.loads(run(programs / "tracegym", "demo", f"--seed={seed}", "--json", cwd=tmp_path))
    base, sft, grpo = (stage["rate"] for stage in report["stages"])
    assert base < sft < grpo
    assert grpo >= 0.8
