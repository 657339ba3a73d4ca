"""Files as people save them, damaged ones, and those past a limit."""

import gzip
import io
import json
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

import tracegym
from tests.memory import peak_bytes
from tests.recorders.formats.records import (
    TOOL,
    chat,
    imported,
    imported_text,
    lines,
    said,
    saved,
    stored,
    user,
)
from tracegym import InputError
from tracegym.recorders.formats.files import json_text

RECORDS = [chat("one é"), chat("two 🔍\u2028"), chat("three", reward=1)]
TEXT = lines(*RECORDS)


def zipped(*contents):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number, content in enumerate(contents):
            archive.writestr(f"{number}.json", content)
    return data.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), data := io.BytesIO())
    return data.getvalue()


FORMS = {
    "bom": "\ufeff" + TEXT,
    "joined-boms": "".join("\ufeff" + lines(each) for each in RECORDS),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-be-unmarked": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "blank-lines": "\n \n" + TEXT.replace("\n", "\n\n\t\n"),
    "no-last-newline": TEXT.strip(),
    "pretty": "\n".join(json.dumps(each, indent=2) for each in RECORDS),
    "array": json.dumps(RECORDS),
    "pretty-array": json.dumps(RECORDS, indent=4),
    "wrapped": json.dumps({"data": RECORDS}),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip-members": b"".join(gzip.compress(lines(each).encode()) for each in RECORDS),
    "gzip-utf-16": gzip.compress(TEXT.encode("utf-16")),
    "zstandard-frames": b"".join(zstandard.compress(lines(each).encode()) for each in RECORDS),
    "zip": zipped(lines(RECORDS[0]), json.dumps(RECORDS[1:])),
    "parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_runs_and_ids(form):
    assert imported_text(FORMS[form])[1] == imported(*RECORDS)
    assert [run.task.prompt for run in imported(*RECORDS)] == ["one é", "two 🔍\u2028", "three"]


def test_the_windows_edge_may_fall_anywhere(monkeypatch):
    records = [chat('é🔍\\"' * 9, reward=0.125e-1, n=-12345678, ok=True, nan=float("nan")) for _ in range(3)]
    expected = imported(*records)
    monkeypatch.setattr(json_text, "_AT_ONCE", 20)
    for size in (1, 2, 3, 7, 50):
        monkeypatch.setattr(json_text, "_PIECE", size)
        for text in (lines(*records), json.dumps({"rows": records}, indent=1).replace("\n", "\r\n")):
            assert imported_text(text.encode("utf-16"))[1] == expected


def test_standard_input_may_be_compressed():
    command = [sys.executable, "-m", "tracegym", "traces", "import", "-"]
    subprocess.run(command, input=FORMS["gzip"], check=True, capture_output=True)
    assert stored() == imported(*RECORDS)


def test_parquet_lends_no_tool_the_keys_of_another():
    other = {
        "type": "function",
        "function": {"name": "ping", "parameters": {"properties": {"n": {"minimum": 1}}}},
    }
    runs = imported_text(parquet([chat(), chat(tools=[other])]))[1]
    assert [run.steps[0].tools for run in runs] == [[TOOL], [other]]


def test_columns_may_hold_json_as_text():
    [run] = imported_text(parquet([{key: json.dumps(value) for key, value in chat().items()}]))[1]
    assert run.steps == imported(chat())[0].steps


FAULTS = {
    "syntax": ('{"messages": [}', "not JSON"),
    "cut-in-a-string": ('{"messages": [{"role": "us', "cut off"),
    "cut-before-a-value": ('{"id": 1, "messages":', "not JSON"),
    "prose": ("Traceback (most recent call last):", "not JSON"),
    "number": ("42", "a number, not an object"),
    "role": (json.dumps({"messages": [{"role": "robot", "content": "hi"}]}), "the role 'robot'"),
    "shape": ('{"messages": 7}', "messages is a number, not a list"),
    "empty": ('{"messages": []}', "no messages"),
    "nameless-call": (json.dumps({"messages": [said("", tool_calls=[{"id": "a"}])]}), "call has no name"),
    "deep": ('{"messages": ' + "[" * 200 + "]" * 200 + "}", "more than 128 levels"),
    "endlessly-deep": ("[" * 100_000, "more than 128 levels"),
    "long-number": ('{"n": ' + "9" * 5000 + "}", "digits"),
    "latin-1": (json.dumps(chat("\udce9"), ensure_ascii=False), "not UTF-8"),
    "large": (json.dumps(chat("x" * 2**20)), "limit of 1 MiB"),
    "many-messages": (json.dumps({"messages": [user("a"), said("b")] * 5001}), "10,000 messages"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_record_is_named_and_then_nothing_or_the_rest_is_imported(fault):
    line, cause = FAULTS[fault]
    saved((lines(RECORDS[0]) + "\n" + line + "\n" + lines(*RECORDS[1:])).encode(errors="surrogateescape"))
    with pytest.raises(InputError, match=rf"^in\.jsonl, line 3\b.*{cause}.*--skip-bad"):
        tracegym.import_traces("in.jsonl", max_record_mb=1)
    assert not Path("traces.db").exists()
    done = tracegym.import_traces("in.jsonl", skip_bad=True, max_record_mb=1)
    assert (done.skipped, stored()) == (1, imported(*RECORDS))


@pytest.mark.heavy
@pytest.mark.parametrize("ending", ["", "\n", "\r\n\r\n"])
def test_a_last_line_is_named_wherever_it_is_cut(ending):
    last = json.dumps(chat("é", reward=-0.5e-7, ok=False))
    for size in [*range(1, len(last), 11), *range(len(last) - 32, len(last))]:
        with pytest.raises(InputError, match=r"line 4: it is cut off"):
            imported_text(TEXT + last[:size] + ending)


def test_a_bad_item_of_a_pretty_array_spoils_only_itself():
    text = json.dumps(RECORDS, indent=2, ensure_ascii=False).replace('"two', "two")
    done, runs = imported_text(text, skip_bad=True)
    start = [number for number, line in enumerate(text.split("\n"), 1) if line == "  {"][1]
    assert [each.where.rpartition(", ")[2] for each in done.bad] == [f"line {start}"]
    assert runs == imported(RECORDS[0], RECORDS[2])


def test_an_array_on_one_line_names_the_item_and_says_what_is_lost_with_it():
    with pytest.raises(InputError, match="line 1, item 2: as openai"):
        imported_text(json.dumps([chat(), {"messages": 1}]))
    done, runs = imported_text(json.dumps(RECORDS).replace('"two', "two"), skip_bad=True)
    assert len(runs) == 1
    assert "at item 2" in done.bad[0].reason and "items after it" in done.bad[0].reason


@pytest.mark.parametrize("form", ["gzip", "zstandard-frames", "zip", "parquet", "array", "wrapped"])
def test_a_file_that_lacks_its_end_is_never_taken_for_whole(form):
    with pytest.raises(InputError, match="cut off"):
        imported_text(FORMS[form][:-1] if form != "zip" else FORMS[form][:-30])


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress, zipped, bytes])
@pytest.mark.parametrize("start, filling", [(b'{"messages": "', b"x"), (b"", b" ")])
def test_a_huge_record_is_refused_without_being_read(pack, start, filling):
    saved(pack(start + filling * (48 << 20)))

    def refuse():
        with pytest.raises(InputError, match="limit of 1 MiB"):
            tracegym.import_traces("in.jsonl", max_record_mb=1)

    assert peak_bytes(refuse) < 24 << 20


def test_the_limit_is_on_a_record_and_not_on_the_array_or_object_around_it():
    records = [chat(f"{number} " + "x" * 3000) for number in range(40)]
    for whole in (records, {"name": "set", "data": records}):
        assert imported_text(json.dumps(whole), max_record_mb=0.01)[0].added == 40


def test_a_large_row_of_parquet_is_refused():
    with pytest.raises(InputError, match=r"row.*limit of 1 MiB"):
        imported_text(parquet([chat(), chat("x" * (1 << 20))]), max_record_mb=1)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "form", ["pretty-array", "wrapped", "utf-16", "gzip", "zstandard-frames", "zip", "parquet"]
)
def test_damage_anywhere_is_an_input_error_or_harmless(form):
    noise, whole = random.Random(0), FORMS[form]
    refused = 0
    for _ in range(25):
        data = bytearray(whole if isinstance(whole, bytes) else whole.encode())
        for _ in range(2):
            data[noise.randrange(len(data))] = noise.choice(b'{}[]",:\0\xff\n')
        try:
            refused += imported_text(bytes(data), skip_bad=True)[0].skipped > 0
        except InputError:
            refused += 1
    assert refused


def test_what_is_no_trace_file_gets_its_remedy():
    tracegym.Store("other.db").close()
    for path, remedy in [
        ("missing.json", "No such file"),
        (".", "is a folder"),
        (saved("\n", "empty"), "no records"),
        ("other.db", "traces merge"),
        (saved('{"question": "a", "answer": "b"}'), "none of the formats.*'question', 'answer'"),
        (saved("task,answer\n1,a\n", "in.csv"), "not JSON"),
    ]:
        with pytest.raises(InputError, match=remedy):
            tracegym.import_traces(path, skip_bad=True)
    assert not Path("traces.db").exists()


def test_parquet_without_its_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r'pip install "\.\[parquet\]"'):
        imported_text(FORMS["parquet"])
