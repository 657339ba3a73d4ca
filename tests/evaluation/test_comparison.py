import json
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from scipy.stats import binomtest

import tracegym
from tests.scripted import ScriptedModel, say
from tests.stores import in_split, store_of
from tracegym import Evaluation, InputError, Score, Task, ToolResult, TracegymWarning, Trajectory
from tracegym.app.cli import main
from tracegym.app.cli.results import print_evaluation


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


def evaluation(outcomes, prompt="Q", label=None, **settings):
    runs = [
        Trajectory(
            id=f"r{at}",
            task=Task(id=f"t{at}", prompt=f"{prompt}{at}"),
            status="infra_error" if outcome is None else "done",
            score=None if outcome is None else Score(outcome=outcome, answer=label),
        )
        for at, outcome in enumerate(outcomes)
    ]
    return Evaluation.of(runs, **settings)


def pair(gained, lost, same):
    return evaluation([0] * gained + [1] * (lost + same)), evaluation([1] * gained + [0] * lost + [1] * same)


def save(a, b):
    Path("a.json").write_text(a.to_json())
    Path("b.json").write_text(b.to_json())


def test_the_difference_is_b_minus_a_whatever_the_order_of_the_tasks():
    a, b = pair(12, 3, 35)
    save(a, b.model_copy(update={"results": b.results[::-1]}))
    value = json.loads(run("compare a.json b.json --json").stdout)
    assert [value[key] for key in ("tasks", "difference", "gained", "lost")] == [50, 0.18, 12, 3]
    assert value["p_value"] == pytest.approx(binomtest(12, 15).pvalue)
    assert 0 < value["ci95"][0] < 0.18 < value["ci95"][1]
    assert (value["lost_tasks"], value["verdict"]) == (["t12", "t13", "t14"], None)
    assert tracegym.compare(b, Path("a.json")).difference == -0.18


@pytest.mark.parametrize(
    ("counts", "verdict", "needed", "words"),
    [
        ((0, 0, 73), "yes", None, "? Yes."),
        ((0, 0, 72), "too few tasks", 73, "73 tasks in all would give a yes"),
        ((0, 20, 80), "no", None, "? No."),
        ((2, 8, 92), "too few tasks", None, "no number of tasks would give a yes"),
        ((0, 5, 95), "too few tasks", None, "no number of tasks would give a yes"),
    ],
)
def test_a_margin_gets_yes_no_or_too_few_tasks(counts, verdict, needed, words):
    save(*pair(*counts))
    result = tracegym.compare("a.json", "b.json", margin=0.05)
    assert (result.verdict, result.tasks_needed) == (verdict, needed)
    assert words in run("compare a.json b.json --margin 0.05").stdout


def test_a_task_with_an_infra_error_is_left_out_of_both_and_counted():
    save(evaluation([1, None, 0, 1]), evaluation([None, 1, 1, 1]))
    result = tracegym.compare("a.json", "b.json")
    assert (result.tasks, result.infra_errors, result.difference) == (2, 2, 0.5)
    assert "2 tasks had an infra_error" in run("compare a.json b.json").stdout


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (evaluation([1, 1, 1]), "different tasks: 1 only in B, such as 't2'"),
        (evaluation([1, 1], prompt="Other"), "2 have the same id and other content"),
        (evaluation([1, 1], label="no"), "2 labels changed"),
        (evaluation([None, None]), "No task was scored in both"),
    ],
)
def test_runs_that_cannot_be_paired_are_refused(other, message):
    with pytest.raises(InputError, match=message):
        tracegym.compare(evaluation([1, 0], label="yes"), other)


def test_an_older_file_loads_with_a_warning_and_so_does_another_verifier():
    a, b = pair(3, 1, 4)
    older = a.model_dump(
        include={"tasks", "solved", "rate", "ci95", "infra_errors", "verifier_errors", "statuses", "results"},
        exclude={"results": {"__all__": {"content", "label"}}},
    )
    Path("a.json").write_text(json.dumps(older))
    assert Evaluation(**older).solved == 5
    with pytest.warns(TracegymWarning, match="by their ids alone"):
        assert tracegym.compare("a.json", b).difference == 0.25
    with pytest.warns(TracegymWarning, match="The verifiers differ: the default, and then my:check"):
        tracegym.compare(evaluation([1]), evaluation([1], verifier="my:check"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_as_windows_saves_it_reads_the_same(encoding):
    a, b = pair(3, 1, 4)
    Path("a.json").write_bytes(a.to_json().replace("\n", "\r\n").encode(encoding))
    assert tracegym.compare("a.json", b) == tracegym.compare(a, b)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("", "missing.json b.json", "missing.json cannot be read"),
        ("", ". b.json", ". cannot be read"),
        ("", "bad.json b.json", "it is empty"),
        ("tasks  solved", "bad.json b.json", "is not JSON"),
        ("[]", "a.json bad.json", "bad.json is not an evaluation"),
        ('{"results": [{"task": "t0"}]}', "a.json bad.json", "results.0.outcome"),
        ("", "a.json b.json --margin 5", "0.05 is 5 points"),
        ("", "a.json b.json --margin nan", "The margin is nan"),
    ],
)
def test_bad_input_exits_2(text, line, message):
    save(*pair(1, 1, 1))
    Path("bad.json").write_text(text)
    done = run(f"compare {line}")
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


def test_eval_gives_the_confusion_table_recall_and_the_commonest_answer():
    answers = {0: "malicious", 2: "benign or suspicious"}
    store_of("s.db", (in_split("test", number, answer=answers.get(number)) for number in range(16)))
    lines = run("eval --benchmark store:s.db --model recorded --out a.json").stdout.splitlines()
    value = json.loads(Path("a.json").read_text())
    assert value["confusion"] == {
        "benign": {"benign": 7, "malicious": 1, "suspicious": 0, "(other)": 0},
        "malicious": {"benign": 0, "malicious": 4, "suspicious": 0, "(other)": 0},
        "suspicious": {"benign": 0, "malicious": 0, "suspicious": 3, "(other)": 1},
    }
    assert value["recall"] == {"benign": 7 / 8, "malicious": 1, "suspicious": 3 / 4}
    assert ["suspicious", "0", "0", "3", "1", "75.0%"] in [line.split() for line in lines]
    assert "Always answering 'benign' solves 8/16 (50.0%)." in lines
    constant = tracegym.evaluate("store:s.db", ScriptedModel(lambda _: say("benign")))
    really = json.loads(tracegym.compare(constant, "a.json").model_dump_json())
    tested = {key: really[key] for key in ("difference", "ci95", "gained", "lost", "p_value")}
    assert value["commonest"] == {"answer": "benign", "solved": 8, "rate": constant.rate, **tested}


class Parity(tracegym.Benchmark):
    def tasks(self, split, seed):
        return (Task(id=str(number), prompt=str(number), choices=["even", "odd"]) for number in range(5))

    def verify(self, task, environment, answer):
        return answer == task.choices[int(task.id) % 2]


def test_a_benchmark_with_choices_and_no_label_method_gets_its_labels_from_the_verifier():
    result = tracegym.evaluate(Parity, ScriptedModel(lambda _: say("odd")), tasks=5)
    assert (result.recall, result.commonest.rate) == ({"even": 0, "odd": 1}, 0.6)
    assert tracegym.evaluate("minictf:basic", "expert", tasks=1).confusion is None


def test_a_quiz_whose_tasks_each_have_their_own_options_gets_no_table():
    tasks = [Task(id=str(number), choices=[f"{number}a", f"{number}b"]) for number in range(51)]
    runs = [Trajectory(id=t.id, task=t, score=Score(outcome=1, answer=t.choices[0])) for t in tasks]
    assert (len(Evaluation.of(runs[:50]).confusion), Evaluation.of(runs).confusion) == (50, None)


def test_unrecorded_and_blocked_calls_are_counted_by_tool(capsys):
    sources = [("lookup", "unrecorded")] * 2 + [
        ("lock\x1b", "blocked"),
        ("lookup", "recorded"),
        ("ls", "live"),
    ]
    calls = [ToolResult(name=name, content="", source=source) for name, source in sources]
    result = Evaluation.of([in_split("test", 0, tool_results=calls)])
    assert (result.unrecorded_calls, result.blocked_calls) == (2, 1)
    print_evaluation(result, as_json=False)
    printed = capsys.readouterr().out
    assert "2 tool calls had no recorded result, and got an error: lookup 2." in printed
    assert (
        r"1 calls were blocked (see --live-tools, --allow-host and --allow-programs): lock\x1b 1." in printed
    )


def test_ids_pair_however_their_accents_are_composed():
    runs = [
        Evaluation.of([in_split("test", 0).model_copy(update={"task": Task(id=id)})])
        for id in ("caf\u00e9", "cafe\u0301")
    ]
    assert tracegym.compare(*runs).tasks == 1


def test_tasks_whose_input_is_not_json_can_be_compared():
    inputs = [[{"db": object()}, {1: "a", "b": 2}, {*numbers}] for numbers in ((0, 8), (8, 0))]
    runs = [
        [
            Trajectory(id="r", task=Task(id=str(at), input=each), score=Score(outcome=1))
            for at, each in enumerate(side)
        ]
        for side in inputs
    ]
    assert tracegym.compare(*map(Evaluation.of, runs)).tasks == 3


def test_runs_that_stopped_for_a_person_are_named_among_the_unsolved(capsys):
    paused = in_split("test", 0, status="paused", error="It waits.", score=Score(outcome=0))
    print_evaluation(Evaluation.of([paused]), as_json=False)
    assert "1 paused, counted as unsolved. The first: It waits." in capsys.readouterr().out


def test_eval_writes_where_compare_reads_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    tracegym.evaluate(f"store:{store_of('s.db', [in_split('test', 0)])}", "recorded", out="~/a.json")
    assert tracegym.compare("~/a.json", tmp_path / "home/a.json").tasks == 1
