"""Decoys, the service, and the options that choose families."""

import re
from collections import Counter
from itertools import islice

import pytest

from tracegym.core.errors import InputError
from tracegym.core.specs import open_benchmark
from tracegym.plugins.benchmarks.minictf import FAMILIES, MiniCTF
from tracegym.plugins.benchmarks.minictf.families import ALL_FAMILIES, TRAILS


def first(family, count=1):
    tasks = MiniCTF(f"only={family}").tasks("test", 0)
    return list(islice((task for task in tasks if task.family == family), count))


def families(options, split="test"):
    return {task.family for task in islice(open_benchmark(f"minictf:{options}").tasks(split, 0), 100)}


def using(*skills):
    return {family for family in ALL_FAMILIES if set(skills) & set(family.split("+"))}


@pytest.mark.parametrize("family", ["config", "audit", "tally", "tamper", "recover", "metadata"])
def test_the_real_flag_has_no_fixed_place_among_the_decoys(family):
    places = Counter()
    for task in first(family, 60):
        puzzle = MiniCTF().puzzle(task)
        flags = re.findall(rb"flag\{\w+\}", b"".join(v for k, v in puzzle.files.items() if k != "flag.txt"))
        places[flags.index(puzzle.flag.encode())] += 1
    assert len(places) == 3
    assert min(places.values()) >= 10


def test_every_trail_has_a_false_flag_in_plain_sight():
    for family in TRAILS:
        [task] = first(family)
        bait = MiniCTF().puzzle(task).files["flag.txt"].decode()
        assert bait.startswith("flag{")
        assert not MiniCTF().verify(task, None, bait)


@pytest.fixture
def locked():
    """The tools of a task with a lock, the right request, and the files behind it."""
    [task] = first("tally+find+unlock+audit+caesar")
    environment = MiniCTF().open(task)
    [(request, files)] = MiniCTF().puzzle(task).locked.items()
    yield *environment.tools, request, files
    environment.close()


def test_locked_files_exist_only_after_the_right_code(locked):
    shell, service, request, files = locked
    name = next(name for name in files if name.endswith(".txt"))
    assert files[name].decode().strip() != shell(f"cat {name}")
    assert "Not found" in service("open sesame")
    assert service(f" {request.upper()}\n") == service(request) != service("help")
    assert files[name].decode().strip() == shell(f"cat {name}")


def test_one_wrong_code_shuts_the_service_for_that_episode_only(locked):
    shell, service, request, _ = locked
    codes, before = set(re.findall(r"open \w+", shell("grep -h open *.txt"))), shell("ls | wc -l")
    assert len(codes) == 6
    assert request in codes
    assert service(min(codes - {request})) == service(request) == "Wrong code. The service has shut."
    assert shell("ls | wc -l") == before
    [task] = first("tally+find+unlock+audit+caesar")
    assert MiniCTF().open(task).tools[1](request).startswith("look in")


def test_only_tasks_that_need_the_service_are_offered_it():
    for task in islice(MiniCTF().tasks("test", 0), len(ALL_FAMILIES)):
        names = [tool.__name__ for tool in MiniCTF().open(task).tools]
        assert names == (["shell", "service"] if task.family in using("lookup", "unlock") else ["shell"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", set(ALL_FAMILIES)),
        ("basic", set(FAMILIES)),
        ("only=logs+unpack", {"logs+unpack"}),
        ("only=caesar", using("caesar")),
        ("only=ciphers", using("caesar", "substitute")),
        ("only=chains", {family for family in ALL_FAMILIES if "+" in family}),
        (" only = audit , only=find+decode,", using("audit") | {"find+decode"}),
        ("only=archives,basic", using("unpack") & set(FAMILIES)),
    ],
)
def test_options_choose_families(options, expected):
    assert families(options) == families(options, "train") == expected


def test_what_is_held_out_is_in_the_test_split_only():
    options = "hold_out=forensics,hold_out=find+decode"
    rest = set(ALL_FAMILIES) - using("recover", "metadata", "tamper") - {"find+decode"}
    assert families(options, "train") == families(options, "validation") == rest
    assert families(options) == set(ALL_FAMILIES)


@pytest.mark.parametrize("options", ["basic", "only=audit", "hold_out=ciphers"])
def test_a_task_is_the_same_under_any_options(options):
    whole = {task.id: task for task in islice(MiniCTF().tasks("train", 3), 200)}
    for task in islice(MiniCTF(options).tasks("train", 3), 20):
        assert task == whole[task.id]
        assert MiniCTF(options).fingerprint(task) == MiniCTF().fingerprint(task)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("hold_out=ceasar", "Did you mean caesar?"),
        ("only=Ciphers", "Did you mean ciphers?"),
        ("only=logs+unpak", "Did you mean logs+unpack?"),
        ("only=zzz", "The skills are find, decode"),
        ("holdout=caesar", "Did you mean hold_out?"),
        ("basics", "Did you mean basic?"),
        ("hold_out=audit,caesar", "Did you mean only=caesar or hold_out=caesar?"),
        ("only=", "with basic, hold_out=NAME or only=NAME"),
        ("basic=yes", "with basic, hold_out=NAME or only=NAME"),
        ("basic,hold_out=caesar", "hold_out=caesar matches none"),
        ("basic,only=service", "only=service matches none"),
        ("only=audit,hold_out=audit", "no train tasks, since every family is held out"),
    ],
)
def test_a_wrong_option_is_explained(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        families(options, "train")


def test_a_subclass_with_its_own_constructor_has_every_family():
    class Mine(MiniCTF):
        def __init__(self):
            pass

    assert next(Mine().tasks("test", 0)) == next(MiniCTF().tasks("test", 0))
