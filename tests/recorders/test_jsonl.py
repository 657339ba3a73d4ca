"""JSONL traces that were cut off, saved again, or never were traces."""

import json
import re

import pytest

from tests.recorders.samples import begin, investigation, play, run, step
from tracegym import InputError, Store, TracegymWarning
from tracegym.recorders.jsonl import JsonlRecorder
from tracegym.recorders.traces import open_traces


@pytest.fixture
def path(tmp_path):
    play(JsonlRecorder(tmp_path / "t.jsonl"), investigation())
    return tmp_path / "t.jsonl"


def read(path):
    return list(open_traces(path).trajectories())


def test_each_event_is_one_versioned_line_of_strict_json(path):
    events = [json.loads(line, parse_constant=pytest.fail) for line in path.read_bytes().splitlines()]
    assert [each["event"] for each in events] == [
        "start",
        "step",
        "step",
        "tool_result",
        "tool_result",
        "end",
    ]
    assert {(each["tracegym"], each["id"]) for each in events} == {(1, "case-1")}


SAVED = {
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\t\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "joined with itself": lambda text: text.encode("utf-8-sig") * 2,
    "whole numbers with a point": lambda text: (
        re.sub(r"(?<=[:,\[])(\d+)(?=[,\]])", r"\1.0", text).replace("[1.0,1.0,true", "[1,1.0,true").encode()
    ),
    "respaced": lambda text: "\n".join(json.dumps(json.loads(line)) for line in text.splitlines()).encode(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", SAVED)
def test_a_trace_reads_the_same_however_it_was_saved(path, way):
    path.write_bytes(SAVED[way](path.read_text("utf-8")))
    assert read(path) == [investigation()]


@pytest.mark.parametrize("kept", [1, 40, -2])
def test_a_cut_off_line_is_named_and_appending_loses_nothing_more(path, kept):
    begin(JsonlRecorder(path), run("cut", started_at=2e9, steps=[step(), step()]))
    *whole, last = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(whole) + last[:kept])
    expected = [investigation(), run("cut", started_at=2e9, steps=[step()], status="interrupted")]
    with pytest.warns(TracegymWarning, match=r"Line 9 of .*t\.jsonl is cut off"):
        assert read(path) == expected
    play(JsonlRecorder(path), run("next", started_at=3e9))
    with pytest.warns(TracegymWarning, match="Line 9 "):
        assert read(path) == [*expected, run("next", started_at=3e9)]


def test_a_line_cut_at_any_byte_is_skipped(path):
    line = path.read_bytes().splitlines()[1].replace(b"Look", b"\\u0000\\n")
    path.write_bytes(b"\n".join(line[:length] for length in range(1, len(line))))
    with pytest.warns(TracegymWarning, match="is cut off") as warnings:
        assert read(path) == []
    assert len(warnings) == len(line) - 1


def test_a_first_line_cut_inside_a_character_can_be_appended_to(path):
    path.write_bytes('{"tracegym":1,"event":"start","id":"é'.encode()[:-1])
    play(JsonlRecorder(path), run("a"))
    with pytest.warns(TracegymWarning, match="Line 1 "):
        assert read(path) == [run("a")]


@pytest.mark.parametrize(("line", "steps"), [(1, 0), (2, 1)])
def test_a_lost_line_is_reported_and_no_step_gets_a_wrong_history(path, line, steps):
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:line] + lines[line + 1 :]))
    with pytest.warns(TracegymWarning, match=f"'case-1' lacks {2 - steps} of its steps"):
        assert read(path)[0].steps == investigation().steps[:steps]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"tracegym":1', b'"tracegym":2', "Line 1 .* version 2.*Upgrade"),
        (b'"event":"end"', b'"event":"over"', "Line 6 .*event"),
        (b"}\n", b"},\n", "Line 1 .*Extra data"),
        (b"}\n", b",}\n", "Line 1 .*column"),
        (b'"index":1,', b"", "Line 3 .*index"),
        (b'"role":"system"', b'"role":"boss"', "Line 2 .*role"),
        (b"[[0,2]", b"[[0,9]", "Line 3 .*copies 0:9"),
        ("é".encode(), "é".encode("cp1252"), "Line 2 .*not UTF-8"),
    ],
)
def test_a_wrong_event_is_refused_with_its_line(path, old, new, cause):
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match=cause):
        read(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"my notes", "not a tracegym event"),
        (b'{"messages": []}\n', "not a tracegym event"),
        (b'{\n  "a": 1\n}', "not a tracegym event"),
        (b"\x89PNG\0\xff", "not a tracegym event"),
        (b'{"tracegym":2}\n', "Upgrade"),
        ("\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_the_recorder_appends_only_to_a_trace(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        JsonlRecorder(path)
    assert path.read_bytes() == content


def test_the_content_decides_how_a_file_is_read_and_not_its_name(path):
    assert read(path.rename(path.with_suffix(".db"))) == [investigation()]
    with Store(path.with_suffix(".sqlite")) as store:
        store.add(run("a"))
    assert read(store.path.rename(path)) == read(f"sqlite:{path}") == [run("a")]
    with pytest.raises(InputError, match="not a tracegym event"):
        JsonlRecorder(path)
