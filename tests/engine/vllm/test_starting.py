import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import tracegym
from tests import tiny
from tests.engine.vllm.games import QUICK, Even
from tests.scripted import ScriptedModel, say
from tracegym import InfraError, InputError
from tracegym.core.specs import open_model
from tracegym.engine.vllm.launch import cause_in, share_out
from tracegym.engine.vllm.probes import PROMPT
from tracegym.engine.vllm.serving import served
from tracegym.pipeline.agents import AgentSettings

pytestmark = pytest.mark.heavy

EVEN = "tests.engine.vllm.games:Even"


def flag(server, name):
    return [value for word, value in zip(server.words, server.words[1:], strict=False) if word == name][-1]


def alive(pids):
    assert pids
    return [pid for pid in pids if psutil.pid_exists(pid)]


def test_a_started_server_is_private_and_is_no_rank_of_the_trainer(program, base, monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_RUN_ID"):
        monkeypatch.setenv(name, "1")
    command = f"{program.command} --host localhost --gpu-memory-utilization 0.25"
    result = tracegym.evaluate(Even, base, tasks=2, vllm="start", vllm_command=command, context=100)
    [server] = program.servers
    assert (result.tasks, result.settings["model"]) == (2, f"hf:{base}")
    flags = [flag(server, name) for name in ("--host", "--max-model-len", "--gpu-memory-utilization")]
    assert flags == ["127.0.0.1", "100", "0.25"]
    assert not [
        name
        for name in server.variables
        if name.endswith("RANK") or name.startswith(("MASTER_", "WORLD_", "TORCHEL"))
    ]
    private = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    assert server.variables["PATH"].endswith(str(Path(sys.executable).parent))
    assert private.items() <= server.variables.items()
    assert server.variables["VLLM_API_KEY"] not in result.to_json()
    assert (alive(program.pids), list(program.logs.glob("*.log"))) == ([], [])


def test_ctrl_c_stops_the_server_and_keeps_its_log(program, base):
    with (
        pytest.raises(KeyboardInterrupt),
        served(base, AgentSettings(vllm="start", vllm_command=program.command)),
    ):
        assert alive(program.pids) == program.pids
        raise KeyboardInterrupt
    assert (alive(program.pids), len(list(program.logs.glob("*.log")))) == ([], 1)


def test_the_server_ends_when_tracegym_is_killed(program, base):
    script = (
        "import os, sys, time; from tracegym.engine.vllm.launch import Launch, started\n"
        "variables = {'VLLM_API_KEY': 'k', 'PATH': os.defpath}\n"
        "with started(Launch(sys.argv[2:], sys.argv[1], variables)): time.sleep(99)"
    )
    words = [*shlex.split(program.command), base, "--host", "127.0.0.1", "--port", "0"]
    script = f"import tempfile; tempfile.tempdir = {str(program.logs)!r}\n{script}"
    with subprocess.Popen([sys.executable, "-c", script, "http://127.0.0.1:1", *words]) as parent:
        while not program.servers and parent.poll() is None:
            time.sleep(0.05)
        assert alive(program.pids)
        parent.kill()
    deadline = time.monotonic() + 20
    while alive(program.pids) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert alive(program.pids) == []


def test_a_server_that_dies_at_its_start_gives_its_cause_and_its_log(program, base):
    command = shlex.join([sys.executable, "-ISc", "raise ValueError('No room for ' + 'the KV cache')"])
    with pytest.raises(InfraError, match="No room for the KV cache") as failure:
        tracegym.evaluate(Even, base, tasks=1, vllm="start", vllm_command=command)
    [log] = program.logs.glob("*.log")
    assert str(log) in str(failure.value)


def test_the_cause_is_neither_a_warning_nor_the_error_that_wraps_it():
    lines = [
        "(APIServer pid=1) WARNING A low ulimit can cause `OSError: [Errno 24] Too many open files`.",
        "(APIServer pid=1) ERROR subprocess.CalledProcessError: Command returned non-zero exit status 1.",
        "(APIServer pid=1) ERROR ModuleNotFoundError: No module named 'torchvision'",
        "pydantic_core.ValidationError: 1 validation error for ModelConfig",
        "  Value error, max_model_len is too long.",
        "Killed",
    ]
    causes = [cause_in("\n".join(lines[at:])) for at in (0, 3, 5)]
    assert causes == ["ModuleNotFoundError: No module named 'torchvision'", lines[4].strip(), "Killed"]


@pytest.mark.parametrize(
    ("trainer", "server", "expected"), [(2, 2, "57"), (1, 1, "3"), (2, 0, "1"), (0, 4, "1357"), (0, 2, "35")]
)
def test_the_server_has_the_gpus_after_the_trainers(trainer, server, expected):
    assert share_out(list("1357"), trainer, server) == list(expected)


@pytest.fixture
def one_gpu(monkeypatch):
    """As far as the server's command line can tell."""
    monkeypatch.setattr("tracegym.engine.vllm.launch.devices_for", lambda *_: ["0"])


def test_on_the_trainers_gpu_it_sleeps_while_the_trainer_loads_and_updates(program, base, one_gpu, tmp_path):
    options = {"vllm": "start", "vllm_command": program.command, "concurrency": 12}
    [stage] = tracegym.train_grpo(base, Even, out=tmp_path, steps=2, **options, **QUICK).recipe
    [server], updates = program.servers, sum("loss" in each for each in stage.history)
    assert updates
    assert server.naps == ["/sleep?level=1", "/wake_up"] * (1 + updates)
    assert not any(each["infra_errors"] for each in stage.history)
    assert flag(server, "--max-num-seqs") == "12"
    with pytest.raises(InputError, match="sleeps during updates"):
        tracegym.train_grpo(base, Even, out=tmp_path / "other", overlap="on", **options)


def test_a_checkpoint_is_served_in_a_rounding_that_keeps_its_update(program, base, tmp_path):
    network, tokenizer = tiny.network(intermediate_size=4096)
    weight = network.model.layers[0].mlp.up_proj.weight.data
    before = weight.bfloat16().float()
    weight.copy_(before + 1e-5)
    for part in (network, tokenizer):
        part.save_pretrained(folder := tmp_path / "sft")
    tracegym.Checkpoint(base_model=base).write(folder)
    command = program.command.replace("float32", "auto")
    tracegym.evaluate(Even, folder, tasks=1, max_tokens=2, vllm="start", vllm_command=command)
    [server] = program.servers
    held = server.networks[server.name].model.layers[0].mlp.up_proj.weight
    assert (held.dtype, server.naps) == (torch.bfloat16, [])
    assert (held - before).mean().item() == pytest.approx(1e-5, rel=0.1)
    assert not Path(server.flags.model).exists()


def test_the_settings_do_nothing_for_a_teacher_that_is_not_hf(program, tmp_path):
    options = {"vllm": "start", "vllm_command": program.command, "context": 2}
    assert tracegym.collect(Even, "expert", store=tmp_path / "traces.db", tasks=2, **options).solved == 2
    assert program.servers == []


def test_context_caps_a_model_in_process_without_changing_it(base, tmp_path):
    model = open_model(base)
    result = tracegym.evaluate(Even, model, tasks=1, context=8)
    assert "holds 8" in result.results[0].error
    assert model.context == 4096
    with pytest.warns(tracegym.TracegymWarning):
        checkpoint = tracegym.train_grpo(base, Even, out=tmp_path, context=8, steps=1, **QUICK)
    assert checkpoint.recipe[-1].history[0]["truncated"] == 1


def test_an_evaluation_resumes_wherever_it_is_told_to_run(program, base, tmp_path):
    options = {"tasks": 2, "out": tmp_path / "eval.json", "resume": True}
    first = tracegym.evaluate(Even, base, **options)
    again = tracegym.evaluate(Even, base, vllm="start", vllm_command=program.command, **options)
    assert (again.results, program.servers) == (first.results, [])


def test_evolve_searches_on_a_server(program, base, tmp_path):
    reviewer = ScriptedModel(lambda request: say("```\nBe even.\n```"))
    sizes = {"episodes": 4, "tasks": 2, "validation_tasks": 2, "batch_size": 1, "max_tokens": 8}
    tracegym.evolve(
        base,
        Even,
        reviewer=reviewer,
        out=tmp_path / "out",
        vllm="start",
        vllm_command=program.command,
        **sizes,
    )
    [server] = program.servers
    assert sum(body["prompt"] != PROMPT for body in server.requests) >= 4
    assert "relay.py" not in (tmp_path / "out/tracegym.json").read_text()


def recipe(base, **keys):
    grpo = {key: value for key, value in QUICK.items() if key != "max_turns"}
    sections = {
        "grpo": grpo | {"steps": 1, "validation_tasks": 0, "curriculum": "none"},
        "eval": {"tasks": 2},
    }
    return {"model": base, "benchmark": EVEN, "max_tokens": 24, **sections, **keys}


@pytest.mark.filterwarnings("ignore::tracegym.TracegymWarning")
def test_each_stage_of_a_recipe_gets_a_server_on_its_weights(program, base, tmp_path):
    out = tmp_path / "run"
    given = recipe(base, collect={"tasks": 2}, sft={"epochs": 1}, vllm="start", vllm_command=program.command)
    report = tracegym.run(given, out)
    served = [(each.flags.model, each.flags.enable_lora) for each in program.servers]
    sft, final = str(out / "sft"), str(out / "checkpoint")
    assert served == [(base, False), (sft, False), (sft, True), (final, False)]
    assert alive(program.pids) == []
    moved = tracegym.run(given | {"vllm": None, "vllm_command": "vllm serve", "vllm_memory": 0.5}, out)
    assert [each.rate for each in moved.stages] == [each.rate for each in report.stages]


@pytest.mark.parametrize(
    ("keys", "refusal"),
    [
        ({"vllm": "http://127.0.0.1:1"}, "vllm: Your server cannot have the weights that grpo samples"),
        ({"vllm": "http://127.0.0.1:1", "sft": "off"}, "vllm: .* that eval samples"),
        ({"collect": {"vllm": "http://me:sesame@127.0.0.1:1"}}, "collect.vllm: .*VLLM_API_KEY"),
        ({"parallel": "fsdp", "gpus": 2}, "grpo: .*GRPO needs vLLM"),
    ],
)
def test_a_recipe_that_no_machine_could_run_is_refused_before_it_has_a_folder(keys, refusal, base, tmp_path):
    with pytest.raises(InputError, match=refusal):
        tracegym.run(recipe(base, **keys), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_recipes_server_is_checked_before_the_first_stage(serve, base, tmp_path):
    given = recipe(base, sft="off")
    given["grpo"]["vllm"] = serve("--enable-lora").url
    with pytest.raises(InputError, match=r"grpo\.vllm: .*--logprobs-mode"):
        tracegym.run(given, tmp_path)
    assert not (tmp_path / "evaluations").exists()
