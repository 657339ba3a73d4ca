import pytest
from click.testing import CliRunner

from perf.outside import methods
from perf.outside.__main__ import main
from perf.outside.babyai import Seed, logs_in
from perf.study.sections import BABYAI
from tests import tiny
from tests.perf.wording import published_wording, wording
from tests.plugins.benchmarks.test_babyai import write_log

pytestmark = pytest.mark.heavy

RECIPE = """\
model: base
benchmark: babyai
max_tokens: 2
collect: {tasks: 2}
sft: {epochs: 1}
grpo: off
"""
KEPT = "## CVE to CWE\n\nFigures from runs that are elsewhere.\n\n## minictf\n\nAnother study's."


@pytest.mark.filterwarnings("ignore::tracegym.TracegymWarning")
def test_the_study_pairs_each_seed_with_the_logs_and_keeps_sections_that_it_did_not_run(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(Seed, "_replay", lambda _: 0)  # it needs BALROG's checkout
    monkeypatch.setattr(methods, "TRACES", 2)
    monkeypatch.setitem(methods.DAGGER, "tasks_per_step", 1)
    tiny.saved(tmp_path / "base")
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    (tmp_path / "page.md").write_text(KEPT)
    for seed, folder in enumerate(logs_in(tmp_path).values()):
        write_log(folder, "goto", seed)
        write_log(folder, "putnext", seed, progression=0)
    paths = {"recipe": "recipe.yaml", "out": "runs", "page": "page.md"}
    flags = [*(f"--{flag}={tmp_path / name}" for flag, name in paths.items()), "--budget=300", "--tasks=2"]

    def pages(*only):
        words = [str(tmp_path), *flags, *(f"--only={each}" for each in only)]
        assert CliRunner().invoke(main, words, catch_exceptions=False).exit_code == 0
        return (tmp_path / "runs/results.md").read_text(), (tmp_path / "page.md").read_text()

    partial, page = pages("seed-0", *methods.NAMES)
    assert "| All tasks | 0/10, 0.0% (0 to 28) |" in partial
    assert "| Grok 4 | 1/2 | 0/1 | 0: -50.0 (" in partial
    assert set(published_wording(BABYAI)) <= set(wording(partial, BABYAI))
    assert "50%" in (tmp_path / "runs/images/babyai.svg").read_text()
    assert (KEPT in page, "## BabyAI-Text" in page, "| Corrections |" in page) == (True, False, True)
    assert pages("seed-0", "grpo") == (partial, page)
