"""The CVE example, on made-up checkouts."""

import json
import runpy
import sys
from pathlib import Path

import pytest

import tracegym

EXAMPLE = Path(__file__).parents[2] / "examples" / "cve_to_cwe"
TITLES = {
    "CWE-89": "CWE-89 Improper Neutralization of Special Elements ('SQL Injection')",
    "CWE-787": "CWE-787: Out-of-bounds Write",
    "CWE-121": "CWE-121 Stack-based Buffer Overflow",
    "CWE-1": "SQL Injection",
}
LOGIN = "SQL injection in the login form of Acme Shop 1.2 lets remote guests read every order"
TEST = [
    ("CVE-2024-1", LOGIN, "CWE-89"),
    ("CVE-2024-2", "A buffer overflow in Zip 1.0 corrupts memory", "CWE-787"),
    ("CVE-2024-3", "A buffer overflow in Zip 2.0 corrupts memory", "CWE-787"),
]
OLDER = [
    ("CVE-2021-1", "Blog has SQL injection through its search query", "CWE-89"),
    ("CVE-2021-2", "Long names overflow a buffer of Player", "CWE-787"),
]
RECENT = [
    ("CVE-2024-1", "The record was reworded entirely", ["CWE-89"]),
    ("CVE-2024-10", LOGIN.replace("Shop", "Store"), ["CWE-89"]),
    ("CVE-2024-11", "Blog has SQL injection through its tag query", ["CWE-89"]),
    ("CVE-2024-12", "An unusual weakness", ["CWE-1"]),
    ("CVE-2024-13", "Two weaknesses at once", ["CWE-89", "CWE-787"]),
    ("CVE-2024-14", "Nobody labelled this", []),
    ("CVE-2024-20", "Router firmware: stack buffer overflow, memory damaged", ["CWE-121"]),
    ("CVE-2024-21", "Wiki editors can cause SQL injection", ["CWE-89"]),
    ("CVE-2024-22", "Crafted fonts overflow heap memory", ["CWE-787"]),
]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_tsv(path, *rows):
    write(f"bench/{path}.tsv", "".join("\t".join(row) + "\n" for row in rows))


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, cves in (("cti-rcm", TEST), ("cti-rcm-2021", OLDER)):
        rows = ((f"https://example.org/{id}", text, cwe) for id, text, cwe in cves)
        write_tsv(f"data/{name}", ("URL", "Description", "GT"), *rows)
    answers = ("CWE-89", "cwe-89"), ("CWE-787", "Error"), ("CWE-787", "CWE-787")
    write_tsv("evaluation/responses/cti-rcm-responses", ("GT", "Big-1.5"), *answers)
    for id, text, cwes in RECENT:
        labels = {"problemTypes": [{"descriptions": [{"cweId": c, "description": TITLES[c]} for c in cwes]}]}
        cna = {"descriptions": [{"lang": "en", "value": text}]}
        containers = {"cna": cna, "adp": [labels]} if id == "CVE-2024-21" else {"cna": cna | labels}
        write(f"records/2024/0xxx/{id}.json", json.dumps({"containers": containers}))

    def run(name, line):
        monkeypatch.setattr(sys, "argv", [name, *line.split()])
        runpy.run_path(str(EXAMPLE / name), run_name="__main__")

    return run


def test_test_cves_their_copies_and_repeats_are_kept_out_of_training(script, capsys):
    script("prepare.py", "bench records --validation 1")
    counts = "removed 1 that are in the test set, 1 near-copies of it, 1 of other classes and 1 repeats"
    assert counts in capsys.readouterr().out
    tasks = json.loads(Path("runs/cve-data/tasks.json").read_text())["tasks"]
    assert {task["id"]: task["answers"] for task in tasks if task["split"] != "test"} == {
        **{id: ["sql injection", "CWE-89"] for id in ("CVE-2021-1", "CVE-2024-21")},
        **{id: ["out-of-bounds write", "CWE-787"] for id in ("CVE-2021-2", "CVE-2024-20", "CVE-2024-22")},
    }
    assert tasks[-3]["prompt"] == "sql injection login form acme shop lets remote guests read every order"


def test_the_published_answers_and_the_baseline_pair_with_an_evaluation_of_every_test_cve(script):
    script("prepare.py", "bench records --validation 1")
    script("baseline.py", "runs/cve-data/tasks.json")
    ours = tracegym.evaluate("tasks:runs/cve-data/tasks.json", "expert", tasks=3)
    published = tracegym.compare("runs/cve-data/Big-1.5.csv", ours)
    assert (published.tasks, published.solved_a, published.gained_tasks) == (3, 2, ["CVE-2024-2"])
    assert tracegym.compare("runs/cve-data/linear.csv", ours).solved_a == 3


def test_answers_in_another_order_than_the_test_set_are_refused(script):
    write_tsv("evaluation/responses/cti-rcm-responses", ("GT", "Big"), *[(c, c) for *_, c in TEST[::-1]])
    with pytest.raises(SystemExit, match="not those of the test set"):
        script("prepare.py", "bench records --validation 1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("records bench", "give a checkout of xashru/cti-bench"),
        ("bench bench", "give a checkout of cisagov/vulnrichment"),
        ("bench records", "give a smaller --validation"),
    ],
)
def test_wrong_arguments_are_named(script, capsys, line, message):
    with pytest.raises(SystemExit):
        script("prepare.py", line)
    assert message in capsys.readouterr().err
