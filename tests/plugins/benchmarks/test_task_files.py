import csv
import io
import json
import os
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

import tracegym
from tests.scripted import ScriptedModel, call, in_turn, say
from tracegym import InputError, TracegymWarning
from tracegym.app.cli import main
from tracegym.core.trajectory import SPLITS
from tracegym.plugins.benchmarks.answers import is_right
from tracegym.plugins.benchmarks.tasks import TaskFile
from tracegym.testing import assert_conforms

YAML = """\
- id: 001
  prompt: |
    Who logged in, "first"?
    Café log.
  files: [logs/auth.log]
  answer: no
  family: logs
  difficulty: 2
  split: test
- id: b
  prompt: Is it benign or malicious?
  choices: [benign, malicious]
  answer: Benign
  split: train
- id: c
  prompt: Name the agent.
  answers: [007, Bond]
  split: dev
"""
ROWS = [
    ["id", "prompt", "files", "answer", "answers", "choices", "family", "difficulty", "split"],
    ["001", 'Who logged in, "first"?\nCafé log.', "logs/auth.log", "no", "", "", "logs", "2", "test"],
    ["b", "Is it benign or malicious?", "", "Benign", "", "benign|malicious", "", "", "train"],
    ["c", "Name the agent.", "", "", "007|Bond", "", "", "", "dev"],
]
OBJECTS = [{key: value for key, value in zip(ROWS[0], row, strict=True) if value} for row in ROWS[1:]]
OBJECTS[0] |= {"files": {"logs/auth.log": "no\nyes\n"}, "difficulty": 2.0}
OBJECTS[1] |= {"choices": ["benign", "malicious"], "files": [], "family": None}
JSONL = "".join(json.dumps(each) + "\n" for each in OBJECTS)


def delimited(delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(ROWS)
    return text.getvalue()


def workbook():
    book = Workbook()
    for row in [["My quiz"], [], *ROWS]:
        book.active.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "quiz/logs/empty").mkdir(parents=True)
    (tmp_path / "quiz/logs/auth.log").write_text("no\nyes\n")
    monkeypatch.chdir(tmp_path)
    return Path("quiz")


def load(content, name="t.yaml", suffix=""):
    Path("quiz", name).write_bytes(content.encode() if isinstance(content, str) else content)
    return TaskFile(f"quiz/{name}{suffix}")


def described(benchmark):
    tasks = [task for split in SPLITS for task in benchmark.tasks(split, 0)]
    return [(task, benchmark.label(task), benchmark.fingerprint(task)) for task in tasks]


def test_every_field_is_read_as_it_was_typed(no_warning):
    (choice, *_), (agent, label, _), (log, user, fingerprint) = described(load(YAML))
    assert (log.id, log.family, log.difficulty, log.split, user) == ("001", "logs", 2, "test", "no")
    assert log.prompt == 'Who logged in, "first"?\nCafé log.'
    assert choice.prompt == "Is it benign or malicious?\n\nChoices:\n- benign\n- malicious"
    assert (choice.choices, agent.split, label) == (["benign", "malicious"], "validation", "007")
    assert fingerprint


SAVED = {
    "windows.yml": YAML.replace("\n", "\r\n").replace("logs/", "logs\\").encode("utf-16"),
    "nameless": YAML,
    "headed.yaml": "name: Quiz\nTasks:\n" + YAML.replace("prompt", "Question").replace("family", "Category"),
    "plain.csv": delimited(),
    "excel.csv": ("sep=;\r\n" + delimited(";") + ";;;;;;;;\r\n").encode("utf-8-sig"),
    "unicode.txt": delimited("\t").encode("utf-16"),
    "pandas.csv": delimited().replace("benign|malicious", "\"['benign', 'malicious']\""),
    "commas.csv": delimited().replace("benign|malicious", '"benign, malicious"').replace(",2,", ",medium,"),
    "numbers.csv": delimited().replace(",2,test", ",2E+00,Test."),
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps(OBJECTS, indent=2).encode("utf-16"),
    "headed.json": json.dumps({"tasks": OBJECTS}),
    "book.xlsx": workbook(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_tasks(name, no_warning):
    assert described(load(SAVED[name], name)) == described(load(YAML))


ONE = "- prompt: Why?\n  answer: x\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.yaml", "- prompt: Why?", "line 1, [1].answer: it is missing"),
        ("t.yaml", ONE + "- answer: y", "line 3, [2].prompt: it is missing"),
        ("t.yaml", ONE + "- Why?", "line 3, [2]: a task is lines of"),
        (
            "t.yaml",
            ONE + "  choises: [x, y]",
            "line 3, choises: there is no such field. Did you mean choices?",
        ),
        ("t.yaml", ONE + "  choices: [a, b]", "line 2, [1].answer: 'x' is not one of the choices: a | b"),
        ("t.yaml", ONE + "  choices: [x]", "line 3, [1].choices: give two or more"),
        ("t.yaml", ONE + "  split: later", "line 3, [1].split: there is no split 'later'"),
        ("t.yaml", ONE + "  difficulty: 1.5", "line 3, [1].difficulty: it should be a whole number"),
        ("t.yaml", ONE + "  flag: y", "line 3, [1].flag: `answer` already gives the answer"),
        ("t.yaml", ONE + "  expert: ls", "line 3, [1].expert: a task with no files has no shell"),
        ("t.yaml", "- prompt: Why?\n  answer: {x}", "line 2, [1].answer: it should be text"),
        ("t.yaml", ONE + ONE.replace("x", "y"), "line 4, [2].answer: the task of line 1 has the same prompt"),
        ("t.yaml", f"{ONE}  split: test\n{ONE}  split: train", "line 6, [2].split: the task of line 1 has"),
        ("t.yaml", ONE + "  files: [auth.log]", "line 3, [1].files: there is no 'auth.log'"),
        ("t.yaml", ONE + "  files: [../other]", "'../other' is outside the task's folder"),
        ("t.yaml", ONE + "  files: {/a: b}", "'/a' is outside the task's folder"),
        ("t.yaml", ONE + "  files: .", "'t.yaml' is the task file, which has the answers"),
        ("t.yaml", ONE + "  files: {a: b, a/b: c}", "'a' is both a file and a folder"),
        ("t.yaml", ONE + "  files: {a: logs/auth.log}", "the text of 'a' is the path of a file"),
        ("t.yaml", ONE + "  files: [{name: a, text: b}]", "line 3, [1].files: an item has name, text. Give"),
        ("t.yaml", ONE + "  files: [{name: a}]", "an item has name. Give"),
        ("t.yaml", ONE + "  files: [logs/empty]", "the folder 'logs/empty' has no file"),
        ("t.yaml", ONE + f"  files: [{{name: {'a/' * 520}a, content: b}}]", "is too long"),
        ("t.yaml", "- prompt: Why?\n  answer: '\"\"'", "line 2, [1].answer: it is missing"),
        ("t.yaml", "sandbox: os:getcwd\ntasks:\n" + ONE, "line 1, sandbox: there is none named"),
        ("t.yaml", "tasks: []", "has no tasks"),
        ("t.csv", "id,prompt,answer\n1,a,x\n1,b,y", "row 3, id: '1' is also the id of row 2"),
        ("t.csv", "prompt,answer,Splitt\na,x,test", "row 1, Splitt: there is no such field"),
        ("t.csv", "prompt,answer\na,1.23457E+17", "row 2, answer: a spreadsheet has rounded it"),
        ("t.jsonl", '{"prompt": "a", "answers": ["\\ud83d"]}', "line 1, answers: it has half of a Unicode"),
        ("t.csv", "prompt,answer\na,#N/A", "row 2: the answer '#N/A' is a spreadsheet's error"),
        ("t.csv", "prompt,answer\nWho, then?,x", "row 2: 'Who,then?,x' has more cells"),
        ("t.jsonl", '{"prompt": "a", "answer": 0}\n\n{"prompt": "b"}', "line 3, answer: it is missing"),
    ],
)
def test_a_fault_names_its_file_line_and_field(name, content, message):
    with pytest.raises(InputError, match=f"^quiz/{name}") as caught:
        load(content, name)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ONE + "  hint: y", "line 3: not used: hint"),
        (ONE + ONE, "it repeats the task of line 1, and is left out"),
        ("- prompt: Which ports?\n  answer: [22, 80]", "a reply must be that whole list"),
    ],
)
def test_what_may_be_a_slip_is_a_warning(content, message):
    with pytest.warns(TracegymWarning, match=message):
        assert len(list(load(content, suffix="@test").tasks("test", 0))) == 1


@pytest.mark.parametrize("name", ["none.yaml", "quiz", "quiz/t.yaml@dev", "quiz/t.yaml,all"])
def test_a_wrong_path_names_the_formats_and_splits(name):
    load(ONE)
    with pytest.raises(InputError, match=r"no task file .* YAML.*@train, @validation, @test"):
        TaskFile(name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.yaml", "- {prompt: Who, answer: [mira]}"),
        ("t.jsonl", '{"prompt": "Who", "answer": ["mira"]}'),
        ("t.csv", "prompt,answer\nWho,['mira']"),
    ],
)
def test_a_list_of_one_answer_is_that_answer(name, content, no_warning):
    benchmark = load(content, name, "@test")
    [task] = benchmark.tasks("test", 0)
    assert [benchmark.verify(task, None, reply) for reply in ("mira", '["mira", "tomo"]')] == [True, False]


def test_links_and_pipes_bring_nothing_in_from_outside(folder):
    Path("private").write_text("mine")
    (folder / "logs/link").symlink_to(Path("private").absolute())
    with pytest.raises(InputError, match="leads out of the task file's folder"):
        load(ONE + "  files: logs")
    os.mkfifo(folder / "pipe")
    with pytest.raises(InputError, match="not a plain file"):
        load(ONE + "  files: pipe")


def test_a_task_with_files_gets_a_shell_that_holds_only_those(folder):
    (folder / "bytes").write_bytes(bytes(range(256)))
    files = "  files: [logs, {name: in/b.bin, path: bytes}, {name: c, content: é}, {d: }]"
    model = ScriptedModel(in_turn(call("shell", command="find . -type f | sort; wc -c < in/b.bin"), say("x")))
    assert tracegym.evaluate(load(ONE + files, suffix="@test"), model).solved == 1
    shown = model.requests[1].messages[-1].content
    assert shown.split() == ["./c", "./d", "./in/b.bin", "./logs/auth.log", "256"]


def test_a_task_with_no_files_gets_no_tool_and_is_not_told_of_one():
    model = ScriptedModel(in_turn(say("Bond")))
    assert tracegym.evaluate(load(YAML), model, split="validation").solved == 1
    assert (model.requests[0].tools, model.requests[0].messages[0].content) == (
        [],
        "Reply with the answer alone.",
    )


def test_a_changed_file_changes_the_fingerprint_and_stops_a_run_that_has_begun(folder):
    before = load(YAML)
    (folder / "logs/auth.log").write_text("other\n")
    [task] = before.tasks("test", 0)
    assert load(YAML).fingerprint(task) != before.fingerprint(task)
    with pytest.raises(tracegym.InfraError, match="has changed"):
        before.open(task)


def test_files_too_large_for_the_virtual_sandbox_make_a_task_unavailable(folder):
    (folder / "logs/auth.log").write_bytes(b"x" * 1_000_001)
    benchmark = load(YAML)
    [task] = benchmark.tasks("test", 0)
    assert "--sandbox bubblewrap" in benchmark.unavailable(task)
    benchmark.sandbox = "bubblewrap"
    assert benchmark.unavailable(task) is None


def places(lines):
    found = described(load("prompt,answer\n" + "".join(lines), "t.csv"))
    return {task.prompt: (task.id, task.split) for task, *_ in found}


def test_ids_and_splits_stay_when_tasks_are_added_moved_or_corrected():
    lines = [f"Question {number}?,a{number}\n" for number in range(300)]
    first = places(lines[:200])
    assert first.items() <= places(line.replace(",a", ",b") for line in reversed(lines)).items()
    assert 120 < sum(split == "train" for _, split in first.values()) < 160


def test_tasks_that_differ_only_in_case_share_a_split_and_those_with_other_files_need_not():
    found = places(f"{word} {number}?,x\n" for number in range(40) for word in ("Ask", "ASK"))
    assert all(found[f"Ask {n}?"][1] == found[f"ASK {n}?"][1] for n in range(40))
    shared = load("".join(f"- {{prompt: Who?, answer: u{n}, files: {{log: u{n}}}}}\n" for n in range(40)))
    assert {task.split for task, *_ in described(shared)} == set(SPLITS)
    assert_conforms(shared, tasks=3)


def test_a_file_that_mixes_flags_and_words_passes_its_check():
    assert_conforms(load(ONE + "- {prompt: 'Who?', answer: 'flag{a}'}", suffix="@test"))


def test_the_whole_file_can_be_one_split():
    with pytest.raises(InputError, match=r"no task in its train split.*tasks:quiz/t.yaml@train"):
        load("split: test\ntasks:\n" + ONE).tasks("train", 0)
    assert len(list(load(YAML, suffix="@test").tasks("test", 0))) == 3


def test_the_expert_needs_commands_where_there_are_files():
    assert tracegym.evaluate(load(YAML, suffix="@test"), "expert").infra_errors == 1
    with_commands = YAML.replace("  family:", "  expert: [ls logs, head -1 logs/auth.log]\n  family:")
    assert tracegym.evaluate(load(with_commands, suffix="@test"), "expert").solved == 3


@pytest.mark.parametrize(
    ("answer", "choices", "right", "wrong"),
    [
        (
            "10.0.0.7",
            None,
            [
                "10.0.0.7",
                " `10.0.0.7`.\n",
                "I looked.\nAnswer: 10.0.0.7",
                '{"answer": "10.0.0.7", "why": "x"}',
            ],
            [
                *(
                    "",
                    "10.0.0.77",
                    "10.0.0.7 or 10.0.0.8",
                    "10.0.0.8\n10.0.0.7",
                    "Answer: 10.0.0.7\nor 10.0.0.8",
                ),
                *("Answer: 10.0.0.8\nAnswer: 10.0.0.7", '{"a": "10.0.0.7", "b": "10.0.0.8"}', '["10.0.0.7"]'),
            ],
        ),
        (
            "flag{Ab}",
            None,
            ["flag{Ab}", "It is flag{Ab}."],
            ["flag{ab}", "flag{Ab} flag{x}", "myflag{Ab}", "my_flag{Ab}", "flag{Ab}c}", "Ab"],
        ),
        ("flag{A{b}}", None, ["flag{A{b}}", "It is _flag{A{b}}_."], ["flag{a{b}}", "flag{A{b}"]),
        ("null", None, ["null", '{"answer": null}'], ["{}", '{"a": 1, "b": 2}']),
        (
            "bad",
            ["bad", "good"],
            ["BAD", "Verdict: bad\nSure."],
            ["bad good", "Verdict: bad\nOr good.", "not bad"],
        ),
        ('{"port": 22}', None, ['{"port": 22, "why": "ssh"}'], ['{"port": [22, 80]}', "22"]),
    ],
)
def test_one_right_answer_passes_and_several_in_one_never_do(answer, choices, right, wrong):
    assert [reply for reply in right + wrong if is_right(reply, answer, choices)] == right


PIECES = [
    "a1",
    "b2",
    "\n",
    " or ",
    "Answer: ",
    "Verdict: ",
    '{"answer": "',
    '", "label": "',
    '"}',
    ", ",
    "```",
]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.sampled_from([None, ["a1", "b2"]]))
def test_no_reply_is_right_for_two_answers(reply, choices):
    assert not (is_right(reply, "a1", choices) and is_right(reply, "b2", choices))


def test_the_manuals_examples_run():
    page = (Path(__file__).parents[3] / "docs/benchmarks.md").read_text("utf-8")
    page = page.partition("\n## Task files\n")[2].partition("\n## ")[0]
    for language in ("yaml", "csv", "jsonl"):
        Path(f"quiz.{language}").write_text(re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1])
    lines = "".join(re.findall(r"```bash\n(.*?)```", page, re.DOTALL)).splitlines()
    results = [CliRunner().invoke(main, [*line.partition("#")[0].split()[1:], "--json"]) for line in lines]
    assert [result.exit_code for result in results] == [0] * 4
    assert [json.loads(result.stdout).get("rate") for result in results] == [None, 1, 1, 1]
