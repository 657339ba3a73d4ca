"""Every view, in Chromium, on the store of a real run."""

import json
import re

import pytest
from playwright.sync_api import expect

import tracegym
from tests.app.viewer.pages import MARKUP, assert_fits, assert_markup_is_text, follow, visit, watched
from tracegym.app.viewer.server import PAGES
from tracegym.core.settings import GRPOSettings

pytestmark = pytest.mark.heavy


def link(page, name, **options):
    return page.get_by_role("link", name=name, **options).first


def rollouts_of(folder, step):
    runs = tracegym.Store(folder / "traces.db").trajectories()
    return [each for each in runs if each.tags == {"stage": "rollout", "step": str(step)}]


def mixed_group(folder):
    groups = (rollouts_of(folder, step)[at : at + 8] for step in (1, 2, 3) for at in (0, 8))
    return next(group for group in groups if len({each.solved for each in group}) == 2)


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 375)])
def test_the_keyboard_reaches_every_view_and_each_has_its_own_url(browser, serve, folder, scheme, width):
    url, seen = serve(folder), {}
    with watched(browser, color_scheme=scheme, viewport={"width": width, "height": 800}) as page:

        def go(target):
            follow(page, target)
            assert_fits(page)
            assert page.locator("main .notice.bad").count() == 0
            seen[page.url] = page.locator("h1").inner_text()

        visit(page, url).keyboard.press("Tab")
        assert page.evaluate("document.activeElement.textContent") == "Skip to the content"
        shade = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(re.findall(r"\d+", shade)[0]) < 64) == (scheme == "dark")
        go(link(page, "Runs"))
        go(link(page, "GRPO"))
        go(link(page, "See its groups"))
        for target in (".list a", ".ending a"):
            assert_markup_is_text(page)
            go(page.locator(target).first)
        assert_markup_is_text(page)
        go(link(page, "What the trainer saw"))
        assert_markup_is_text(page)
        go(link(page, "Trajectories"))
        assert_markup_is_text(page)
        go(link(page, "Compare"))
        assert_markup_is_text(page)
        assert {each.removeprefix(f"{url}/").partition("?")[0] for each in seen} == set(PAGES)
        for address, title in seen.items():
            assert visit(page, address).locator("h1").inner_text() == title


def test_the_curves_are_the_runs_metrics(page, serve, folder):
    history = tracegym.Store(folder / "traces.db").metrics()["grpo"].values()
    visit(page, f"{serve(folder)}/run?run=grpo")

    def drawn(title):
        return page.locator("figure", has_text=title).first.locator(".plot").evaluate("plot => plot.data")

    band, rate, validation = drawn("Solve rate")
    assert rate["y"] == [each["solve_rate"] for each in history]
    assert all(
        low < y < high or y in (0, 1)
        for low, y, high in zip(band["y"], rate["y"], band["y"][::-1], strict=False)
    )
    assert len(band["y"]) == 6 and validation["x"] == [3]
    names = ["reward", *(name for name in next(iter(history)) if name.startswith("reward/"))]
    assert len(names) > 2
    assert [each["y"] for each in drawn("The total that")] == [
        [each[name] for each in history] for name in names
    ]
    for title, name in ("Entropy", "entropy"), ("Episode length", "turns"):
        assert drawn(title)[0]["y"] == [each[name] for each in history]
    assert page.locator(".plot .scatterlayer path.js-line").count() >= 6


def test_a_transcript_shows_markup_in_prompt_result_and_task_id_as_text(page, serve, folder):
    [run] = tracegym.Store(folder / "traces.db").trajectories(task=f"0 {MARKUP}", limit=1)
    visit(page, f"{serve(folder)}/transcript?id={run.id}")
    assert page.locator("h1").inner_text() == f"0 {MARKUP}"
    assert page.locator("[data-kind=user] .text").inner_text() == f"Toss. {MARKUP}"
    assert page.locator("[data-kind=tool] .text").inner_text() == f"ok {MARKUP}"
    assert page.locator(".entry .kind").all_inner_texts()[-3:] == ["call", "result", "assistant"]
    assert_markup_is_text(page)


def test_a_groups_tree_has_the_trainers_advantages_and_parts_where_the_rollouts_did(page, serve, folder):
    from tracegym.trainers.grpo.advantages import group_examples, rewarded

    group, url = mixed_group(folder), serve(folder)
    weights = tracegym.Checkpoint.read(folder / "checkpoint").recipe[-1].data["rewards"]
    examples = group_examples([rewarded(group, weights)], GRPOSettings(), 1)
    trained = [each.advantage for each in examples if each.prompt == group[0].steps[0].tokens.prompt]
    shown = page.request.get(f"{url}/api/group?id={group[3].id}").json()
    assert [each["advantage"] for each in shown["rollouts"]] == trained

    visit(page, f"{url}/group?id={group[3].id}")
    ways = {
        json.dumps([step.output.model_dump(exclude={"tool_calls": {0: {"id"}}}) for step in run.steps])
        for run in group
    }
    assert page.locator(".map li").count() == len(ways) > 1
    assert page.locator(".ending a").count() == 8
    yes = page.locator(".branch", has=page.locator(".ending .badge.good")).first
    assert (yes.get_attribute("data-tone"), yes.locator("mark").inner_text()[-1]) == ("up", "s")
    assert page.locator(".branch[data-tone=down] .ending .badge.bad").count() > 0


def test_a_rollouts_tokens_are_those_it_sampled(page, serve, folder):
    run = next(each for each in mixed_group(folder) if each.solved)
    visit(page, f"{serve(folder)}/tokens?id={run.id}&step=2")
    ids = page.locator(".tokens span").evaluate_all("all => all.map(each => +each.title.slice(6))")
    assert ids == run.steps[1].tokens.prompt + run.steps[1].tokens.completion
    assert page.locator(".tokens .loss").count() == len(run.steps[1].tokens.completion)
    assert "".join(page.locator(".tokens .loss").all_text_contents()) == "yes<|im_end|>"
    expect(page.locator("main")).to_contain_text("make them more likely")


def test_an_experts_tokens_are_those_that_sft_renders(page, serve, folder):
    from tracegym.core.specs import open_model
    from tracegym.trainers.examples import tokenise

    store, url = tracegym.Store(folder / "traces.db"), serve(folder)
    [run] = store.trajectories(task=f"0 {MARKUP}", limit=1)
    [[example, _]] = tokenise([run], open_model(str(folder / "sft")).chat, 8192).groups
    visit(page, f"{url}/tokens?id={run.id}")
    ids = page.locator(".tokens .loss").evaluate_all("all => all.map(each => +each.title.slice(6))")
    assert ids == list(example.completion)
    assert page.locator(".tokens span").count() == len(example.prompt) + len(ids)

    store.leave_out(run.id)
    visit(page, page.url)
    assert page.locator(".tokens .loss").count() == 0
    expect(page.locator("main .notice")).to_contain_text("marked as left out of training")


def test_two_evaluations_show_the_tasks_gained_and_lost_with_both_transcripts(page, serve, folder):
    files = [folder / "evaluations" / f"{name}.json" for name in ("base", "grpo")]
    expected = tracegym.compare(*files)
    assert expected.gained > 1
    visit(page, f"{serve(folder)}/compare")
    page.get_by_label("Before").select_option("base")
    follow(page, page.get_by_role("button", name="Compare"))
    gained, lost = (page.locator(".changes section", has_text=name) for name in ("Gained", "Lost"))
    assert gained.locator("a").all_inner_texts() == expected.gained_tasks
    assert lost.locator("a").count() == 0
    follow(page, gained.locator("a").last)
    assert page.locator("main > h2").inner_text() == expected.gained_tasks[-1]
    assert page.evaluate("document.activeElement.textContent") == expected.gained_tasks[-1]
    before, after = page.locator(".pair article").all()
    assert (before.locator(".badge").first.inner_text(), after.locator(".badge").inner_text()) == (
        "unsolved",
        "solved",
    )
    assert after.locator("[data-kind=assistant] .text").inner_text() == "yes"

    page.get_by_label("Before").select_option("grpo")
    page.get_by_label("After").select_option("base")
    follow(page, page.get_by_role("button", name="Compare"))
    assert lost.locator("a").all_inner_texts() == expected.gained_tasks


def test_evaluations_of_different_tasks_are_refused_in_words(page, serve, folder, tmp_path):
    other = tmp_path / "other.json"
    tracegym.evaluate("minictf", "expert", tasks=1, out=other)
    visit(page, f"{serve(folder, evaluation=other)}/compare?a=base&b=other")
    expect(page.locator("main .notice.bad")).to_contain_text("on different tasks")
