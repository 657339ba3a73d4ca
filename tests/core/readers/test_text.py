import io
import json
import subprocess
import sys

import pytest

from tracegym import InputError
from tracegym.core.readers.text import decode, decode_json, is_undecoded

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
WESTERN = (
    "task;answer\nt-1;café",
    "name: é",
    "Übersicht März\n\ntask;score\n1;0,5\n",
    "\u201cLabels\u201d\ntask,answer\n1,5 €\n",
    "task,answer\n1,ÉÀÈÙÂÊÎ\n",
)


def stream(data):
    return decode_json(io.BufferedReader(io.BytesIO(data)))


@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_is_read_with_or_without_a_mark_and_is_no_guess(encoding):
    for text in (
        *WESTERN,
        "task,score\n1,1\n",
        "prompt,answer\n" + "この通信は安全ですか、それとも危険ですか,安全\n" * 30,
        "审核结果\ntask,answer\n1,良性\n",
        "task,answer\n1,Привет 🔍\n",
    ):
        assert decode("a.csv", text.replace("\n", "\r\n").encode(encoding)) == (text, False)


def test_a_short_file_may_end_in_the_mark_of_dos():
    assert decode("a.csv", "task,answer\r\n1,Müller\r\n\x1a".encode("cp1252")) == (
        "task,answer\n1,Müller\n",
        True,
    )


def test_windows_1252_is_read_as_a_guess_however_late_it_shows():
    for text in (*WESTERN, "t,ok\n" * 100_000 + "u,naïve\n"):
        assert decode("a.csv", text.encode("cp1252")) == (text, True)


def test_the_colour_codes_of_a_log_do_not_make_it_binary():
    assert decode("a.csv", b"prompt\n\x1b[31mred\x1b[0m\n\x1a").text == "prompt\n\x1b[31mred\x1b[0m\n"


@pytest.mark.parametrize("data", [b"a,b\n1,\x81\n", "a,b\n1,2\n".encode("utf-16")[:-1], b"a,b\n1,\0\n"])
def test_what_is_no_text_is_refused(data):
    with pytest.raises(InputError, match=r"a\.csv is not text"):
        decode("a.csv", data)


@pytest.mark.parametrize("encoding", UNICODE)
def test_json_is_streamed_in_any_unicode(encoding):
    assert list(stream('{"名": "🔍"}\r\n[]\r'.encode(encoding))) == ['{"名": "🔍"}\n', "[]\n"]


def test_the_zeros_that_a_crash_leaves_at_the_start_are_no_wide_encoding():
    assert list(stream(bytes(8) + b"\n{}"))[1] == "{}"


@pytest.mark.parametrize(
    "data", [b'["\xe9"]\n["\xc3\xa9"]', '["\ud83d"]\n["é"]'.encode("utf-16", "surrogatepass")]
)
def test_a_bad_byte_spoils_only_its_own_line(data):
    bad, good = stream(data)
    with pytest.raises(json.JSONDecodeError) as caught:
        json.loads(bad)
    assert is_undecoded(caught.value)
    assert json.loads(good) == ["é"]


def test_the_libraries_for_workbooks_and_encodings_are_loaded_only_when_needed():
    code = "import sys, tracegym.core.readers.tables; assert not {'openpyxl', 'chardet'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
