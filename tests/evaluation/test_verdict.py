"""When `compare` must not say Yes, and what it tells beside its answer."""

import json
import random
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import tracegym
from tests.scripted import ScriptedModel, say
from tests.stores import in_split, store_of
from tracegym import (
    Evaluation,
    InputError,
    Message,
    Score,
    Step,
    Task,
    ToolResult,
    TracegymWarning,
    Trajectory,
)
from tracegym.app.cli import main
from tracegym.app.viewer.evaluations import marks_on
from tracegym.core.overlap import Overlap
from tracegym.core.stored import Replies
from tracegym.evaluation.statistics import wilson

CHOICES = ["benign", "attack"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def triage(benign, attacks, missed=0, group=lambda number: None, **settings):
    """The last `missed` tasks are unsolved."""
    labels = ["benign"] * benign + ["attack"] * attacks
    runs = [
        Trajectory(
            id=f"r{at}",
            task=Task(id=f"t{at}", prompt=f"Alert {at}", choices=CHOICES, group=group(at)),
            status="done",
            score=Score(outcome=at < len(labels) - missed, answer=label),
        )
        for at, label in enumerate(labels)
    ]
    return Evaluation.of(runs, **settings)


def command(a, b, *flags):
    Path("a.json").write_text(a.to_json())
    Path("b.json").write_text(b.to_json())
    return CliRunner().invoke(main, ["compare", "a.json", "b.json", *flags], catch_exceptions=False)


def answered(number, prompt, answer, label, model="big", **fields):
    step = Step(model=model, messages=[Message(role="user", content=prompt)], output=say(answer))
    task, score = Task(id=f"t{number}", prompt=prompt, split="test"), Score(outcome=0, answer=label)
    made = {"status": "done", "answer": answer, "steps": [step], "score": score, "started_at": 1e9 + number}
    return Trajectory(id=f"{model}{number}", task=task, **made | fields)


@pytest.mark.parametrize(
    ("attacks", "missed", "verdict", "words"),
    [
        (8, 8, "no", "fell by more than 20 points for 'attack' (-100 points on 8 tasks)"),
        (8, 0, "too few tasks", "'attack' (+0 points on 8 tasks). At these rates, 1,016 tasks in all"),
        (0, 0, "too few tasks", "'attack' (no tasks)"),
        (40, 1, "yes", "? Yes."),
    ],
)
def test_yes_must_hold_for_each_label(attacks, missed, verdict, words):
    a, b = triage(500, attacks), triage(500, attacks, missed)
    assert tracegym.compare(a, b, margin=0.05).verdict == verdict
    assert tracegym.compare(a, b, margin=0.05, label_margin=1).verdict == "yes"
    done = command(a, b, "--margin", "0.05", "--require-yes")
    assert words in done.stdout
    assert done.exit_code == (verdict != "yes")
    assert command(a, b, "--margin", "0.05").exit_code == 0


def test_a_sheet_is_held_to_the_labels_of_the_other_side():
    Path("rival.csv").write_text("task,solved\n" + "".join(f"t{at},1\n" for at in range(508)))
    assert tracegym.compare("rival.csv", triage(500, 8, missed=8), margin=0.05).verdict == "no"


@pytest.mark.parametrize(
    ("old", "new", "verdict"), [(0, 0, "cannot tell"), (6, 0, "cannot tell"), (0, 60, "yes")]
)
def test_a_baseline_that_solves_next_to_nothing_proves_nothing(old, new, verdict):
    a, b = (triage(300, 300, missed=600 - solved) for solved in (old, new))
    assert tracegym.compare(a, b, margin=0.05).verdict == verdict


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"settings": {"verifier": "my:lenient"}}, "verifiers differ"),
        ({"overlap": Overlap(tasks=["t1"], stages=["sft"])}, "trained on 1 of the tasks"),
    ],
)
def test_figures_that_are_not_alike_give_no_yes(change, reason):
    with pytest.warns(TracegymWarning):
        result = tracegym.compare(triage(100, 100), triage(100, 100).model_copy(update=change), margin=0.05)
    assert (result.verdict, reason in result.reason) == ("cannot tell", True)


def test_what_weakens_a_result_reaches_compare_and_the_viewer_through_its_file():
    runs = [*(in_split("test", number) for number in range(8)), in_split("test", 8, score=None)]
    benchmark = f"store:{store_of('t.db', runs)}"

    class Cut:
        name = "cut"

        async def complete(self, request):
            return Step.answering(request, say("beni"), finish_reason="length")

    a = tracegym.evaluate(benchmark, ScriptedModel(lambda _: say("benign")), max_turns=5)
    b = tracegym.evaluate(benchmark, Cut(), max_tokens=2)
    calls = [ToolResult(name="ban", content="", source=each) for each in ("blocked", "unrecorded")]
    odd = Evaluation.of([in_split("test", 0, tool_results=calls)])
    b = b.model_copy(update=odd.model_dump(include={"blocked_by_tool", "unrecorded_by_tool"}))
    printed = command(a, b).stdout
    for words in (
        "A and B: Some of the store's tasks were left out: 1 with no label.",
        "B: In 8 of 8 attempts a reply was cut off at 2 tokens",
        "B: 1 tool calls had no recorded result",
        "B: 1 calls were blocked",
        "max_turns was 5, and then 12",
    ):
        assert words in printed
    marks = marks_on(Evaluation(**json.loads(Path("b.json").read_text())))
    assert [each["name"] for each in marks] == [
        "replies cut off",
        "unrecorded calls",
        "blocked calls",
        "tasks left out",
    ]


def test_a_group_counts_as_one_task():
    a, b = (triage(200, 200, missed, group=lambda at: f"g{at // 100}") for missed in (200, 0))
    assert a.ci95 == pytest.approx(wilson(2, 4))
    with pytest.warns(TracegymWarning, match="400 tasks are repeats or parts of 4"):
        result, same = tracegym.compare(a, b), tracegym.compare(b, b, margin=0.05, label_margin=1)
    assert (result.gained, result.p_value, result.ci95[0] < 0) == (200, 0.5, True)
    assert (same.verdict, same.tasks_needed) == ("too few tasks", pytest.approx(7300, abs=1))


@pytest.mark.heavy
def test_intervals_cover_the_truth_where_groups_of_unequal_size_agree():
    rng, covered = random.Random(0), 0
    for _ in range(200):
        groups = [(f"g{at}", rng.random() < 0.5) for at in range(20)]
        runs = [
            Trajectory(id="r", task=Task(id=f"{name}#{at}", group=name), score=Score(outcome=solved))
            for name, solved in groups
            for at in range(rng.choice([1, 2, 12]))
        ]
        low, high = Evaluation.of(runs).ci95
        covered += low <= 0.5 <= high
    assert covered >= 180


def test_repeats_of_one_alert_count_as_one():
    prompts = [f"2026-01-01T10:00:{at:02}Z failed login for user{at % 3}" for at in range(60)]
    store_of("t.db", (answered(at, prompt, "benign", "benign") for at, prompt in enumerate(prompts)))
    result = tracegym.evaluate("store:t.db", "recorded")
    assert (result.tasks, result.ci95) == (60, pytest.approx(wilson(3, 3)))


def test_the_baseline_is_one_model():
    old = [answered(at, f"Alert {at}", "attack", "attack") for at in range(6)]
    new = [answered(at, f"Alert {at}", "benign", "attack", "small") for at in range(6, 10)]
    benchmark = f"store:{store_of('t.db', [*old, *new])}"
    with pytest.raises(InputError, match=r"big \(6 tasks\), small \(4 tasks\).*recorded:big"):
        tracegym.evaluate(benchmark, "recorded")
    results = [tracegym.evaluate(benchmark, f"recorded:{name}") for name in ("big", "small", "all")]
    assert [(each.solved, each.tasks) for each in results] == [(6, 6), (0, 4), (6, 10)]


def test_calls_that_share_no_history_each_get_their_own_recorded_reply():
    def asking(system, text):
        return [Message(role="system", content=system), Message(role="user", content=text)]

    recorded = {"Classify.": "benign", "Write a note.": "A note."}
    replies = Replies(
        [Step(messages=asking(key, "At 10:00"), output=say(each)) for key, each in recorded.items()]
    )
    for text in ("At 10:00", "At 11:00"):
        assert {key: replies.to(asking(key, text)).content for key in recorded} == recorded
    assert replies.to(asking("Translate.", "At 10:00")) is None


def test_one_run_from_elsewhere_does_not_hide_that_the_gateway_saw_only_the_models_text():
    runs = [
        answered(at, f"Alert {at}", y, y, tags={"source": "gateway"} if at else {})
        for at, y in enumerate(CHOICES)
    ]
    assert tracegym.evaluate(f"store:{store_of('t.db', runs)}", "recorded").model_text


def test_a_model_does_not_beat_its_own_recording_through_the_gateway():
    labels = CHOICES * 2
    runs = [
        answered(at, f"Alert {at}", f"<<{label}>>", label, tags={"source": "gateway"})
        for at, label in enumerate(labels)
    ]
    benchmark = f"store:{store_of('t.db', runs)}"
    Path("app.py").write_text(
        "import json, os, sys, urllib.request as web\n"
        "body = json.dumps({'model': 'm', 'messages': [{'role': 'user', 'content': sys.stdin.read()}]})\n"
        "headers = {'Authorization': 'Bearer ' + os.environ['OPENAI_API_KEY']}\n"
        "headers['Content-Type'] = 'application/json'\n"
        "asked = web.Request(os.environ['OPENAI_BASE_URL'] + '/chat/completions', body.encode(), headers)\n"
        "print(json.load(web.urlopen(asked))['choices'][0]['message']['content'].strip('<>'))\n"
    )
    agent = f"cmd:{sys.executable} app.py"
    same = ScriptedModel(lambda request: say(f"<<{labels[int(request.messages[-1].content.split()[1])]}>>"))
    new = tracegym.evaluate(benchmark, same, agent=agent)
    with pytest.raises(InputError, match="recorded with the same --agent"):
        tracegym.compare(tracegym.evaluate(benchmark, "recorded"), new)
    result = tracegym.compare(tracegym.evaluate(benchmark, "recorded", agent=agent), new)
    assert (result.solved_a, result.solved_b) == (4, 4)
