import json

import pytest

from tracegym.core.verifiers import Matcher, choices_among, field_matches, matches

CHOICES = ["benign", "suspicious", "malicious"]
chosen = Matcher().chosen


@pytest.mark.parametrize(
    "answer",
    [
        "benign",
        " **Benign.**\n",
        '"benign"',
        "Verdict: benign",
        "The address is the office's.\n**Final answer:** Benign.\nTERMINATE",
        "benign\n\nTERMINATE",
        "Benign. TERMINATE",
        "Close reason: benign",
        "**Close reason:** Benign\nNotes: see the ticket.",
        "## Verdict\nBenign",
        "- Disposition: benign (the office's address)",
        "Benign\n\nThe address is the office's: 10.0.0.7.",
        '{"verdict": "benign"}\nTERMINATE',
        "`Verdict`: benign",
        'Here it is.\n```json\n{\n  "verdict": "benign",\n  "why": "a scanner"\n}\n```',
        '{"status": "benign", "why": "not malicious"}',
        '{"report": {"status": "BENIGN"}}',
        '{"verdict": "benign", "previous_verdict": "malicious"}',
        '```json\n{"verdict": "benign"}\n```',
    ],
)
def test_an_answer_that_commits_gives_that_choice_alone(answer):
    assert [choice for choice in CHOICES if matches(answer, choice, CHOICES)] == ["benign"]


@pytest.mark.parametrize(
    "answer",
    [
        None,
        "",
        "benign or malicious",
        "not benign",
        "benign\nmalicious",
        "Verdict: benign\nVerdict: malicious",
        "Verdict: benign\nOr perhaps malicious.",
        "Ruled out: benign",
        "Ruled out:\nbenign",
        "Previous verdict: benign",
        "Close reason: benign\nAlternative: malicious",
        "Close reason: benign (or malicious)",
        "Close reason: benign/malicious",
        "benign, malicious\nTERMINATE",
        '["benign", "malicious"]',
        '{"verdict": ["benign", "malicious"], "first": "benign"}',
        '{"first": "benign", "second": "malicious"}',
        '{"verdict": "benign", "label": "malicious"}',
        '{"verdict": "unsure", "last_time": "benign"}',
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_a_hedge_passes_for_no_choice(answer):
    assert not any(matches(answer, choice, CHOICES) for choice in CHOICES)


def test_the_field_that_held_the_labels_decides():
    levels = ["low", "high"]
    seen = [(json.dumps({"severity": level, "exposure": "high"}), level) for level in levels]
    answer = '{"severity": "low", "exposure": "high"}'
    assert (chosen(answer, levels), Matcher.learn(seen).chosen(answer, levels)) == (None, "low")


@pytest.mark.parametrize(
    "form",
    [
        '{{"level": "{}", "sure": "{}"}}',
        '{{"a": {{"level": "{}"}}, "b": {{"level": "{}"}}}}',
        "Level: {}\nSure: {}",
    ],
)
@pytest.mark.parametrize("unsure_every", [25, 1000])
def test_a_field_that_hardly_changes_is_not_the_answer_though_it_hits_more_often(form, unsure_every):
    labels, other = ["high" if n % 10 < 8 else "low" for n in range(1, 201)], {"high": "low", "low": "high"}
    said = [other[label] if n // 10 % 3 == 0 else label for n, label in enumerate(labels)]
    sure = ["high" if n % unsure_every else "low" for n in range(1, 201)]
    matcher = Matcher.learn(zip(map(form.format, said, sure), labels, strict=True))
    assert matcher.matches(form.format("low", "high"), "low")
    assert not any(matcher.matches(form.format(each, "high"), "high") for each in ("low", "unsure"))


def test_confidence_is_the_answer_only_if_the_labels_follow_it():
    def field(severity, confidence):
        labels = ["high" if n % 25 == 0 else "low" for n in range(300)]
        said = [
            json.dumps({"risk": severity(y), "confidence": confidence(n, y)}) for n, y in enumerate(labels)
        ]
        return Matcher.learn(zip(said, labels, strict=True)).field

    assert field(lambda _: "low", lambda n, _: "high" if n % 3 else "low") == "risk"
    assert field(lambda y: f"{y} risk", lambda *_: "high") == ""
    assert field(lambda _: "low", lambda _, y: y) == "confidence"
    assert not matches('{"risk": "a low risk", "confidence": "high"}', "high", ["low", "high"])


def test_a_remark_alone_is_no_answer():
    seen = [(json.dumps({"level": each, "sure": "high"}), each) for each in ("low", "high") * 2]
    assert not Matcher.learn(seen).matches('{"sure": "high"}', "high")


def test_one_choice_inside_another_is_no_hedge():
    choices = ["Impacted", "Not impacted"]
    assert [chosen(f"Close reason: {each}", choices) for each in choices] == choices
    assert chosen("Close reason: Impacted\nOr not impacted.", choices) is None


def test_a_list_of_guesses_at_a_free_answer_is_wrong():
    assert matches("Result: 42", "42")
    assert not any(matches(each, "42") for each in ("42\n43", "Result: 42\nOutcome: 43", "Result: 42, 43"))


def test_a_named_field_is_all_that_is_read():
    assert field_matches('{"Triage": {"risk_level": "Low"}, "verdict": "high"}', "low", "triage.risk_level")
    assert field_matches("Risk: low\nVerdict: high", "low", "risk")
    assert not any(field_matches(each, "low", "risk") for each in ("low", "Risk: low\nRisk: high"))


@pytest.mark.parametrize(
    ("answer", "label", "right"),
    [
        ('{"verdict": "Benign", "page": false, "why": "x"}', '{"verdict": "benign", "page": false}', True),
        ('{"verdict": "benign", "page": true}', '{"verdict": "benign", "page": false}', False),
        ('{"verdict": "benign"}', "{}", False),
        ('{"escalate": true}', "TRUE", True),
        ('{"total": 2.50}', "2.5", True),
        ("3.0", "3", True),
        ("7", "007", False),
        ("1e3", "10e2", False),
        ("cafe\u0301", "Café", True),
        ("", "*", False),
    ],
)
def test_labels_that_are_objects_numbers_and_ids(answer, label, right):
    assert matches(answer, label) is right


def test_labels_are_choices_only_when_they_are_few_and_repeat():
    assert choices_among(["b", "A", "a.", "B"]) == ["A", "b"]
    assert choices_among(["a", "b", "c", "a"]) is None
    assert choices_among([str(number % 31) for number in range(310)]) is None


def test_a_field_named_as_the_answer_wins_over_a_constant_one_that_hits_more_often():
    seen = [(f'{{"verdict": "{said}", "confidence": "high"}}', "high") for said in ("high", "high", "low")]
    assert not Matcher.learn(seen).matches(seen[2][0], "high", ["low", "high"])


def test_full_width_letters_are_the_same_label_and_a_power_is_no_digit():
    assert matches("low", "\uff2c\uff4f\uff57")
    assert not matches("2²", "22")
