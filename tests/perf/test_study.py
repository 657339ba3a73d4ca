import pytest
from click.testing import CliRunner

import tracegym
from perf.machine import processor
from perf.study.__main__ import main
from perf.study.sections import MINICTF
from tests import tiny
from tests.perf.wording import published_wording, wording

pytestmark = pytest.mark.heavy

RECIPE = """\
model: base
agent: langchain
benchmark: minictf:basic,hold_out=find+unpack
max_tokens: 4
collect: {tasks: 2, difficulty: 1}
sft: {epochs: 1}
grpo:
  {steps: 1, tasks_per_step: 1, rollouts: 2, validation_tasks: 1, rewards: composite, curriculum: adaptive}
eval: {tasks: 11}
"""
BEFORE = "# Results\n\nAn opening.\n\n## CVE to CWE\n\nAnother study's.\n\n"
AFTER = "\n\n## Repeating the results\n\nA closing.\n"


@pytest.mark.filterwarnings("ignore::tracegym.TracegymWarning")
def test_the_study_trains_each_variant_once_and_replaces_only_its_section(tmp_path, monkeypatch):
    tiny.saved(tmp_path / "base")
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    (tmp_path / "page.md").write_text(f"{BEFORE}{MINICTF}\n\nStale figures.{AFTER}")
    paths = {"recipe": "recipe.yaml", "out": "runs", "page": "page.md"}
    words = [*(f"--{flag}={tmp_path / name}" for flag, name in paths.items()), "--seeds=1"]

    def page():
        CliRunner().invoke(main, words, catch_exceptions=False)
        return (tmp_path / "page.md").read_text()

    first = page()
    assert "| After GRPO | 0/11, 0.0% (0 to 26) |" in first
    assert "holds `find+unpack`, which were never trained on" in " ".join(first.split())
    assert (first.startswith(BEFORE), first.endswith(AFTER), "Stale" in first) == (True, True, False)
    assert wording(first, MINICTF) == published_wording(MINICTF)
    stages = {
        name: tracegym.Checkpoint.read(tmp_path / "runs/seed-0" / name / "checkpoint").recipe[-1]
        for name in ("recipe", "binary", "no_curriculum", "longer")
    }
    assert [len(stages[name].data["rewards"]) > 1 for name in ("recipe", "binary")] == [True, False]
    assert [stages[name].settings["curriculum"] for name in ("recipe", "no_curriculum")] == [
        "adaptive",
        "none",
    ]
    assert stages["longer"].data["trajectories"] >= 2
    assert f"| {processor()} with" in first
    monkeypatch.setattr("perf.study.arms.processor", lambda: "A processor that only reads the runs back")
    assert page() == first
