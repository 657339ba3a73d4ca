"""report.html, opened as a file in Chromium."""

import json
import shlex
import shutil

import pytest

import tracegym
from tests.app.viewer.pages import MARKUP, assert_fits, assert_markup_is_text, watched
from tracegym.app.report import write_html
from tracegym.core.overlap import Overlap
from tracegym.pipeline.recipe.report import Report
from tracegym.pipeline.recipe.settings import read_recipe

pytestmark = pytest.mark.heavy

RECIPE = {"model": "m", "benchmark": "b"}


def report_in(folder):
    return Report(**json.loads((folder / "report.json").read_text()) | {"folder": str(folder)})


def test_the_command_says_where_to_look(finished):
    folder, printed = finished
    assert str(folder / "report.html") in printed
    assert ["tracegym", "view", "--store", str(folder / "traces.db")] in map(
        shlex.split, printed.splitlines()[-4:]
    )


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 375)])
def test_the_report_stands_alone_with_result_intervals_curves_and_recipe(
    browser, finished, tmp_path, scheme, width
):
    folder, sent = finished[0], shutil.copy(finished[0] / "report.html", tmp_path / "sent.html")
    base, sft, grpo = report_in(folder).stages
    with watched(browser, color_scheme=scheme, viewport={"width": width, "height": 800}) as page:
        requests = []
        page.on("request", lambda each: requests.append(each.url))
        page.goto(sent.as_uri())
        page.wait_for_function("document.querySelectorAll('.plot .scatterlayer .trace').length > 10")
        assert requests == [sent.as_uri()]
        assert page.locator("h1").inner_text() == (
            f"The trained model solves {grpo.rate:.1%} of 3 test tasks, up from {base.rate:.1%}."
        )
        assert "could be luck" in page.locator(".lead").inner_text()
        rates, changes = (each.inner_text() for each in page.locator("main > .card table").all())
        assert all("{:.1%} to {:.1%}".format(*stage.ci95) in rates for stage in (base, sft, grpo))
        assert f"p = {grpo.p_value:.2g}" in changes
        history = tracegym.Store(folder / "traces.db").metrics()["sft"].values()
        assert page.locator(".plot").first.evaluate("plot => plot.data[0].y") == [
            each["loss"] for each in history
        ]

        for kind, text in ("user", "Toss."), ("tool", "ok"):
            assert page.locator(f"[data-kind={kind}] .text").last.inner_text() == f"{text} {MARKUP}"
        assert f"200 {MARKUP} is the first task" in page.locator("main").inner_text()
        assert_markup_is_text(page)
        assert_fits(page)

        # Paths are shortened, so it is the same recipe beside the same files.
        (again := folder.parent / "again.yaml").write_text(page.locator("#recipe").text_content())
        assert read_recipe(again)[0] == read_recipe(folder.parent / "recipe.yaml")[0]
        assert page.locator("#command").inner_text() == "tracegym run recipe.yaml --seed 0"
        assert f"torch {grpo.provenance.versions['torch']}" in page.locator("dl").inner_text()


def test_a_reviewer_overlap_and_warnings_are_marked(page, folder):
    report = report_in(folder)
    seen = [each.task for each in report.stages[2].results[:2]]
    helped = {"settings": {"reviewer": MARKUP}, "overlap": Overlap(tasks=seen, stages=["sft"])}
    stages = [*report.stages[:2], report.stages[2].model_copy(update=helped)]
    write_html(report.model_copy(update={"stages": stages, "warnings": ["Too \x1b hot."]}), RECIPE, "", "b")
    page.goto((folder / "report.html").as_uri())
    assert page.locator("main > .notice").all_inner_texts() == [
        "Before training. In 3 of 3 attempts a reply was cut off at 60 tokens, which fails.",
        f"After GRPO. The model had help: {MARKUP} revised its system prompt between steps.",
        "After GRPO. 2 of the tasks are in the model's training data, so its rate may be too high.",
        r"Warning. Too \x1b hot.",
    ]
    assert page.locator("th .badge").all_inner_texts() == [
        "replies cut off",
        "had a reviewer",
        "training overlap",
    ]
    assert_markup_is_text(page)


def test_the_report_holds_no_secret(folder, monkeypatch):
    secrets = [
        "sk-proj-" + "a1B2" * 10,
        "hunter2hunter2",
        "s3cr3t-pw",
        "plainwordsonly",
        "ACME-4711",
        "window.ran",
    ]
    monkeypatch.setenv("TEACHER_API_KEY", secrets[3])
    recipe = RECIPE | {
        "agent": f"cmd:node agent.mjs --api-key {secrets[1]} {secrets[3]}",
        "vllm": f"http://me:{secrets[2]}@127.0.0.1:8000",
        "collect": {"system_prompt": f"Use {secrets[0]}.", "redact_pattern": [r"ACME-\d+", r"window\.ran"]},
    }
    report = report_in(folder).model_copy(update={"warnings": [f"Refused {each}" for each in secrets]})
    write_html(report, recipe, "tracegym run recipe.yaml", "b")
    text = (folder / "report.html").read_text().partition('<script type="application/json"')[0]
    assert [each for each in secrets if each in text] == []
    assert text.count("Refused") == len(secrets) and "cmd:node …" in text and "agent.mjs" not in text


def test_a_report_that_cannot_be_written_is_a_warning(folder):
    (folder / "traces.db").unlink()
    with pytest.warns(tracegym.TracegymWarning, match=r"report\.html was not written: There is no store"):
        write_html(report_in(folder), RECIPE, "", "b")
