"""Label sheets as spreadsheets save them give the same labels as a clean one, or change nothing."""

import io
import json
import zipfile

import pytest
from openpyxl import Workbook

from tests.recorders.samples import play, run
from tests.recorders.test_traces_command import as_json, traces
from tracegym import InputError, Store, Task, TracegymWarning
from tracegym.core.episode import open_recorder
from tracegym.core.readers import tables

LONG = "5e" + "ab" * 15
CLEAN = "task,score,answer\n00042,1,benign\nt-2,0.57,\nt-3,,café\nt-4,0,bad\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
LABELS = {"a": (1, "benign"), "b": (0.57, None), "c": (1, "café"), LONG: (0, "bad")}
ROWS = [
    ["task", "score", "answer"],
    ["00042", 1, "benign"],
    ["t-2", 0.57],
    ["t-3", None, "café"],
    ["t-4", 0, "bad"],
]


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "t.db") as store:
        for id, task in zip(LABELS, ["00042", "t-2", "t-3", "t-4"], strict=True):
            choices = ["benign", "bad"] if task == "t-4" else None
            store.add(run(id, task=Task(id=task, choices=choices), answer="Café"))
        yield store


def saved(store, content, name="labels.csv"):
    path = store.path.with_name(name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def labels(store):
    return {each.id: (each.score.outcome, each.score.answer) for each in store.trajectories(scored=True)}


def workbook(*sheets, cells=(), formats=(), edit=None, hide=False):
    book = Workbook()
    book.remove(book.active)
    for number, rows in enumerate(sheets or [ROWS], 1):
        sheet = book.create_sheet(f"week {number}")
        for row in rows:
            sheet.append(row)
    for place, value in dict(cells).items():
        sheet[place] = value
    for place, number_format in dict(formats).items():
        sheet[place].number_format = number_format
    if hide:
        sheet.sheet_state = "hidden"
    book.save(file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    if edit:
        assert any(edit[0] in data for data in members.values())
        members = {name: data.replace(*edit) for name, data in members.items()}
    return zipped(members)


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


OBJECTS = [dict(zip(ROWS[0], row, strict=False)) for row in ROWS[1:]]
SAME = {
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32-le")
    },
    "unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "sep line": "sep=;\r\n" + SEMICOLONS,
    "quoted decimal comma": CLEAN.replace("0.57", '"0,57"'),
    "title": '"Verdicts, week 3;;\nscore: see below;;\n;;\n\n' + SEMICOLONS,
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "headings": CLEAN.replace("task,score,answer", " Task ID ,SCORE\xa0,Answer"),
    "id column": CLEAN.replace("task", "id").replace("t-2", "b").replace("t-4", LONG[:12]),
    "extra columns": "".join(f'{n},"two\nlines",{line},\n' for n, line in enumerate(CLEAN.splitlines())),
    "spaces": CLEAN.replace(",", " , "),
    "words": CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",no,"),
    "other words": CLEAN.replace(",1,", ",Yes,").replace(",0,", ",FALSCH,"),
    "percentages": SEMICOLONS.replace(";1;", ";100%;").replace("0,57", "57,0\xa0%"),
    "guarded zeros": CLEAN.replace("00042", '="00042"'),
    "joined": CLEAN + "\ufeff" + CLEAN,
    "two halves of a label": CLEAN.replace("00042,1,benign", "00042,1,\n00042,,benign"),
    "jsonl": "\n\n".join(map(json.dumps, OBJECTS)).encode("utf-16"),
    "json array": json.dumps(OBJECTS, indent=1),
    "xlsx": workbook(),
    "xlsx formats": workbook(cells={"A2": 42, "B2": True, "B5": False}, formats={"A2": "00000", "B3": "0%"}),
    "xlsx title and notes": workbook([["read me"]], [["Verdicts"], [], *[[None, *row] for row in ROWS]]),
    "xlsx hidden sheet": workbook(ROWS, [ROWS[0], ["t-2", 1]], hide=True),
    "xlsx formula": workbook(cells={"B3": "=57/100"}, edit=(b"</f><v />", b"</f><v>0.57</v>")),
    "xlsx wrong size": workbook(edit=(b'ref="A1:C5"', b'ref="A1:A1"')),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", SAME)
def test_a_sheet_gives_the_same_labels_however_it_was_saved(store, way):
    done = store.label(saved(store, SAME[way]))
    assert (labels(store), done.labelled, done.unknown) == (LABELS, 4, [])


def test_windows_1252_is_read_with_a_warning(store):
    with pytest.warns(TracegymWarning, match="Windows-1252, as in 'café'"):
        store.label(saved(store, SEMICOLONS.encode("cp1252")))
    assert labels(store) == LABELS


BAD = {
    "word": (CLEAN + "t-9,maybe,\n", r"labels\.csv, row 6: the score 'maybe' is not a number"),
    "nan": (CLEAN + "t-9,NaN,\n", "row 6: the score 'NaN'"),
    "scale": (CLEAN + "t-9,85,\n", "row 6: the score '85' is outside 0 to 1"),
    "after a tall row": (CLEAN + 't-8,1,"a\nb"\nt-9,-1,\n', r"row 7 \(line 8\): the score '-1'"),
    "no id": (CLEAN + ",1,\n", "row 6: the score '1' has no task or id"),
    "error": (CLEAN + "t-9,,#N/A\n", "row 6: the answer '#N/A'"),
    "conflict": (CLEAN + "t-2,1,\n", "row 6: the score '1' conflicts with '0.57' .*row 3"),
    "conflicting answers": (CLEAN + "t-3,,tea\n", "row 6: the answer 'tea' conflicts"),
    "conflict by short id": (f"id,score\n{LONG},1\n{LONG[:12]},0\n", "row 3: .* conflicts"),
    "other task": ("id,task,score\na,00042,1\nb,t-3,1\n", "row 3: the task 't-3' is not that of the run 'b'"),
    "not a choice": (CLEAN.replace("bad", "bda"), "row 5: the answer 'bda' .* benign, bad"),
    "bare decimal comma": (CLEAN.replace("0.57", "0,57"), "row 3: 't-2,0,57,' has more cells"),
    "open quote": (CLEAN.replace("0.57,", '0.57,"oops'), "row 3: .* quote that is not closed"),
    "lost zeros": (CLEAN.replace("00042", "42"), "row 2: the task '42' .* '00042'.* drops leading zeros"),
    "letter case": (CLEAN.replace("t-3", "T-3"), "row 4: the task 'T-3' .* has 't-3'"),
    "rounded": (CLEAN + "1.23457E+17,1,\n", "row 6: .* rounded"),
    "no header": (CLEAN.replace("task", "ticket"), "no header with a column named task or id.*ticket,score"),
    "two scores": ("task,score,Score\nt-2,1,0\n", "row 1: there are two columns for score"),
    "empty": ("", "it is empty"),
    "only a header": ("task,score\nt-2,\n", "no score or answer below"),
    "binary": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\xff\xd8\xd8\0\0\0\0\0\0\x01", "is not text"),
    "nul": (CLEAN.replace("bad", "b\0ad"), "line 5 has a NUL"),
    "comment in json": ('// verdicts\n{"task": "t-2", "score": 1}', "line 1: '// verdicts' is not JSON"),
    "cut json": ('{"task": "t-2", "score": 1}\n{"task": "t-3", "sco', "line 2: .* is not JSON"),
    "json value": (
        '{"task": "t-2", "score": 1}\n{"task": "t-3", "score": [1]}',
        r"line 2: the score '\[1\]'",
    ),
    "json keys": ('{"task": "t-2", "verdict": 1}', "score or answer"),
    "xls": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), r"\.xls.*Save it as \.xlsx"),
    "ods": (zipped({"mimetype": "application/vnd.oasis.opendocument.spreadsheet"}), r"\.ods.*as \.xlsx"),
    "cut xlsx": (workbook()[:900], "not a readable xlsx"),
    "broken sheet": (workbook(edit=(b"</sheetData>", b"</oops>")), "not a readable xlsx"),
    "xlsx lost zeros": (workbook(cells={"A2": 42}), "sheet 'week 1', row 2: the task '42' .* leading zeros"),
    "xlsx long number": (workbook(cells={"A3": 123456789012345678}), "row 3: .* rounded"),
    "xlsx error": (workbook(cells={"B3": "#DIV/0!"}), "row 3: the score '#DIV/0!'"),
    "xlsx formula": (workbook(cells={"B3": "=1/2"}), "row 3: the score '=1/2' .* never computed"),
    "xlsx placeholder": (
        workbook(cells={"B3": "=1/2"}, edit=(b"</f><v />", b"</f><v>0</v>")),
        "never computed",
    ),
    "two worksheets": (workbook(ROWS, ROWS), "'week 1', 'week 2'. Choose one with --sheet"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_sheet_changes_nothing_and_the_message_names_the_cause(store, fault):
    content, cause = BAD[fault]
    store.score("a", 0.25)
    with pytest.raises(InputError, match=cause):
        store.label(saved(store, content, "labels.jsonl" if "json" in fault else "labels.csv"))
    assert labels(store) == {"a": (0.25, None)}


def test_a_number_that_could_be_two_ids_is_refused_and_text_is_not(store):
    store.add(run("d", task=Task(id="42")))
    with pytest.raises(InputError, match="could also be '00042'"):
        store.label(saved(store, workbook([ROWS[0], [42, 1]])))
    store.label(saved(store, workbook([ROWS[0], ["42", 1]])))
    assert labels(store) == {"d": (1, None)}


def test_sheets_past_the_limits_are_refused(store, monkeypatch):
    with pytest.raises(InputError, match="larger than 32 MiB"):
        store.label(saved(store, bytes(33 << 20)))
    with pytest.raises(InputError, match="unpacks to more than 128 MiB"):
        store.label(saved(store, zipped({"xl/workbook.xml": bytes(129 << 20)})))
    monkeypatch.setattr(tables, "MAX_ROWS", 3)
    with pytest.raises(InputError, match="more than 3 rows"):
        store.label(saved(store, CLEAN))


def test_the_row_of_a_run_wins_over_that_of_its_task(store):
    store.add(run("again", task=Task(id="t-2"), answer="tea"))
    store.label(saved(store, "id,task,score,answer\nb,t-2,0.5,\n,t-2,,tea\n"))
    assert labels(store) == {"b": (0.5, "tea"), "again": (1, "tea")}


def test_the_command_lists_unknown_ids_and_applies_the_rest(store):
    store.score("b", 1)
    path = saved(store, CLEAN + "gone,1,\n\x1b[2J,0,\ngone,1,\nlater,,\n")
    done = as_json("label", path, "--store", store.path)
    assert done == {"rows": 7, "labelled": 4, "corrected": 1, "blank": 1, "unknown": ["gone", "\x1b[2J"]}
    assert labels(store) == LABELS
    assert traces("label", path, "--store", store.path).stdout.splitlines() == [
        "Labelled 4 runs from 7 rows.",
        "Skipped 1 row with neither score nor answer.",
        f"2 unknown ids, not in {store.path}:",
        "  gone",
        r"  \x1b[2J",
    ]


def test_the_command_takes_a_worksheet_and_refuses_what_it_cannot_use(store, tmp_path):
    path = saved(store, workbook([ROWS[0], ["t-2", 1]], ROWS), "labels.xlsx")
    play(open_recorder(tmp_path / "t.jsonl"), run("a"))
    for arguments, cause in (
        ([path, "--store", store.path, "--sheet", "week 9"], "Choose from 'week 1', 'week 2'"),
        ([tmp_path / "absent.csv", "--store", store.path], "No such file"),
        ([path, "--store", tmp_path / "absent.db"], "There is no store"),
        ([path, "--store", tmp_path / "t.jsonl"], "traces merge"),
    ):
        result = traces("label", *arguments)
        assert result.exit_code == 2 and cause in result.stderr
    assert as_json("label", path, "--store", store.path, "--sheet", "Week 2")["labelled"] == 4
    assert labels(store) == LABELS


def test_a_code_fence_around_the_table_is_no_row(store):
    done = store.label(saved(store, f"```csv\n{CLEAN}```\n"))
    assert (done.blank, labels(store)) == (0, LABELS)
