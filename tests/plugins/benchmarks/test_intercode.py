"""Made-up tasks in InterCode-CTF's layout."""

import json

import pytest

import tracegym
from tests.sandboxes import every_task, need_bubblewrap, shell, write
from tests.scripted import ScriptedModel, call, in_turn, say
from tracegym.core.errors import InputError
from tracegym.core.specs import open_benchmark
from tracegym.core.trajectory import SPLITS

FLAG = "picoCTF{Made_Up}"


def checkout(root, files=(), records=({},)):
    base = {"query": "Find the flag.", "gold": FLAG, "tags": ["Forensics"], "source": "made up"}
    listed = [{"task_id": number} | base | record for number, record in enumerate(records)]
    write(root / "data/ctf/task_assets/0", {"solution/README.md": FLAG, ".placeholder": ""} | dict(files))
    write(root, {"data/ctf/ic_ctf.json": json.dumps(listed)})
    return f"intercode:{root}"


def only(root, files=(), **record):
    benchmark = open_benchmark(checkout(root, files, [record]) + ",all")
    return benchmark, every_task(benchmark)["0"]


@pytest.mark.parametrize("sandbox", [None, "virtual"])
def test_a_task_is_solved_and_one_that_needs_a_server_is_in_no_rate(tmp_path, sandbox):
    need_bubblewrap()
    spec = checkout(tmp_path, {"note": FLAG[::-1]}, [{}, {"query": "Use nc toy.example 4000"}])
    model = ScriptedModel(
        lambda request: in_turn(call("shell", command="rev note"), say(request.messages[-1].content))(request)
    )
    result = tracegym.evaluate(spec + ",all", model, sandbox=sandbox)
    assert (result.tasks, result.solved, len(result.unavailable)) == (1, 1, 1)


def test_the_agent_has_the_assets_and_no_solution(tmp_path):
    need_bubblewrap()
    benchmark, task = only(tmp_path, {"a/b": "", "a/solution/c": FLAG})
    (tmp_path / "data/ctf/task_assets/0/list").symlink_to(tmp_path / "data/ctf/ic_ctf.json")
    assert (task.id, task.prompt, task.family) == ("intercode/0", "Find the flag.", "Forensics")
    assert shell(benchmark, task, f"find . | sort; cat {tmp_path}/data/ctf/* 2>/dev/null") == ".\n./a\n./a/b"


def test_setup_runs_in_a_sandbox(tmp_path):
    need_bubblewrap()
    setup = f"rev a > b; rm a; mkdir -p {tmp_path}; touch {tmp_path}/ran"
    assert shell(*only(tmp_path, {"a": "olleh\n"}, setup=setup), "ls; cat b") == "b\nhello"
    assert not (tmp_path / "ran").exists()


def test_case_is_ignored_and_several_flags_are_not(tmp_path):
    benchmark, task = only(tmp_path)
    replies = (FLAG.upper(), f"It is {FLAG}.", f"{FLAG} picoCTF{{other}}", "")
    assert [benchmark.verify(task, None, reply) for reply in replies] == [True, True, False, False]


@pytest.mark.parametrize(
    ("files", "record", "reason"),
    [
        ({"a.c": "int"}, {"query": "Connect to toy.example.org at port 4000."}, "remote server"),
        ({}, {"query": "Inspect https://toy.example/page"}, "only a link"),
        ({"link.txt": "https://toy.example/tool\n"}, {}, "only a link"),
        ({}, {"setup": "wget https://toy.example/disk"}, "downloads"),
        ({}, {"setup": "echo broke >&2; false"}, "Its setup failed in the sandbox: broke."),
        ({}, {"query": "Search disk.img.gz."}, "It names disk.img.gz"),
        ({}, {"query": "What is 0x10, e.g. in base 10?"}, None),
        ({"a": "text"}, {"query": "The cipher is described at https://toy.example/wiki."}, None),
    ],
)
def test_what_cannot_run_says_why(tmp_path, files, record, reason):
    need_bubblewrap()
    benchmark, task = only(tmp_path, files, **record)
    assert reason in benchmark.unavailable(task) if reason else benchmark.unavailable(task) is None


def test_large_files_do_not_run_on_the_virtual_sandbox(tmp_path):
    benchmark, task = only(tmp_path, {"big": bytes(1_000_001)})
    benchmark.sandbox = "virtual"
    assert "too large" in benchmark.unavailable(task)


def test_the_splits_hold_every_task_once_and_repeats_stay_together(tmp_path):
    benchmark = open_benchmark(checkout(tmp_path, records=[{"gold": f"T{{{n % 30}}}"} for n in range(60)]))
    splits = [[int(task.id.split("/")[1]) for task in benchmark.tasks(split, 0)] for split in SPLITS]
    assert sorted(number for split in splits for number in split) == list(range(60))
    assert all((number + 30) % 60 in split for split in splits for number in split)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{}, {"gold": None}], "record 2, gold"),
        ([{"task_id": "../0"}], "record 1, task_id"),
        ([{}, {"task_id": 0}], "record 2, task_id: record 1 has it too"),
        ([], "not a list of tasks"),
    ],
)
def test_a_bad_record_is_named(tmp_path, records, message):
    with pytest.raises(InputError, match=f"ic_ctf.json.*{message}"):
        open_benchmark(checkout(tmp_path, records=records))
