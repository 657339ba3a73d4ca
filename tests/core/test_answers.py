import json

import pytest

from tracegym.core.answers import answer_field, choices_among, chosen, matches

CHOICES = ["benign", "suspicious", "malicious"]


@pytest.mark.parametrize(
    "answer",
    [
        "benign",
        " **Benign.**\n",
        '"benign"',
        "Verdict: benign",
        "The address is the office's.\n**Final answer:** Benign.\nTERMINATE",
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
    seen = [(json.dumps({"severity": level, "confidence": "high"}), level) for level in levels]
    answer = '{"severity": "low", "confidence": "high"}'
    assert answer_field(seen) == ("severity",)
    assert (chosen(answer, levels), chosen(answer, levels, ("severity",))) == (None, "low")
    assert answer_field(seen[1:]) == ()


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
    assert answer_field(seen) == ("verdict",)
    assert not matches(seen[2][0], "high", ["low", "high"], answer_field(seen))


def test_full_width_letters_are_the_same_label_and_a_power_is_no_digit():
    assert matches("low", "\uff2c\uff4f\uff57")
    assert not matches("2²", "22")
