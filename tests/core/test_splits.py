"""Repeats of one alert are on one side of the split, and a checkpoint that saw one is not measured on any."""

import json
import random
import string
import uuid
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import tracegym
from tests import tiny
from tests.stores import recording, store_of
from tracegym import Benchmark, Task
from tracegym.core.checkpoint import Checkpoint, Stage
from tracegym.core.hashing import value_hash
from tracegym.core.overlap import marks_of, overlap_of
from tracegym.core.settings import SFTSettings
from tracegym.core.specs import open_benchmark
from tracegym.core.splits import Splits, by_hash, likeness, wording
from tracegym.core.trajectory import SPLITS
from tracegym.recorders.redaction import Redactor
from tracegym.recorders.redaction.placeholders import Key
from tracegym.trainers.sft.selection import Selection

TIMES = [
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y-%m-%d %H:%M:%S,%f",
    "%Y-%m-%dT%H:%M:%S.%f+05:30",
    "%b %e %H:%M:%S",
    "[%d/%b/%Y:%H:%M:%S -0700]",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%a %b %e %H:%M:%S UTC %Y",
    "%m/%d/%Y %I:%M:%S %p",
    "%A, %B %d, %Y at %H:%M",
    "%d.%m.%Y %H:%M",
    "%m/%d-%H:%M:%S.%f",
    "%Y%m%dT%H%M%SZ",
    "time:%H:%M:%S",
    "%Y/%m/%d",
    "ts=%s",
    '"timestamp": %s000',
    "audit(%s.%f:77)",
]
IDS = {
    "uuid": lambda noise: str(uuid.UUID(int=noise.getrandbits(128))),
    "guid": lambda noise: f"{{{str(uuid.UUID(int=noise.getrandbits(128))).upper()}}}",
    "hex": lambda noise: f"{noise.getrandbits(128):032x}",
    "prefixed": lambda noise: f"evt_{noise.getrandbits(80):020x}",
    "short-request": lambda noise: f"req-{noise.getrandbits(32):08x}",
    "request": lambda noise: (
        "request_id=" + "".join(noise.choices(string.ascii_letters + string.digits, k=20))
    ),
    "nanoid": lambda noise: (
        "alertId: aB3" + "".join(noise.choices(string.ascii_letters + "0123456789_-", k=9))
    ),
    "container": lambda noise: f"container_id={noise.getrandbits(256):064x}",
    "ulid": lambda noise: "01" + "".join(noise.choices("0123456789ABCDEFGHJKMNPQRSTVWXYZ", k=24)),
}


def moment(noise):
    return datetime(2025, 1, 1, tzinfo=UTC) + timedelta(seconds=noise.uniform(0, 7e7))


def kinds_among(parts):
    """In a prompt, and after a line's end in a structured input."""
    as_text = {likeness(Task(id="t", prompt=f"{each} failed login for ana")) for each in parts}
    as_input = {likeness(Task(id="t", input={"log": f"failed login for ana\n{each}"})) for each in parts}
    return len(as_text), len(as_input)


@pytest.mark.parametrize("form", TIMES)
def test_a_time_does_not_tell_tasks_apart(form):
    noise = random.Random(0)
    assert kinds_among([moment(noise).strftime(form) for _ in range(200)]) == (1, 1)


@pytest.mark.parametrize("form", IDS)
def test_a_random_id_does_not_tell_tasks_apart(form):
    noise = random.Random(0)
    assert kinds_among([IDS[form](noise) for _ in range(200)]) == (1, 1)


@pytest.mark.parametrize(
    "text",
    [
        "Alert 17 is on the list",
        "ticket 1767225600123 was opened today",
        "event_id=4625 with status 0xC000006D",
        "from 10.0.0.7:22 to host-17:22 by ssh",
        "from 00:11:22:33:44:55 and fe80::12:34 on the wire",
        "CVE-2021-44228 in version 2.14.1 of log4j",
        "The file has the sha256: " + "9f3a" * 16,
        f"Is {'9f3a' * 16} known malware?",
        "Is the file 44d88612fea8a8f36de82e1278abb02f known malware?",
        "user_id: MargaretHamilton has signed in",
        "Please decode this hex: 48656c6c6f21",
        "mail from [EMAIL_90c4e2f1ab36] was held",
        "called CreateRemoteThreadEx on WIN10DESKTOP01 twice",
        "Triage alert 3f2b8c1e-7a4d-4e9b-8c55-0d1e2f3a4b5c",
    ],
)
def test_anything_else_tells_tasks_apart_and_keeps_its_side(text):
    for task in (Task(id="t", prompt=text), Task(id="t", input=text)):
        assert likeness(task) == wording(task)


def test_an_input_with_escapes_and_no_time_keeps_its_side():
    task = Task(id="t", input={"log": "café\nlogin\tfailed"})
    assert likeness(task) == wording(task)


def test_a_task_that_is_its_own_group_stands_alone():
    ids = [str(uuid.UUID(int=number)) for number in range(50)]
    tasks = [Task(id=id, prompt=f"Look up the alert {id}, and give a verdict.") for id in ids]
    alone = [task.model_copy(update={"group": task.id}) for task in tasks]
    assert (len({*map(likeness, tasks)}), len({*map(likeness, alone)})) == (1, 50)
    assert {*map(Splits().of, alone)} == set(SPLITS)


def alerts(count, users):
    noise = random.Random(0)
    return [
        Task(
            id=f"a{n}", prompt=f"{moment(noise):%FT%TZ} {IDS['uuid'](noise)} failed login for user{n % users}"
        )
        for n in range(count)
    ]


def sides(spec, key):
    found, benchmark = defaultdict(set), open_benchmark(spec)
    for task in (task for split in SPLITS for task in benchmark.tasks(split, 0)):
        found[key(task)].add(task.split)
    return list(found.values())


def as_store(tasks, folder):
    return f"store:{store_of(folder / 's.db', (recording(n, task=task) for n, task in enumerate(tasks)))}"


def as_file(tasks, folder):
    rows = [task.model_dump(include={"id", "prompt", "group"}) | {"answer": "yes"} for task in tasks]
    (folder / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return f"tasks:{folder / 'quiz.jsonl'}"


@pytest.mark.parametrize("saved", [as_store, as_file])
def test_repeats_are_on_one_side(saved, tmp_path):
    found = sides(saved(alerts(150, 50), tmp_path), lambda task: task.prompt.split()[-1])
    assert list(map(len, found)) == [1] * 50


@pytest.mark.parametrize("saved", [as_store, as_file])
def test_a_group_is_on_one_side(saved, tmp_path):
    tasks = [Task(id=f"a{n}", prompt=f"Question {n}", group=f"case-{n % 40}") for n in range(120)]
    assert list(map(len, sides(saved(tasks, tmp_path), lambda task: task.group))) == [1] * 40


def test_groups_that_share_a_repeat_in_a_task_file_are_on_one_side(tmp_path):
    tasks = [task.model_copy(update={"group": task.id + "-case"}) for task in alerts(80, 40)]
    assert list(map(len, sides(as_file(tasks, tmp_path), lambda task: task.prompt.split()[-1]))) == [1] * 40


def test_tasks_with_one_prompt_and_other_files_keep_their_sides(tmp_path):
    rows = [{"prompt": "What is the flag here?", "answer": "x", "files": {"a": f"{n}\n"}} for n in range(40)]
    (tmp_path / "quiz.json").write_text(json.dumps(rows))
    benchmark = open_benchmark(f"tasks:{tmp_path / 'quiz.json'}")
    for task in (task for split in SPLITS for task in benchmark.tasks(split, 0)):
        assert task.split == by_hash(wording(task.model_copy(update={"input": benchmark.fingerprint(task)})))


def trained_earlier(tasks, remembers=True):
    """As SFT wrote a checkpoint while a task was known by its wording, and the tasks that it saw."""
    seen = [task for task in tasks if by_hash(wording(task)) == "train"]
    data = {"task_marks": [value_hash("prompt", wording(task))[:12] for task in seen]} if remembers else {}
    return Checkpoint(base_model="base", recipe=[Stage(name="sft", settings={}, data=data, history=[])]), seen


@pytest.mark.parametrize(("saved", "remembers"), [(as_store, True), (as_store, False), (as_file, True)])
def test_a_checkpoint_of_the_earlier_split_is_known_to_have_seen_repeats(saved, remembers, tmp_path):
    benchmark = open_benchmark(saved(tasks := alerts(400, 200), tmp_path))
    checkpoint, seen = trained_earlier(tasks, remembers)
    test, users = list(benchmark.tasks("test", 0)), {task.prompt.split()[-1] for task in seen}
    expected = [task.id for task in test if task.prompt.split()[-1] in users]
    assert set(expected) - {task.id for task in seen} and len(expected) < len(test)
    assert overlap_of(checkpoint, test, benchmark).tasks == expected


def test_a_repeat_with_no_label_counts_as_seen(tmp_path):
    tasks = alerts(80, 40)
    runs = [recording(n, task=task, **({"score": None} if n < 40 else {})) for n, task in enumerate(tasks)]
    benchmark = open_benchmark(f"store:{store_of(tmp_path / 's.db', runs)}")
    checkpoint, seen = trained_earlier(tasks[:40])
    test = list(benchmark.tasks("test", 0))
    expected = [task.id for task in test if tasks[int(task.id[1:]) - 40] in seen]
    assert overlap_of(checkpoint, test, benchmark).tasks == expected != []


def test_a_task_is_known_if_its_redacted_copy_was_trained_on(tmp_path):
    tasks = [Task(id=f"a{n}", prompt=f"Report from user{n}@corp-mail.org") for n in range(60)]
    benchmark, redact = open_benchmark(as_store(tasks, tmp_path)), Redactor(key=Key("k" * 16)).value
    checkpoint, seen = trained_earlier(map(redact, tasks))
    test = list(benchmark.tasks("test", 0))
    expected = [task.id for task in test if task.id in {each.id for each in seen}]
    assert overlap_of(checkpoint, test, benchmark, redact=redact).tasks == expected != []


def test_eval_does_not_run_a_task_whose_redacted_copy_was_trained_on(tmp_path):
    tasks = [Task(id=f"a{n}", prompt=f"Report from user{n}@corp-mail.org") for n in range(40)]
    spec, folder = as_store(tasks, tmp_path), tiny.saved(tmp_path / "tuned")
    checkpoint, seen = trained_earlier(map(Redactor().value, tasks))
    checkpoint.write(Path(folder))
    result = tracegym.evaluate(spec, folder, max_tokens=1, max_turns=1)
    assert result.overlap.tasks and result.results
    assert not {each.task for each in result.results} & {task.id for task in seen}


def trained_now(tasks):
    return Checkpoint(
        base_model="base", recipe=[Stage(name="sft", settings={}, data=marks_of(tasks), history=[])]
    )


def test_a_new_checkpoint_knows_repeats_from_another_store_and_none_of_its_own_test_split(tmp_path):
    tasks = alerts(120, 40)
    benchmark = open_benchmark(as_store(tasks[:80], tmp_path))
    test = list(benchmark.tasks("test", 0))
    assert overlap_of(trained_now(benchmark.tasks("train", 0)), test, benchmark).tasks == []
    assert overlap_of(trained_now(tasks[80:]), test, benchmark).tasks == [task.id for task in test]


def test_an_endless_benchmarks_random_values_are_new_problems():
    class Reversing(Benchmark):
        def tasks(self, split, seed):
            noise = random.Random(split)
            while True:
                yield Task(id=split, prompt=f"Write this text backwards: {IDS['hex'](noise)}", split=split)

        def verify(self, task, environment, answer):
            return answer == task.prompt.split()[-1][::-1]

    train, test = (next(Reversing().tasks(split, 0)) for split in ("train", "test"))
    assert overlap_of(trained_now([train]), [test], Reversing()).tasks == []


def test_an_old_rollout_of_a_task_that_is_now_held_out_is_not_imitated():
    runs = [recording(n, task=task) for n, task in enumerate(alerts(20, 20))]
    for n, run in enumerate(runs[:]):
        runs.append(
            recording(n, 1, task=run.task.model_copy(update={"split": "train", "recorded_in": run.id}))
        )
    choice = Selection(runs, SFTSettings())
    taken = [choice.why_not(run) is None for run in runs]
    assert taken[:20] == taken[20:] and not all(taken)


def test_a_run_that_is_left_out_gives_the_train_split_nothing_and_stays_in_the_others(tmp_path):
    path = store_of(tmp_path / "s.db", [*map(recording, range(30)), recording(0, 1, tool_results=[])])
    before = open_benchmark(f"store:{path}")
    assert "a0" in {task.id for task in before.tasks("train", 0)}
    with tracegym.Store(path) as store:
        for number in range(30):
            store.leave_out(f"run-{number}-0")
    after = open_benchmark(f"store:{path}")
    [task] = after.tasks("train", 0)
    assert (task.recorded_in, after.recorded_results(task)) == ("run-0-1", [])
    assert [task.id for task in after.tasks("test", 0)] == [task.id for task in before.tasks("test", 0)]


def test_corrections_of_a_task_that_is_left_out_are_not_imitated():
    runs = [recording(0, tags={"training": "left out"}), recording(1)]
    for n, run in enumerate(runs[:]):
        task = run.task.model_copy(update={"split": "train", "recorded_in": run.id})
        runs.append(recording(n, 1, task=task, tags={"stage": "dagger"}))
    choice = Selection(runs, SFTSettings(hold_out=False))
    assert [choice.why_not(run) is None for run in runs] == [False, True, False, True]
