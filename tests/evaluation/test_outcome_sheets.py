import json
from pathlib import Path

import openpyxl
import pytest
from scipy.stats import binomtest

import tracegym
from tests.evaluation.test_comparison import evaluation, folder, pair, run  # noqa: F401
from tracegym import InputError
from tracegym.evaluation.results import Unavailable


def sheet(text, name="rival.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def sheet_of(outcomes, name="rival.csv"):
    return sheet("task,outcome\n" + "".join(f"t{at},{each}\n" for at, each in enumerate(outcomes)), name)


def test_a_sheet_gives_the_figures_of_the_evaluation_that_it_lists_on_either_side():
    a, b = pair(12, 3, 35)
    first, second = (
        sheet_of([r.solved for r in e.results], name) for e, name in ((a, "x.csv"), (b, "y.csv"))
    )
    expected = tracegym.compare(a, b, margin=0.05).model_dump()
    assert expected["p_value"] == pytest.approx(binomtest(12, 15).pvalue)
    for sides, names in (((first, b), "xB"), ((a, Path(second)), "Ay"), ((first, second), "xy")):
        found = tracegym.compare(*sides, margin=0.05).model_dump()
        assert found == expected | {"name_a": names[0], "name_b": names[1]}


def test_only_shared_tasks_are_compared_and_the_others_are_counted():
    Path("ours.json").write_text(evaluation([1, 1, 0, 0, 0]).to_json())
    sheet("id,correct\nt0,0\nt1,1\nother,1\n", "GPT-3.5.csv")
    value = json.loads(run("compare GPT-3.5.csv ours.json --json").stdout)
    assert [value[key] for key in ("tasks", "solved_a", "solved_b", "only_a", "only_b")] == [2, 1, 2, 1, 3]
    lines = run("compare GPT-3.5.csv ours.json").stdout.splitlines()
    assert lines[1].split()[:3] == ["GPT-3.5", "GPT-3.5.csv", "1/2"]
    assert lines[3].startswith("B against GPT-3.5: +50.0 points")
    assert lines[4:] == ["Left out: 1 task that only GPT-3.5 has.", "Left out: 3 tasks that only B has."]


@pytest.mark.parametrize(
    ("cell", "share"),
    [
        *((cell, 1) for cell in ("1", "1.0", "1E+00", "TRUE", " Yes ", "pass", "100%")),
        *((cell, 0) for cell in ("0", "0.00", "False", "no", "FAILED", "0/3")),
        *((cell, 0.75) for cell in ("0.75", ".75", '"0,75"', "3/4", "75 %", "7.5E-01")),
    ],
)
def test_an_outcome_may_be_a_word_or_a_share(cell, share):
    assert tracegym.compare(sheet_of([cell]), evaluation([1])).solved_a == share


def test_rows_of_one_task_are_attempts_and_so_are_an_evaluations_runs():
    ours = evaluation([1, 0], attempts=2)
    ours = ours.model_copy(update={"results": ours.results + evaluation([0, 0]).results})
    result = tracegym.compare(sheet("task,score\nt0,1\nt1,0\nt0,0\nt0,0\nt0,0\n"), ours)
    assert (result.tasks, result.solved_a, result.solved_b, result.gained_tasks) == (2, 0.25, 0.5, ["t0"])


def test_every_format_reads_the_same():
    book = openpyxl.Workbook()
    for row in (["Results"], ["Task ID", "Note", "Solved"], ["t0", "", True], ["t1", "slow", 0]):
        book.active.append(row)
    book.save("rival.XLSX")
    files = [
        "rival.XLSX",
        sheet("resolved\tinstance_id\n1\tt0\n0\tt1\n", "rival.tsv"),
        sheet('{"id": "t0", "passed": true}\n{"id": "t1", "passed": false}\n', "rival.jsonl"),
    ]
    ours = evaluation([1, 1])
    expected = tracegym.compare(sheet_of([1, 0]), ours)
    assert expected.gained_tasks == ["t1"]
    assert [tracegym.compare(each, ours) for each in files] == [expected] * 3


def test_tasks_that_the_evaluation_could_not_score_or_run_are_counted_apart():
    ours = evaluation([1, None]).model_copy(update={"unavailable": [Unavailable(task="t2", reason="")]})
    result = tracegym.compare(sheet_of([0, 0, 0]), ours)
    assert (result.tasks, result.infra_errors, result.unavailable, result.only_a) == (1, 1, 1, 0)


def test_two_sheets_with_one_stem_are_a_and_b():
    result = tracegym.compare(sheet_of([0]), sheet_of([1], "rival.tsv"))
    assert (result.name_a, result.name_b, result.gained) == ("A", "B", 1)


def test_an_id_that_stands_for_two_tasks_is_refused():
    ours = evaluation([1])
    ours = ours.model_copy(update={"results": ours.results + evaluation([0], prompt="Other").results})
    with pytest.raises(InputError, match="B has different tasks with the id 't0'"):
        tracegym.compare(sheet_of([1]), ours)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task,solved\n0,1\n", "share no task: rival has '0', and B has 't0'"),
        ("task,solved\nt0,1\nt1,\n", "rival.csv, row 3: the outcome is blank"),
        ("task,solved\nt0,1\n,1\n", "row 3: the task is blank"),
        *(
            (f"task,solved\nt0,{x}\n", f"row 2: the outcome '{x}' is not")
            for x in ("ok?", 75, -1, "nan", "1/0")
        ),
        ("task,solved\nt0,#N/A\n", "row 2: the outcome '#N/A' is a spreadsheet's error"),
        ("task,solved,score\nt0,1,0\n", "row 1: there are two columns for outcome"),
        ("id,task,solved\n1,t0,1\n", "row 1: there are two columns for task"),
        ("task,answer\nt0,1\n", "no header with a column named task, and a column named outcome"),
        ("task,solved\n", "no rows below its header"),
    ],
)
def test_a_bad_sheet_exits_2_and_says_where(text, message):
    Path("ours.json").write_text(evaluation([1, 0]).to_json())
    done = run(f"compare {sheet(text)} ours.json")
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


def test_a_sheet_under_another_name_is_told_which_names_are_read():
    with pytest.raises(InputError, match=r"must be named \.csv"):
        tracegym.compare(sheet_of([1], "rival.txt"), evaluation([1]))
