"""Episodes on one real local Ray cluster, held against the same episodes in process."""

import asyncio
import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray

import tracegym
from tests.manual.pages import ROOT, blocks
from tests.pipeline.ray import apps
from tests.pipeline.ray.runs import collected, doubler, essence, stored
from tests.sandboxes import eventually, need_bubblewrap, processes_with, stand_in_docker
from tests.scripted import ScriptedModel, call, in_turn, say
from tracegym import InfraError, InputError, LimitError, TracegymWarning
from tracegym.core.episode import EpisodeEnded, EpisodeStarted, EventBuffer, Sink, StepAdded, ToolResultAdded
from tracegym.core.rewards import open_rewards
from tracegym.core.specs import open_model
from tracegym.pipeline.agents import AgentSettings, Setup
from tracegym.pipeline.ray.cluster import connect, disconnect
from tracegym.pipeline.ray.driver import RayEpisodes

pytestmark = pytest.mark.heavy

APPS = apps.__file__
LOST = "A Ray worker was lost"


@pytest.fixture(scope="module", autouse=True)
def cluster():
    """Its address. It is started as by a rank of a trainer, with two workers whatever the machine."""
    variables = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}
    with pytest.MonkeyPatch.context() as lasting:
        for name, value in variables.items():
            lasting.setenv(name, value)
        with pytest.MonkeyPatch.context() as rank:
            rank.setenv("RANK", "0")
            rank.setenv("MASTER_ADDR", "127.0.0.1")
            connect("local")
        yield ray.get_runtime_context().gcs_address
        disconnect()


@pytest.fixture
def both(tmp_path):
    """The runs on Ray, once they are known to equal those in process."""

    def both(benchmark, model=None, **options):
        here = collected(tmp_path / "here.db", benchmark, model, **options)
        there = collected(tmp_path / "there.db", benchmark, model, ray="local", **options)
        assert essence(there) == essence(here)
        return there

    return both


def runner_of(benchmark, model, **fields):
    runner = Setup(benchmark, AgentSettings(ray="local")).runner(open_model(model), **fields)
    return runner, [(task, 0) for task in benchmark.tasks("train", 0)]


def test_a_sandboxed_benchmark_gives_the_same_trajectories(both, no_warning):
    runs = both("minictf:basic", "expert", tasks=6)
    assert [(run.solved, run.origin) for run in runs] == [(True, "expert")] * 6


@pytest.mark.parametrize(
    "agent",
    ["plain", "langchain", *(pytest.param(name, marks=pytest.mark.slow) for name in ("autogen", "strands"))],
)
def test_a_stock_agent_on_a_files_benchmark_gives_the_same_trajectories(agent, both):
    assert [run.solved for run in both(f"{APPS}:Doubling", agent=agent)] == [True, True, True, False]


def test_a_task_file_gives_the_same_trajectories(both, tmp_path):
    (tmp_path / "quiz.yaml").write_text("- {prompt: Say a., answer: a}\n- {prompt: Say b., answer: b}\n")
    runs = both(f"tasks:{tmp_path}/quiz.yaml@train", ScriptedModel(lambda _: say("a")))
    assert sorted(run.solved for run in runs) == [False, True]


def test_a_stores_recorded_answers_are_the_same(both, tmp_path):
    with tracegym.episode(
        store=tmp_path / "app.db", task=tracegym.Task(id="1", prompt="Hi", split="train")
    ) as run:
        asked = tracegym.Request(messages=[tracegym.Message(role="user", content="Hi")])
        run.add_step(tracegym.Step.answering(asked, say("yes")))
        run.set_answer("yes")
        run.score(1.0, answer="yes")
    assert [run.answer for run in both(f"store:{tmp_path}/app.db", "recorded")] == ["yes"]


@pytest.mark.parametrize("source", [APPS, apps.__name__])
def test_an_agent_function_keeps_its_roles_its_live_tools_and_the_guard(source, both):
    model = ScriptedModel(in_turn(call("look"), call("wipe", id="call_2"), say("draft")))
    editor = ScriptedModel(lambda _: say("0"))
    options = {"agent": f"{source}:reviewed", "keep": {"editor": editor}, "live_tools": ["look", "lok"]}
    with pytest.warns(TracegymWarning) as said:
        runs = both(apps.Doubling, model, tasks=2, **options)
    assert [(each.name, each.source) for each in runs[0].tool_results] == [
        ("look", "live"),
        ("wipe", "blocked"),
    ]
    assert len(editor.requests) == 4
    texts = [str(each.message) for each in said if each.category is TracegymWarning]
    assert len(texts) == 4 and texts[:2] == texts[2:]
    assert "was blocked" in texts[2] and "It had: double, look, wipe." in texts[3]


def test_a_misspelt_role_is_found_from_what_the_workers_saw(tmp_path):
    model = ScriptedModel(lambda _: say("0"))
    with pytest.raises(InputError, match="Did you mean editor"):
        tracegym.evaluate(
            apps.Doubling, model, tasks=1, agent=apps.reviewed, keep={"editer": model}, ray="local"
        )


def test_a_program_gives_the_same_trajectories(both):
    program = "cmd:" + shlex.join([sys.executable, str(ROOT / "tests/adapters/command/program.py")])
    assert [run.solved for run in both(apps.Doubling, agent=program, tasks=1)] == [True]


def test_a_verifier_a_prompt_and_a_workers_warning_arrive(both):
    with pytest.warns(TracegymWarning, match="The verifier failed") as said:
        runs = both(apps.Doubling, verifier=f"{APPS}:lenient", system_prompt="Be brief.")
    assert len([each for each in said if "no verdict" in str(each.message)]) == 2
    assert [run.solved for run in runs] == [False, True, True, True]
    assert runs[0].steps[0].messages[0].content == "Be brief."


def test_each_failure_of_a_model_ends_the_episode_as_it_does_in_process(both):
    def failing(request):
        errors = [LimitError("too long"), InfraError("down"), OSError("lost"), None]
        if error := errors[int(request.task.prompt)]:
            raise error
        return call("double", n=1)

    runs = both(apps.Doubling, ScriptedModel(failing), max_turns=2)
    assert [run.status for run in runs] == ["truncated", "infra_error", "infra_error", "truncated"]


def test_a_call_that_the_worker_gives_up_is_cancelled_in_the_driver():
    class Silent(ScriptedModel):
        cancelled = 0

        async def complete(self, request):
            try:
                await asyncio.Event().wait()
            finally:
                self.cancelled += 1

    rewards = open_rewards({"judge": {"model": (judge := Silent(None)), "timeout": 1}})[1]
    runner, jobs = runner_of(apps.Doubling(), ScriptedModel(doubler), rewards=rewards)
    with pytest.warns(TracegymWarning, match="did not answer within 1 s"):
        [run] = runner.run_all(jobs[:1])
    assert run.solved and "judge" in run.score.absent and judge.cancelled == 1


def test_the_spending_cap_holds_across_workers(tmp_path):
    model = ScriptedModel(doubler)
    model.cost = lambda usage: 1
    result = tracegym.collect(apps.Doubling, model, store=tmp_path / "traces.db", ray="local", max_cost=3)
    assert (len(model.requests), result.cost, result.unfinished) == (3, 3, 3)


def test_rewards_run_on_the_worker_and_the_judge_in_the_driver():
    judge = ScriptedModel(lambda _: say('{"reason": "Fine.", "score": 7}'))
    rewards = open_rewards({"composite": 1, "judge": {"model": judge}, f"{APPS}:process": 1})[1]
    runner, jobs = runner_of(apps.Doubling(), ScriptedModel(doubler), rewards=rewards)
    scores = [run.score for run in runner.run_all(jobs)]
    assert [(score.components["judge"], score.absent) for score in scores] == [(0.7, {})] * 4
    assert len(judge.requests) == 4
    assert len({score.components[f"{APPS}:process"] for score in scores} - {os.getpid()}) == 2


def test_a_plain_model_that_the_users_code_also_holds_stays_in_the_driver():
    class Plain:
        """It cannot be pickled, and its `complete` does not look like a model's."""

        name, lock, calls = "plain", threading.Lock(), 0

        async def complete(self, asked):
            self.calls += 1
            return tracegym.Step.answering(asked, say("0"))

    async def asks_again(trajectory, environment):
        step = await model.complete(tracegym.Request(messages=trajectory.steps[0].messages))
        return float(step.output.content == "0")

    runner, jobs = runner_of(apps.Doubling(), model := Plain(), rewards={"again": asks_again})
    [run] = runner.run_all(jobs[:1])
    assert (run.score.components, model.calls) == ({"again": 1.0}, 2)


def test_a_later_batch_sees_what_drawing_its_tasks_changed():
    runner, jobs = runner_of(benchmark := apps.Doubling(), ScriptedModel(doubler))
    assert runner.run_all(jobs[:1])[0].solved
    assert runner.run_all((task, 0) for task in benchmark.tasks("train", 1))[0].solved


def test_workers_last_and_are_no_rank_and_import_no_torch(tmp_path):
    first, second = (collected(tmp_path / name, apps.Reporting, ray="local") for name in ("a.db", "b.db"))
    reports = [[json.loads(run.tool_results[0].content) for run in runs] for runs in (first, second)]
    before, after = ({report.pop("pid") for report in batch} for batch in reports)
    assert before == after and os.getpid() not in before
    assert reports[0] == [{"torch": False, "RANK": None, "MASTER_ADDR": None, "HOME": str(Path.home())}] * 4


def test_ray_listens_on_loopback_alone():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [each for process in processes if process.is_running() for each in process.net_connections()]
    hosts = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}
    assert hosts and hosts <= {"127.0.0.1", "::1"}


def test_synth_keeps_the_same_solves(tmp_path):
    (tmp_path / "w.yaml").write_text(
        'prompt: T {{n}}\nvalues: {n: 1..99}\nfiles: [{path: f, content: "{{flag}}"}]'
    )

    def reads(request):
        last = request.messages[-1]
        return say(last.content) if last.role == "tool" else call("shell", command="cat f")

    for name, address in (("here.db", None), ("there.db", "local")):
        tracegym.synth(tmp_path / "w.yaml", ScriptedModel(reads), store=tmp_path / name, tasks=2, ray=address)
    runs = stored(tmp_path / "there.db")
    assert [run.origin for run in runs] == ["synthetic"] * 2
    assert essence(runs) == essence(stored(tmp_path / "here.db"))


def test_a_recipe_trains_and_evolves_as_it_does_in_process(tmp_path, monkeypatch):
    from safetensors.torch import load_file

    from tests import tiny

    sent, prepare = [], RayEpisodes.prepare
    monkeypatch.setattr(RayEpisodes, "prepare", lambda *given: (sent.append(given[-1]), prepare(*given)))
    recipe = {
        "model": tiny.saved(tmp_path / "base"),
        "benchmark": f"{APPS}:Doubling",
        "max_tokens": 6,
        "deterministic": True,
        "sft": False,
        "grpo": {"steps": 2, "tasks_per_step": 1, "rollouts": 3, "lora_rank": 0, "precision": "fp32"},
        "evolve": {
            "reviewer": f"{APPS}:Reviewer",
            "episodes": 6,
            "tasks": 1,
            "validation_tasks": 1,
            "batch_size": 1,
        },
        "eval": {"tasks": 1},
    }
    recipe["grpo"] |= {"rewards": {f"{APPS}:noise": 1}, "learning_rate": 0.01}
    for name, more in (("here", {}), ("there", {"ray": "local"})):
        (tmp_path / f"{name}.yaml").write_text(json.dumps(recipe | more))
        # In one folder, since a step names its model by path.
        tracegym.run(tmp_path / f"{name}.yaml", tmp_path / "run")
        (tmp_path / "run").rename(tmp_path / name)
    base, here, there = (
        load_file(tmp_path / folder / "model.safetensors")["model.norm.weight"]
        for folder in ("base", "here/checkpoint", "there/checkpoint")
    )
    assert there.equal(here) and not there.equal(base)
    runs = stored(tmp_path / "there/traces.db")
    assert essence(runs) == essence(stored(tmp_path / "here/traces.db"))
    assert {run.tags.get("for") for run in runs} == {None, "evolve"}
    assert sum(sent) == len(runs)


def test_only_the_driver_records_and_an_interrupted_episode_keeps_its_steps(tmp_path):
    held = EventBuffer()
    runner, jobs = runner_of(apps.Stalling(tmp_path / "pid"), ScriptedModel(doubler), sink=Sink(held))
    runner.run_all(jobs[:1])

    async def interrupted():
        episode = asyncio.create_task(runner.run(*jobs[2]))
        await asyncio.to_thread(eventually, (tmp_path / "pid").exists)
        episode.cancel()
        await episode

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(interrupted())
    whole = [EpisodeStarted, StepAdded, ToolResultAdded, StepAdded, EpisodeEnded]
    assert list(map(type, held.events)) == [*whole, EpisodeStarted, StepAdded, EpisodeEnded]
    assert held.events[-1].trajectory.status == "interrupted"


def test_what_cannot_be_sent_is_named():
    locked = apps.Doubling()
    locked.lock = threading.Lock()
    with pytest.raises(InputError, match=r"The benchmark Doubling cannot be sent .*_thread.lock.*Make locks"):
        tracegym.evaluate(locked, ScriptedModel(doubler), ray="local")
    runner, jobs = runner_of(apps.Doubling(), ScriptedModel(doubler), rewards={"odd": lambda *_: locked.lock})
    with pytest.raises(InputError, match="The reward odd cannot be sent"):
        runner.run_all(jobs)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (Path.unlink, "there is no file"),
        (lambda path: path.write_text("def run(ctx): ..."), "is not as it was"),
    ],
)
def test_a_file_that_a_worker_lacks_or_has_otherwise_is_named(change, said, tmp_path):
    (path := tmp_path / "mine.py").write_text("def run(ctx):\n    return '0'\n")
    setup = Setup(apps.Doubling, AgentSettings(agent=f"{path}:run", ray="local"))
    change(path)
    with pytest.raises(
        InputError, match=f"The Ray worker on .* cannot load .*({said}.*mine.py|mine.py {said})"
    ):
        setup.runner(open_model(ScriptedModel(doubler))).run_all([(tracegym.Task(id="1"), 0)])


def test_a_program_that_a_worker_lacks_is_named(tmp_path):
    (path := tmp_path / "mine.py").touch()
    setup = Setup(apps.Doubling, AgentSettings(agent=f"cmd:{sys.executable} {path}", ray="local"))
    path.unlink()
    with pytest.raises(InputError, match=r"On the Ray worker on .* needs .*mine\.py"):
        setup.runner(open_model(ScriptedModel(doubler))).run_all([(tracegym.Task(id="1"), 0)])


def test_a_second_cluster_is_refused():
    with pytest.raises(InputError, match="already runs episodes on local"):
        tracegym.evaluate(apps.Doubling, ScriptedModel(doubler), ray="127.0.0.1:1")


def test_the_manuals_command_joins_a_cluster_by_its_address(cluster, tmp_path):
    [line] = [each for each in blocks("docs/gpus.md", "bash") if "--ray local" in each]
    words = shlex.split(line.replace("--ray local", f"--ray {cluster}"))
    done = subprocess.run(
        [sys.executable, "-m", *words, "--json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    here = collected(tmp_path / "here.db", "minictf:basic", "expert", tasks=json.loads(done.stdout)["tasks"])
    assert essence(stored(tmp_path / "traces.db")) == essence(here)


def test_a_ray_that_the_program_initialised_is_used_and_left_running(cluster):
    program = f"""
import ray, tracegym
from tracegym.pipeline.ray.cluster import disconnect
ray.init({cluster!r})
assert tracegym.evaluate("minictf:basic", "expert", tasks=1, ray="local").rate == 1
disconnect()
assert ray.get_runtime_context().gcs_address == {cluster!r} and ray.is_initialized()
"""
    variables = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"this program has initialised, at {cluster}" in done.stderr


def test_a_worker_that_is_killed_changes_no_trajectory_and_leaves_no_sandbox(tmp_path):
    need_bubblewrap()
    report, model = tmp_path / "pid", ScriptedModel(doubler)

    def kill():
        eventually(lambda: processes_with(f"{report}-sleeper"))
        os.kill(int(report.read_text()), signal.SIGKILL)

    with ThreadPoolExecutor(1) as pool, pytest.warns(TracegymWarning, match=LOST):
        killing = pool.submit(kill)
        runs = collected(tmp_path / "there.db", apps.Sandboxed(report), model, ray="local")
    killing.result()
    assert essence(runs) == essence(collected(tmp_path / "here.db", apps.Sandboxed(report)))
    assert [run.solved for run in runs] == [True, True, True, False]
    assert len([request for request in model.requests if request.task.prompt == "2"]) == 3
    eventually(lambda: not processes_with(f"{report}-sleeper"))


def test_an_episode_that_kills_every_worker_is_one_infra_error_and_spares_the_others(tmp_path):
    with pytest.warns(TracegymWarning, match=LOST):
        runs = collected(tmp_path / "traces.db", apps.Fatal, ray="local")
    assert [run.status for run in runs] == ["done", "done", "infra_error", "done"]
    assert runs[2].score is None and "Its Ray worker was lost 3 times" in runs[2].error


def test_a_driver_that_is_killed_leaves_no_container(cluster, tmp_path, monkeypatch):
    """Ray ends such a worker itself, and by default its children with it."""
    calls, report = stand_in_docker(tmp_path, monkeypatch), tmp_path / "pid"
    program = f"""
import tracegym
from tests.pipeline.ray import apps, runs
benchmark = apps.Contained({str(report)!r}, {os.environ["PATH"]!r})
tracegym.evaluate(benchmark, runs.ScriptedModel(runs.doubler), ray={cluster!r}, concurrency=1)
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as driver:
        try:
            eventually(lambda: processes_with(f"{report}-sleeper"))
        finally:
            driver.kill()
    eventually(lambda: calls()[-1]["words"][:2] == ["rm", "--force"])
    eventually(lambda: not processes_with(f"{report}-sleeper"))
