import json
from typing import Any, Literal

import pytest
from pydantic import Field

from tracegym import InputError, TracegymWarning
from tracegym.core.noun import Noun, Settings
from tracegym.core.readers.documents import MAX_BYTES, parse_yaml, read_yaml, typed


class Stage(Settings):
    max_turns: int = Field(default=12, ge=1)
    rate: float = 0.1
    loss: Literal["a", "b"] = "a"
    scale: bool = True


class Person(Noun):
    user_name: str
    notes: Any = None


class Plan(Settings):
    name: str
    train: Stage | None = None
    people: list[Person] = []
    stages: dict[str, Stage] | None = None


CLEAN = "name: café\ntrain:\n  max_turns: 3\n  rate: 1e-3\n  scale: no\npeople:\n  - user_name: no\n"
PLAN = Plan(name="café", train=Stage(max_turns=3, rate=0.001, scale=False), people=[Person(user_name="no")])


def plan(text):
    return parse_yaml("p.yaml", text).parse(Plan)


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")),
        *(CLEAN.replace("\n", end).encode() for end in ("\r\n", "\r", "\n\n", "  # why\n")),
        f"---\n{CLEAN}---\n".encode(),
        f"```yaml\n{CLEAN}```\n".encode(),
        CLEAN.replace(" ", "\xa0").encode(),
        b"".join(line.encode("utf-8-sig") for line in CLEAN.splitlines(keepends=True)),
        CLEAN.replace("max_turns", "Max-Turns").replace("user_name", "User name").encode(),
        (CLEAN + "stages:\n").encode(),
        json.dumps(PLAN.model_dump(), indent="\t").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(data, tmp_path, no_warning):
    (tmp_path / "p.yaml").write_bytes(data)
    assert read_yaml(tmp_path / "p.yaml").parse(Plan) == PLAN


def test_a_guessed_encoding_is_said(tmp_path):
    (tmp_path / "p.yaml").write_bytes(CLEAN.encode("cp1252"))
    with pytest.warns(TracegymWarning, match="Windows-1252"):
        assert read_yaml(tmp_path / "p.yaml").parse(Plan) == PLAN


@pytest.mark.parametrize(
    "text", ["007", "no", "1.10", "12:30", "2024-01-02", "0x1f", "flag{a#1}", "=", "a\xa0b"]
)
def test_text_stays_as_it_was_typed(text):
    assert plan(f"name: {text}").name == text


def test_json_keeps_its_emoji_and_backslashes():
    name = "\N{LOCK} \\ud83d\\udd12"
    assert plan(json.dumps({"name": name})).name == name


def test_a_free_field_gets_numbers_only_from_unquoted_text_that_loses_nothing():
    value = typed(parse_yaml("p", "a: [1, -2.5, 1e-3, true, '1', 007, no, ~]").value)
    assert json.dumps(value) == '{"a": [1, -2.5, 0.001, true, "1", "007", "no", null]}'


def test_merged_keys_yield_to_a_sections_own_and_names_keep_their_spelling():
    text = "name: x\nstages:\n  Rate: &a {Max turns: 2, rate: 3}\n  rate:\n    <<: *a\n    rate: 4\n"
    assert plan(text).stages == {"Rate": Stage(max_turns=2, rate=3), "rate": Stage(max_turns=2, rate=4)}


def test_a_part_is_parsed_by_its_place():
    document = parse_yaml("p.yaml", "people:\n- user_name: a\n- notes: b\n")
    assert document.parse(Person, ("people", 0)).user_name == "a"
    with pytest.raises(InputError, match=r"line 3, people\[2\].user_name: it is missing"):
        document.parse(Person, ("people", 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", " is empty."),
        ("- a", ", line 1: write lines of `key: value`. The keys are name, train"),
        ("train: {}", ", line 1, name: it is missing."),
        ("\nname: #1", ", line 2, name: it has no value."),
        ("name: x\ntrain:\n  Max turns: 0", ", line 3, train.Max turns: it should be greater than or"),
        ("name: x\ntrain:\n  rate: 0,5", ", line 3, train.rate: it should be a valid number, not '0,5'."),
        ("name: x\ntrain:\n  loss: c", ", line 3, train.loss: it should be 'a' or 'b', not 'c'."),
        ("name: x\ntrain:\n  rat: 1", ", line 3, train.rat: there is no such key. Did you mean rate?"),
        ("name: x\nloss: a", ", line 2, loss: there is no such key here. It belongs under train"),
        ("name: x\ntrain: 3", ", line 2, train: it should be lines of `key: value`, not '3'."),
        ("name: {a}", ", line 1, name: it should be text. Put quotes"),
        ("name: x\nname: y", ", line 2, name: it is also given on line 1."),
        ("Name: x\nNAME: y", ", line 2, NAME: it is also given on line 1."),
        ("name: x\ntrain:\n\trate: 1", "Indent with spaces, not tabs."),
        ('name: "C:\\Users"', "Put single quotes"),
        ("name: a: b", ", line 1: mapping values are not allowed"),
        ("name: *.log", "begins with one of"),
        ("name: !now go", ", line 1: the tag !now means nothing"),
        ("name: !!python/name:os.system", ", line 1: the tag !!python/name:os.system means nothing"),
        ("# é\nname: é see ticket #42", ", line 2: all after 'é see ticket' would be a comment."),
        ("name: x\n---\nname: y", ", line 3: a second document"),
        ("# ééééé\nname: \x1b", ", line 2: it has a control character."),
        ("name: {{x}}", ", line 1, name: a key is not text."),
        ("a: &a [*a]", "a depth of 50"),
        pytest.param("[" * 60, "nested more than 50 deep", id="deep"),
    ],
)
def test_a_fault_names_its_file_line_and_field(text, message):
    with pytest.raises(InputError, match=r"^p\.yaml") as caught:
        plan(text)
    assert message in str(caught.value)


def test_many_faults_are_given_together_up_to_ten():
    with pytest.raises(InputError) as caught:
        plan("name: x\npeople:\n" + "- notes: a\n" * 5000)
    assert [line.split(",")[1] for line in str(caught.value).splitlines()] == [
        f" line {number}" for number in range(3, 13)
    ]


def test_aliases_that_stand_for_billions_are_refused():
    lines = [f"a{level}: &a{level} [{f'*a{level - 1}, ' * 40}]" for level in range(1, 9)]
    with pytest.raises(InputError, match="passes 500,000 values"):
        parse_yaml("p.yaml", "\n".join(["a0: &a0 x", *lines]))


def test_a_missing_or_huge_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot be read: No such file"):
        read_yaml(tmp_path / "p.yaml")
    (tmp_path / "p.yaml").write_bytes(b"#" * (MAX_BYTES + 1))
    with pytest.raises(InputError, match="larger than 8 MiB"):
        read_yaml(tmp_path / "p.yaml")
