"""An interrupted `eval` or `collect` goes on, and never with episodes of another run."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import tracegym
from tests.scripted import ScriptedModel, say
from tracegym import InputError, TracegymWarning
from tracegym.core.protocols import as_model
from tracegym.pipeline.resuming import FOLDER
from tracegym.plugins.models.expert import Expert

APP = """
import asyncio, os, random
from pathlib import Path
import tracegym

class Coins(tracegym.Benchmark):
    def tasks(self, split, seed):
        for n in range(50):
            yield tracegym.Task(id=f"t{n}", prompt=str(n), choices=["heads", "tails"], family="ab"[n % 2])
    def verify(self, task, environment, answer):
        return answer == self.label(task)
    def label(self, task):
        return os.environ.get("LABEL", "heads")
    def fingerprint(self, task):
        return os.environ.get("FILES", "files")

class Guess:
    name = "guess"
    async def complete(self, request):
        with open("calls", "a") as log:
            log.write("x")
        calls, act = Path("calls").stat().st_size, os.environ.get("ACT", "")
        if act and calls == 2:
            raise tracegym.InfraError("Down.")
        if act.isdigit() and calls == 6:
            os.kill(os.getpid(), int(act))
            await asyncio.sleep(600)
        if act == "stop" and calls == 6:
            raise tracegym.InputError("Stopped.")
        said = random.Random(request.random_stream).choice(["heads", "tails"])
        return tracegym.Step.answering(request, tracegym.Message(role="assistant", content=said))

def agent(ctx):
    return os.environ["NEEDED"]
"""
OPTIONS = {"tasks": 5, "attempts": 2, "temperature": 1, "concurrency": 1}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("app.py").write_text(APP)


def evaluate(model="app.py:Guess", benchmark="app.py:Coins", **options):
    """The result, and how many model calls it took."""
    Path("calls").write_text("")
    result = tracegym.evaluate(benchmark, model, **OPTIONS | {"out": "e.json"} | options)
    return result, Path("calls").stat().st_size


def interrupt(**options):
    """Leaves 4 of 10 episodes scored, and one with an infra_error."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="Stopped"):
        patch.setenv("ACT", "stop")
        evaluate(**options)


def essence(result):
    return result.model_dump(exclude={"results": {"__all__": {"trajectory"}}})


@pytest.mark.heavy
@pytest.mark.parametrize(("stop", "store"), [(signal.SIGKILL, "s.db"), (signal.SIGINT, "s.jsonl")])
def test_a_killed_evaluation_ends_as_one_left_alone(stop, store):
    flags = [f"--{name}={value}" for name, value in (OPTIONS | {"out": "e.json", "store": store}).items()]
    # A shell's background job would otherwise ignore Ctrl-C.
    program = "import signal; signal.signal(2, signal.default_int_handler); import tracegym.__main__"
    command = [
        sys.executable,
        "-c",
        program,
        "eval",
        "--benchmark=app.py:Coins",
        "--model=app.py:Guess",
        *flags,
    ]
    done = subprocess.run(command, env=os.environ | {"ACT": str(int(stop))}, capture_output=True, text=True)
    assert done.returncode == (1 if stop == signal.SIGINT else -stop)
    assert ("Run the same command again" in done.stderr) == (stop == signal.SIGINT)
    resumed, calls = evaluate(store=store)
    alone, _ = evaluate(out=None)
    assert calls == 6
    assert 0 < alone.rate < 1
    assert essence(resumed) == essence(alone)
    assert tracegym.Evaluation(**json.loads(Path("e.json").read_text())) == resumed
    scored = {each.id for each in tracegym.open_traces(store).trajectories(scored=True)}
    assert scored == {each.trajectory for each in resumed.results}


def test_a_finished_run_is_done_again_unless_it_is_resumed():
    first, _ = evaluate(store="s.db")
    assert evaluate(store="s.db", resume=True) == (first, 0)
    assert evaluate(store="s.db", resume=True, tasks=6, attempts=3)[1] == 8
    assert evaluate(store="s.db")[1] == 10
    assert len(tracegym.Store("s.db")) == 28


def test_resume_runs_only_the_infra_errors_of_a_finished_run(monkeypatch):
    monkeypatch.setenv("ACT", "fail")
    assert evaluate()[0].infra_errors == 1
    result, calls = evaluate(resume=True)
    assert (result.infra_errors, calls) == (0, 1)


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"temperature": 2}, {"max_turns": 3}, {"system_prompt": "Hm."}, {"resume": False}],
)
def test_other_settings_share_no_episode(change):
    interrupt()
    assert evaluate(**change)[1] == 10


@pytest.mark.parametrize("variable", ["LABEL", "FILES"])
def test_other_tasks_under_the_same_ids_share_no_episode(variable, monkeypatch):
    interrupt()
    monkeypatch.setenv(variable, "tails")
    assert evaluate()[1] == 10


def test_edited_code_shares_no_episode_but_other_concurrency_does():
    interrupt()
    Path("app.py").write_text(APP + "# edited\n")
    assert evaluate()[1] == 10
    Path("app.py").write_text(APP)
    assert evaluate(concurrency=4)[1] == 6


def test_other_weights_in_the_same_folder_share_no_episode(monkeypatch):
    loads = []

    def load(spec, benchmark):
        loads.append(spec)
        return as_model(ScriptedModel(lambda _: say("heads")))

    monkeypatch.setattr("tracegym.pipeline.episodes.open_model", load)
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    Path("model/model.safetensors").write_text("one")
    first, _ = evaluate("model", out="model/e.json", resume=True)
    tracegym.Checkpoint(base_model="base", evaluation={"rate": 1}).write(Path("model"))
    assert (evaluate("model", out="model/e.json", resume=True)[0], len(loads)) == (first, 1)
    Path("model/model.safetensors").write_text("two")
    second, _ = evaluate("model", out="model/e.json", resume=True)
    assert second.provenance.weights != first.provenance.weights
    assert not {each.trajectory for each in first.results} & {each.trajectory for each in second.results}


def test_a_model_object_is_never_taken_for_an_earlier_one():
    with pytest.warns(TracegymWarning, match="weights are not known"):
        runs = [evaluate(ScriptedModel(lambda _, it=it: say(it)), resume=True) for it in ("heads", "tails")]
    assert [result.rate for result, _ in runs] == [1, 0]


def test_a_lambda_is_taken_for_the_same_only_when_asked():
    interrupt(verifier=lambda *_: True, resume=True)
    assert evaluate(verifier=lambda *_: False)[0].rate == 0
    assert evaluate(verifier=lambda *_: True, resume=True)[1] == 6


def test_with_no_destination_nothing_is_written():
    interrupt(out=None)
    assert {path.name for path in Path().iterdir()} <= {"app.py", "calls", "__pycache__"}
    assert evaluate(out=None)[1] == 10


def test_an_episode_that_the_store_lacks_is_run_again():
    first, _ = evaluate(store="s.db", out=None)
    with tracegym.Store("s.db") as store:
        store.delete(first.results[3].trajectory)
    assert evaluate(store="s.db", out=None, resume=True)[1] == 1
    for path in Path().glob("s.db"):
        path.unlink()
    assert evaluate(store="s.db", out=None, resume=True)[1] == 10


@pytest.mark.parametrize("out", [None, "e.json"])
def test_the_text_of_stored_runs_is_kept_only_in_the_store(out):
    def verifier(task, answer, label):
        if task.id == "t0":
            raise ValueError("a private matter")
        return answer == label

    with pytest.warns(TracegymWarning, match="a private matter"):
        first, _ = evaluate(store="s.db", out=out, verifier=verifier, resume=True)
    [path] = Path(FOLDER).iterdir()
    assert not [text for text in ("private matter", "heads", "tails", "t0") if text in path.read_text()]
    assert first.confusion and evaluate(store="s.db", out=out, verifier=verifier, resume=True) == (first, 0)


def test_an_edited_reviewer_shares_no_episode():
    Path("other.py").write_text(APP)
    interrupt(reviewer="other.py:Guess")
    Path("other.py").write_text(APP + "# edited\n")
    assert evaluate(reviewer="other.py:Guess")[1] == 10
    assert evaluate(reviewer="other.py:Guess", resume=True)[1] == 0


def test_a_result_keeps_its_files_mode_and_link():
    Path("e.json").touch(0o600)
    Path("link.json").symlink_to("e.json")
    for out in ("e.json", "link.json"):
        result, _ = evaluate(out=out)
        assert Path("e.json").read_text() == result.to_json()
    assert Path("link.json").is_symlink() and Path("e.json").stat().st_mode & 0o777 == 0o600


def test_a_line_that_a_crash_cut_short_costs_only_its_episode():
    interrupt()
    [path] = Path(FOLDER).iterdir()
    path.write_bytes(path.read_bytes()[:-40])
    assert evaluate()[1] == 7
    assert evaluate(resume=True)[1] == 0


def test_the_same_run_at_the_same_time_is_left_alone():
    import fcntl

    interrupt()
    [path] = Path(FOLDER).iterdir()
    with path.open() as held, pytest.warns(TracegymWarning, match="already writing"):
        fcntl.flock(held, fcntl.LOCK_EX)
        assert evaluate()[1] == 10
    assert evaluate()[1] == 6


@pytest.mark.filterwarnings("ignore:.*never called")
def test_crashes_of_an_agent_that_could_not_start_are_not_kept(monkeypatch):
    with pytest.raises(tracegym.TracegymError, match="crashed in every episode"):
        evaluate(agent="app.py:agent", resume=True)
    monkeypatch.setenv("NEEDED", "heads")
    assert evaluate(agent="app.py:agent", resume=True)[0].rate == 1


def test_a_store_behind_redaction_is_resumed_and_keeps_each_solve_once():
    def collect(**options):
        with closing(tracegym.redacted("s.db")) as store:
            return tracegym.collect(
                "minictf:basic", "expert", store=store, tasks=2, keep_solved=True, **options
            )

    assert [collect().stored, collect().stored] == [2, 0]
    assert collect(resume=True).results == collect(resume=True).results


def test_a_model_object_that_needs_the_benchmark_can_be_stored():
    assert tracegym.collect("minictf:basic", Expert(), store="s.db", tasks=1).solved == 1
