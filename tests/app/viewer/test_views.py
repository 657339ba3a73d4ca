"""Every view, in Chromium, on the store of a real run."""

import json
import re
import sqlite3
from contextlib import closing
from statistics import fmean, stdev

import pytest
from playwright.sync_api import expect

import tracegym
from tests.app.viewer.pages import MARKUP, assert_fits, assert_markup_is_text, follow, ready, visit, watched
from tests.scripted import say
from tests.stores import in_split, recording, store_of
from tracegym import Message
from tracegym.app.viewer.server import PAGES
from tracegym.core.settings import GRPOSettings
from tracegym.core.trajectory import Tokens
from tracegym.recorders.sqlite import trainings

pytestmark = pytest.mark.heavy


def link(page, name, **options):
    return page.get_by_role("link", name=name, **options).first


def rollouts_of(folder, step, name="traces.db"):
    runs = tracegym.Store(folder / name).trajectories()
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
        go(link(page, "Traffic"))
        go(link(page, "Disagreements"))
        assert {each.removeprefix(f"{url}/").partition("?")[0] for each in seen} == set(PAGES)
        for address, title in seen.items():
            assert visit(page, address).locator("h1").inner_text() == title


def test_the_curves_are_the_runs_metrics(page, serve, folder):
    history = tracegym.Store(folder / "traces.db").metrics()["grpo"].values()
    visit(page, f"{serve(folder)}/run?run=grpo")

    def drawn(title):
        """What hovering over each step says of each line."""
        hints = page.locator("figure", has_text=title).first.locator(".hints title").all_text_contents()
        return [dict(line.split(": ") for line in each.splitlines()[1:]) for each in hints]

    for said, metrics in zip(drawn("Solve rate"), history, strict=True):
        rate, low, high = (float(each) / 100 for each in re.findall(r"([\d.]+)%", said["practice"]))
        assert low <= rate == pytest.approx(metrics["solve_rate"], abs=1e-3) and low < high >= rate
    assert ["validation" in each for each in drawn("Solve rate")] == [False, False, True]
    parts = {name.removeprefix("reward/"): name for name in next(iter(history)) if name.startswith("reward/")}
    assert len(parts) > 1
    for title, names in (
        ("The total that", {"total": "reward", **parts}),
        ("Entropy", {"entropy": "entropy"}),
        ("Episode length", {"episode length": "turns"}),
    ):
        for said, metrics in zip(drawn(title), history, strict=True):
            expected = {name: metrics[metric] for name, metric in names.items()}
            assert {name: float(value) for name, value in said.items()} == pytest.approx(expected, rel=0.01)
    expect(page.locator("figure", has_text="Entropy")).to_contain_text("as it should when tasks get solved")


def test_a_point_on_a_curve_opens_its_steps_groups(page, serve, folder):
    url = serve(folder)
    for path in "run?run=grpo", "":
        box = visit(page, f"{url}/{path}").locator(".plot .s0 circle").nth(1)
        box.scroll_into_view_if_needed()
        place = box.bounding_box()
        with page.expect_navigation():
            page.mouse.click(place["x"], place["y"])
        expect(ready(page).locator("th").first).to_have_text("Task at training step 2")
        shown = {each.task.id for each in rollouts_of(folder, 2)}
        assert set(page.locator(".list a").all_inner_texts()) == shown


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


def with_forks(tmp_path, *, keeping_ids=True):
    from tracegym.trainers.grpo.advantages import rewarded, scored_group

    settings, store = GRPOSettings(advantages="tree", scale_rewards=False), tracegym.Store(tmp_path / "t.db")

    def rollout(at, reward, looked_up):
        score = tracegym.Score(outcome=reward, components={"binary": reward})
        about = {"task": tracegym.Task(id="a", prompt="Alert"), "tags": {"stage": "rollout", "step": "1"}}
        run = recording(looked_up, at, answer=f"Answer {at}", score=score, **about)
        sampled = [([1], [looked_up]), ([1, looked_up, 3], [4, 5 + at, 9])]
        steps = [
            step.model_copy(update={"tokens": Tokens(prompt=prompt, completion=reply)})
            for step, (prompt, reply) in zip(run.steps, sampled, strict=True)
        ]
        return run.model_copy(update={"steps": steps})

    runs = [rollout(0, 1, 1), rollout(1, 0.8, 1), rollout(2, 0, 2)]
    with trainings.recorded(store, "grpo", "m", tmp_path / "out", settings, {"binary": 1}) as keep:
        store_of(store.path, runs if keeping_ids else [without_ids(run) for run in runs])
        keep.groups(1, [scored_group(rewarded(runs, {"binary": 1}), settings, runs)])
        keep("grpo", 1, {"solve_rate": 0.5})
    return store


def without_ids(run):
    return run.model_copy(update={"steps": [step.model_copy(update={"tokens": None}) for step in run.steps]})


def test_forks_are_not_placed_in_a_reply_whose_ids_were_redacted(page, serve, tmp_path):
    visit(page, f"{serve(with_forks(tmp_path, keeping_ids=False))}/tokens?id=run-1-1&step=2")
    expect(page.locator("main")).to_contain_text("single tokens of this reply, whose ids were not kept")


def test_tree_advantages_show_at_the_forks(page, serve, tmp_path):
    url = serve(with_forks(tmp_path))
    visit(page, f"{url}/tokens?id=run-1-1&step=2")
    assert page.locator(".tokens .loss").evaluate_all("all => all.map(each => each.title)") == ["token 6"]
    expect(page.locator("main")).to_contain_text(re.compile("at token 6, whose advantage is .0.10, .* less"))
    visit(page, f"{url}/tokens?id=run-2-2&step=2")
    assert page.locator(".tokens .loss").count() == 0
    expect(page.locator("main")).to_contain_text("parts from no rollouts here")

    visit(page, f"{url}/group?id=run-1-1")  # the second did better than the group, and worse than its twin
    tones = {
        each.locator("a").inner_text(): each.get_attribute("data-tone")
        for each in page.locator(".map li").all()
    }
    assert tones == {"Rollout 1": "up", "Rollout 2": "down", "Rollout 3": "down"}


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


def test_a_deleted_rollout_changes_no_advantage_and_the_page_shows_their_arithmetic(page, serve, folder):
    group, url = mixed_group(folder), serve(folder)
    weights = tracegym.Checkpoint.read(folder / "checkpoint").recipe[-1].data["rewards"]
    rewards = [sum(weight * run.score.components[name] for name, weight in weights.items()) for run in group]
    mean, deviation = fmean(rewards), stdev(rewards)
    tracegym.Store(folder / "traces.db").delete(group[0].id)
    assert group[0].id.encode() not in (folder / "traces.db").read_bytes()

    table = visit(page, f"{url}/group?id={group[3].id}").locator(".arithmetic")
    shown = [float(each.replace("\N{MINUS SIGN}", "-")) for each in table.locator("td b").all_inner_texts()]
    assert shown == pytest.approx([(each - mean) / (deviation + 1e-4) for each in rewards], abs=1e-3)
    expect(table.locator("tbody tr").first).to_contain_text("deleted")
    expect(table).to_contain_text(f"The mean is {mean:.4g}, and the deviation {deviation:.4g}. These are the")
    expect(table).to_contain_text("(reward \N{MINUS SIGN} mean) / (deviation + 0.0001)")
    assert table.locator("th").all_inner_texts() == ["Rollout", *weights, "Reward", "Advantage"]
    for name, weight in weights.items():
        expect(table).to_contain_text(f"{weight:g} \N{MULTIPLICATION SIGN} {name}")


def test_advantages_that_were_not_stored_are_computed_again_only_from_a_whole_group(page, serve, folder):
    group, url = mixed_group(folder), serve(folder)
    stored = visit(page, f"{url}/group?id={group[3].id}").locator(".arithmetic td b").all_inner_texts()
    with closing(sqlite3.connect(folder / "traces.db")) as connection, connection:
        connection.execute("DELETE FROM groups")
    expect(visit(page, page.url).locator(".arithmetic")).to_contain_text("computed again")
    assert page.locator(".arithmetic td b").all_inner_texts() == stored
    tracegym.Store(folder / "traces.db").delete(group[0].id)
    expect(visit(page, page.url).locator("main .notice")).to_contain_text(
        "a rollout that they depend on is gone"
    )
    assert page.locator(".arithmetic, .map b").count() == 0


def test_the_first_page_keeps_its_evaluations_and_says_what_weakens_them(page, serve, folder):
    files = (folder / "evaluations").glob("*.json")
    ids = [each["trajectory"] for file in files for each in json.loads(file.read_text())["results"]]
    tracegym.Store(folder / "traces.db").delete(*ids)
    rows = visit(page, serve(folder)).locator(".rates tbody tr")
    expect(rows.locator(".name b")).to_have_text(["base", "sft", "grpo"])
    page.set_viewport_size({"width": 390, "height": 800})
    expect(rows.first.get_by_text("In 3 of 3 attempts a reply was cut off")).to_be_visible()
    expect(follow(page, link(page, "Compare two")).locator(".pair")).to_contain_text("it was deleted")


def test_a_later_label_does_not_change_what_compare_says_of_a_task(page, serve, folder):
    sides = visit(page, f"{serve(folder)}/compare?a=base&b=grpo").locator(".pair article")
    key = sides.last.get_by_role("link", name="Open").get_attribute("href").partition("=")[2]
    tracegym.Store(folder / "traces.db").score(key, 0)
    visit(page, page.url)
    assert [each.locator(".badge").first.inner_text() for each in sides.all()] == ["unsolved", "solved"]
    expect(sides.last.locator(".notice")).to_contain_text("A label has since changed its score to 0")


def test_a_merged_store_has_the_trainings_with_their_curves_and_groups(page, serve, folder, tmp_path):
    merged, id = tracegym.Store(tmp_path / "all/t.db"), mixed_group(folder)[0].id
    merged.merge(folder / "traces.db", folder / "traces.db")
    own, url = serve(folder), serve(merged)
    expect(visit(page, url).locator(".trainings > .card > .row h3")).to_have_text(["GRPO", "SFT"])
    expect(page.locator(".trainings .badge")).to_have_text(["finished", "finished"])
    for path, part in ("run?run=grpo", ".charts"), ("groups?step=1", ".list"), (f"group?id={id}", "main"):
        one, other = (visit(page, f"{each}/{path}").locator(part).text_content() for each in (own, url))
        assert one == other


def varied(trajectory, environment):
    return sum(trajectory.steps[0].tokens.completion) % 101 / 101


@pytest.mark.filterwarnings("ignore::tracegym.TracegymWarning")
def test_curves_and_groups_follow_a_live_a_resumed_and_a_second_training(browser, serve, tmp_path):
    from tests import tiny

    base, store = tiny.saved(tmp_path / "base"), tracegym.Store(tmp_path / "t.db")
    options = {"tasks_per_step": 1, "rollouts": 3, "max_tokens": 4, "max_turns": 1, "validation_tasks": 0}
    options |= {"rewards": {varied: 1}, "precision": "fp32", "store": store}
    url = serve(store)
    with watched(browser) as curves, watched(browser) as groups:
        points = curves.locator(".plot").first.locator("circle")

        def look(_, step, metrics):
            if step == 1:
                visit(curves, f"{url}/run?run=grpo")
                visit(groups, f"{url}/groups")
            expect(points).to_have_count(step)
            expect(groups.locator("th").first).to_have_text(f"Task at training step {step}")
            # None is solved, and yet their rewards differ.
            assert (metrics["solve_rate"], metrics["mixed_groups"]) == (0, 1)
            expect(groups.locator(".list .badge")).to_have_text("mixed")
            seen.append(step)
            if seen == [1, 2]:
                raise KeyboardInterrupt

        seen = []
        with pytest.raises(KeyboardInterrupt):
            tracegym.train_grpo(base, tiny.Coin, out=tmp_path / "a", steps=3, on_step=look, **options)
        expect(curves.locator(".heading .badge")).to_have_text("stopped")
        tracegym.train_grpo(
            base, tiny.Coin, out=tmp_path / "a", steps=3, on_step=look, resume=True, **options
        )
        expect(curves.locator(".heading .badge")).to_have_text("finished")
        tracegym.train_grpo(base, tiny.Coin, out=tmp_path / "b", steps=1, **options)

        cards = visit(curves, url).locator(".trainings > .card").all()
        assert [each.locator("circle").count() for each in cards] == [1, 3]
        cut, again = ([each.id for each in rollouts_of(tmp_path, 2, "t.db")][at : at + 3] for at in (0, 3))
        first, second = ([each.id for each in rollouts_of(tmp_path, 1, "t.db")][at : at + 3] for at in (0, 3))
        for run, step, ids in (1, 1, first), (1, 2, again), (2, 1, second):
            follow(groups, visit(groups, f"{url}/groups?run={run}&step={step}").locator(".list a"))
            links = groups.locator(".arithmetic a").evaluate_all(
                "all => all.map(each => each.search.slice(4))"
            )
            assert sorted(links) == sorted(ids)
        expect(visit(groups, f"{url}/tokens?id={cut[0]}").locator("main")).to_contain_text("taught nothing")


def test_the_marked_tokens_are_the_trainers_mask_on_a_reasoning_template(page, serve, tmp_path):
    from tests import tiny
    from tracegym.trainers.examples import tokenise

    run = in_split("train", 1)
    first, last = (
        step.output.model_copy(update={"reasoning": f"Thought {at}."}) for at, step in enumerate(run.steps)
    )
    asked = [
        *run.steps[1].messages[:2],
        first,
        run.steps[1].messages[3],
        last,
        Message(role="user", content="Sure?"),
    ]
    steps = [
        run.steps[0].model_copy(update={"output": first}),
        run.steps[1].model_copy(update={"messages": asked[:4], "output": last}),
        run.steps[1].model_copy(update={"messages": asked, "output": say("yes")}),
    ]
    run = run.model_copy(update={"steps": steps})
    url = serve(store_of(tmp_path / "t.db", [run]), model=tiny.saved(tmp_path / "model", "qwen3"))
    [examples] = tokenise([run], tiny.model("qwen3").chat, 4096).groups
    texts = []
    for number, example in enumerate(examples, 1):
        tokens = visit(page, f"{url}/tokens?id={run.id}&step={number}").locator(".tokens span")
        shown = tokens.evaluate_all("all => all.map(each => [+each.title.slice(6), each.className])")
        assert shown == [*([id, ""] for id in example.prompt), *([id, "loss"] for id in example.completion)]
        texts.append(
            ("".join(tokens.all_text_contents()), "".join(page.locator(".tokens .loss").all_text_contents()))
        )
    assert "Thought 1." in texts[1][1] and "Thought 0." in texts[1][0].removesuffix(texts[1][1])
    assert "Thought" not in texts[2][0]  # the template drops the reasoning of earlier turns
