"""Whole runs in two processes, which tracegym starts or `accelerate launch` does."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import tracegym
from tests import tiny
from tests.sandboxes import eventually
from tracegym import InputError, TracegymError
from tracegym.trainers.parallel import starting
from tracegym.trainers.policy import Policy

pytestmark = [pytest.mark.heavy, pytest.mark.gpu, pytest.mark.usefixtures("two_devices")]
ROOT = Path(__file__).parents[3]
SFT = {"min_score": 0, "epochs": 2, "batch_size": 2, "learning_rate": 0.01, "precision": "fp32"}


@pytest.fixture(scope="module")
def home(tmp_path_factory, two_devices):
    folder = tmp_path_factory.mktemp("home")
    tracegym.collect(tiny.Coin, "expert", store=folder / "traces.db", tasks=5)
    tracegym.train_sft(tiny.saved(folder / "base"), store=folder / "traces.db", out=folder / "alone", **SFT)
    return folder


def learnt(folder, base):
    after, before = (load_file(each / "model.safetensors") for each in (folder, base))
    assert after.keys() == before.keys()
    return torch.cat([(after[name] - before[name]).flatten() for name in sorted(before)])


def helpers():
    return [each for each in psutil.Process().children() if "tracegym.trainers.parallel" in each.cmdline()]


def test_sft_under_fsdp_loses_a_process_resumes_and_merges_to_the_checkpoint_of_one(
    home, tmp_path, monkeypatch
):
    aborts, abort = [], starting._abort
    monkeypatch.setattr(starting, "_abort", lambda: aborts.append(abort()))

    def kill(*_):
        [helper] = helpers()
        steps.append(1)
        if len(steps) == 2:
            helper.kill()
            eventually(lambda: aborts)  # while this thread is held up, as NCCL would hold it

    steps, options = [], SFT | {"store": home / "traces.db", "out": tmp_path, "gpus": 2, "parallel": "fsdp"}
    with pytest.raises(TracegymError, match="process 1 was killed by signal 9"):
        tracegym.train_sft(home / "base", on_step=kill, **options)
    resumed = []
    stage = tracegym.train_sft(
        home / "base", resume=True, on_step=lambda _, step, __: resumed.append(step), **options
    ).recipe[-1]
    assert resumed == [2, 3, 4, 5, 6]
    assert tiny.relative_error(learnt(tmp_path, home / "base"), learnt(home / "alone", home / "base")) < 1e-4
    torch.testing.assert_close(
        stage.history, tracegym.Checkpoint.read(home / "alone").recipe[-1].history, rtol=1e-4, atol=0
    )
    assert (helpers(), list(tmp_path.glob(".*"))) == ([], [])
    assert len(aborts) == 3  # each ending aborts too, since no other rank is left to shut down with


def test_ctrl_c_leaves_no_process_and_the_first_alone_prints(home, tmp_path):
    base, out = tiny.saved(tmp_path / "base", "softcap"), tmp_path / "out"
    words = ["train", "sft", "--model", base, "--store", home / "traces.db", "--out", out, "--gpus", "2"]
    words += ["--min-score", "0", "--epochs", "9999"]
    # A shell's background job, which this test may be, hands on an ignored Ctrl-C.
    program = "import signal; signal.signal(2, signal.default_int_handler)\n"
    program += "from tracegym.app.cli import main; main()"
    command = [sys.executable, "-c", program, *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as first:
        try:
            said = ""
            while "SFT: " not in said and (line := first.stderr.readline()):
                said += line
            [other] = psutil.Process(first.pid).children()
            os.killpg(first.pid, signal.SIGINT)
            said += first.communicate(timeout=60)[1]
        finally:
            first.kill()
    assert not other.is_running() and list(out.glob(".tracegym-progress/*.pt"))
    assert said.endswith("Aborted!\n") and "Traceback" not in said
    assert said.count("cannot branch") == 1


def test_a_process_that_waits_for_the_first_ends_with_it(tmp_path):
    command = [sys.executable, "-m", "tracegym.trainers.parallel", tmp_path, "1", "2"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ) as other:
        try:
            other.stdin.close()
            assert other.wait(180) == 1
        finally:
            other.kill()


def test_a_recipe_runs_under_accelerate_launch_and_prints_one_report(home, tmp_path):
    (tmp_path / "coin.py").write_text(
        "from tests.tiny import Coin\n"
        "def varied(trajectory, environment):\n"
        "    return sum(trajectory.steps[0].tokens.completion) % 7 / 7\n"
    )
    recipe = {
        "model": str(home / "base"),
        "benchmark": "coin.py:Coin",
        "max_tokens": 8,
        "collect": {"tasks": 2, "max_tokens": 60},
        "sft": SFT | {"parallel": "fsdp"},
        "grpo": {"steps": 2, "tasks_per_step": 2, "rollouts": 3, "validation_tasks": 1, "curriculum": "none"}
        | {"rewards": "coin.py:varied"},
        "eval": {"tasks": 1},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launcher = [
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        "2",
        "--main_process_port",
        port,
    ]
    done = subprocess.run(
        [sys.executable, "-m", *launcher, "-m", "tracegym", "run", "recipe.yaml", "--out", "run", "--json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert [stage["name"] for stage in json.loads(done.stdout)["stages"]] == ["base", "sft", "grpo"]
    assert done.stderr.count("Training in 2 processes") == 2
    assert learnt(tmp_path / "run/checkpoint", tmp_path / "run/sft").norm() > 0
    with tracegym.Store(tmp_path / "run/traces.db") as store:
        assert sum(each.tags.get("stage") == "rollout" for each in store.trajectories()) == 2 * 2 * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parallel": "fsdp"}, "Give gpus, of 2 or more"),
        ({"gpus": 2, "trainer": "tracegym.trainers.sft.train:train"}, "runs in one process"),
        ({"qlora": True, "lora_rank": 0}, "lora_rank cannot be 0"),
        ({"qlora": True, "gpus": 2, "parallel": "fsdp"}, "leave out one of the two"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(options, message, home, tmp_path):
    with pytest.raises(InputError, match=message):
        tracegym.train_sft(home / "base", store=home / "traces.db", out=tmp_path, **SFT | options)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"parallel": "fsdp"}, "sft: .*Give gpus, of 2 or more"),
        ({"gpus": 2, "parallel": "fsdp", "qlora": True}, "sft: .*leave out one of the two"),
        ({"qlora": True, "sft": {"lora_rank": 0}}, "sft: .*lora_rank cannot be 0"),
        (
            {"grpo": {"gpus": 2, "trainer": "tracegym.trainers.grpo.train:train"}},
            "grpo: .*runs in one process",
        ),
        ({"grpo": {"gpus": 1000}}, "grpo: gpus is 1000, and this machine shows"),
    ],
)
def test_a_recipe_is_refused_before_any_episode(keys, message, home, tmp_path, monkeypatch):
    monkeypatch.setattr(starting, "best_device", lambda: torch.device("cuda"))
    recipe = {"model": str(home / "base"), "benchmark": "tests.tiny:Coin", "grpo": False} | keys
    with pytest.raises(InputError, match=message):
        tracegym.run(recipe, tmp_path)
    assert not (tmp_path / "traces.db").exists()


@pytest.mark.parametrize("where", ["_distribute", "logprobs"])
@pytest.mark.parametrize("stage", ["sft", "grpo"])
def test_a_full_gpu_gets_a_message_and_a_remedy(stage, where, home, tmp_path, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total")

    monkeypatch.setattr(Policy, where, full)
    sizes = {"steps": 1, "tasks_per_step": 1, "rollouts": 2, "max_tokens": 2, "beta": 0.1}
    with pytest.raises(TracegymError, match=r"allocate 2.00 GiB\). `tracegym plan`"):
        if stage == "sft":
            tracegym.train_sft(home / "base", store=home / "traces.db", out=tmp_path, **SFT)
        else:
            tracegym.train_grpo(home / "base", tiny.Coin, out=tmp_path, **sizes)
