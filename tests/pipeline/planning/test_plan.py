"""`plan` on configs of published models."""

import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import tracegym
from perf.published import folder_of
from tests import tiny
from tracegym.app.cli import main
from tracegym.core.errors import InputError
from tracegym.core.settings import TrainSettings
from tracegym.pipeline.planning import devices
from tracegym.pipeline.planning.remedies import changed
from tracegym.pipeline.planning.shape import read_shape
from tracegym.pipeline.planning.training import PROCESS_BYTES, Trainer
from tracegym.pipeline.recipe.settings import Recipe

PARAMETERS, GB = 8_190_735_360, 10**9


@pytest.fixture
def recipe(tmp_path):
    def make(name="Qwen/Qwen3-8B", config=None, **keys):
        model = folder_of(tmp_path, name, **config or {})
        return Recipe(**{"model": model, "benchmark": "minictf", "context": 8192} | keys)

    return make


def stage(result, name):
    return next(each for each in result.stages if each.stage == name)


def test_lora_holds_bf16_weights_and_full_training_sixteen_bytes_for_each(recipe):
    lora = stage(tracegym.plan(recipe(), "H100"), "sft")
    adapter = 43_646_976  # as PEFT counts it at rank 16
    assert (lora.weights, lora.gradients, lora.optimiser) == (
        2 * PARAMETERS + 4 * adapter,
        4 * adapter,
        8 * adapter,
    )
    full = stage(tracegym.plan(recipe(sft={"lora_rank": 0}), "H100"), "sft")
    assert (full.gradients, full.optimiser, full.fits) == (4 * PARAMETERS, 8 * PARAMETERS, False)


def test_qlora_quantises_the_layers_and_leaves_the_embeddings_and_head(recipe):
    outer = 2 * 151936 * 4096
    weights = stage(tracegym.plan(recipe(qlora=True), "24GB"), "sft").weights
    assert weights == pytest.approx(2 * outer + 0.516 * (PARAMETERS - outer), abs=0.3 * GB)


@pytest.mark.heavy
def test_fsdp_divides_the_state_and_never_a_sequence(recipe):
    options = {"grpo": None, "sft": {"lora_rank": 0, "max_length": 40960, "batch_size": 1}}
    one, ddp, fsdp = (
        stage(tracegym.plan(recipe(**options, **more), "24GB"), "sft")
        for more in ({}, {"gpus": 8}, {"gpus": 8, "parallel": "fsdp"})
    )
    assert (ddp.total, ddp.devices) == (one.total, 8)
    assert (fsdp.optimiser, fsdp.activations) == (one.optimiser // 8, one.activations)
    assert fsdp.gradients > one.gradients // 8 + 4 * 2 * 151936 * 4096


def test_a_kl_term_costs_a_copy_only_with_full_weights(recipe):
    def weights(rank, beta):
        return stage(tracegym.plan(recipe(grpo={"lora_rank": rank, "beta": beta}), "H100"), "grpo").weights

    assert (weights(16, 0.1) - weights(16, 0), weights(0, 0.1) - weights(0, 0)) == (0, 4 * PARAMETERS)


def test_eight_rollouts_behind_a_long_prompt_are_one_tree_on_an_h100(recipe):
    grpo = stage(tracegym.plan(recipe(context=9000), "H100"), "grpo")
    assert grpo.weights // PARAMETERS == 2  # after SFT too
    trainer = Trainer(read_shape(recipe().model), devices.named("H100"), TrainSettings(), 80 * GB)
    assert 16_000 * 2 / 3 < trainer._kept_tokens(8000) < 16_000  # under a third is computed again


def test_the_kv_cache_counts_grouped_sliding_and_recurrent_layers(recipe):
    token = 2 * 8 * 128 * 2
    grouped = tracegym.plan(recipe(grpo={"rollouts": 6}), "H100").kv_cache
    assert (grouped.sequence, grouped.group) == (36 * 8192 * token, 6 * 36 * 8192 * token)
    window = {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 6}
    sliding = tracegym.plan(recipe(config=window), "H100")
    assert sliding.layers == {"full": 6, "sliding": 30}
    assert sliding.kv_cache.sequence == (6 * 8192 + 30 * 1024) * token
    state = 48 * 128 * 128 * 4 + (2 * 16 + 48) * 128 * 4 * 2
    assert (
        tracegym.plan(recipe("Qwen/Qwen3.5-27B"), "H200").kv_cache.sequence == 16 * 8192 * token + 48 * state
    )


def test_a_shared_vllm_takes_its_part_from_the_trainer_only_while_it_is_awake(recipe):
    shared, apart = (tracegym.plan(recipe(vllm="start", vllm_gpus=count), "H100") for count in (0, 2))
    rooms = [(each.stage, each.place, each.available // GB) for each in shared.stages[:4]]
    assert rooms == [
        ("sft", "gpu", 80),
        ("grpo", "gpu", 78),
        ("rollouts", "vllm", 32),
        ("rollouts", "gpu", 48),
    ]
    large = tracegym.plan(recipe("Qwen/Qwen3.5-27B", vllm="start"), "H100")
    assert (stage(large, "eval").available, stage(large, "eval").fits) == (72 * GB, True)
    assert [stage(apart, name).available for name in ("grpo", "rollouts")] == [80 * GB, 72 * GB]
    assert (shared.gpus, apart.gpus, stage(apart, "rollouts").weights) == (1, 3, PARAMETERS)


@pytest.mark.parametrize(
    ("keys", "gpu", "problem", "key"),
    [
        ({"context": 12000, "sft": {"max_length": 12000}}, "1x24GB", "sft needs", "qlora"),
        ({"sft": None, "grpo": {"context": 40960}}, "1x32GB", "grpo needs", "grpo.context"),
        ({"sft": {"lora_rank": 0}, "grpo": None}, "H100", "sft needs", "parallel"),
        ({"vllm": "start", "vllm_memory": 0.2}, "H100", "on a GPU of vLLM's", "vllm_memory"),
        ({"vllm": "start", "vllm_gpus": 3}, "H100", "cannot divide 32 attention heads", "vllm_gpus"),
        ({"gpus": 4}, "2xH100", "uses 4 GPUs, and there are only 2", "gpus"),
    ],
)
def test_each_remedy_makes_it_fit(keys, gpu, problem, key, recipe):
    result = tracegym.plan(given := recipe(**keys), gpu)
    assert not result.fits
    assert problem in " ".join(result.problems)
    assert any(key in each.changes for each in result.remedies)
    for each in result.remedies:
        after = tracegym.plan(changed(given, each.changes), each.gpu or gpu)
        assert (after.fits, after.gpus) == (True, each.gpus)


def test_vllm_must_be_able_to_divide_the_key_heads_too(recipe):
    recipes = (recipe("Qwen/Qwen3.5-27B", sft=None, vllm="start", vllm_gpus=count) for count in (3, 8))
    results = [tracegym.plan(each, "B300") for each in recipes]
    assert [each.problems for each in results] == [
        ["vLLM cannot divide 24 attention heads and 4 key heads among 3 GPUs."],
        [],
    ]


def test_a_mixture_of_experts_gets_a_warning_and_a_dense_model(recipe):
    experts = {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
    }
    experts |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    result = tracegym.plan(recipe(config=experts), "H200")
    assert round(result.parameters / GB, 1) == 30.5
    assert all(word in result.warnings[0] for word in ("unstable", "untested", "dense", "Qwen/Qwen3.5-27B"))
    assert tracegym.plan(recipe(), "H200").warnings == []


def test_what_is_not_counted_is_said(recipe):
    result = tracegym.plan(recipe(context=10**6, sft=None, grpo={"vllm": "http://127.0.0.1:1"}), "H200")
    assert result.kv_cache.context == 40960
    assert ["holds only 40,960" in result.warnings[0], "not counted" in result.warnings[1]] == [True, True]


def test_a_teacher_on_this_machine_is_said_to_be_left_out(recipe):
    [warning] = tracegym.plan(recipe(collect={"model": "some/teacher"}), "H200").warnings
    assert "some/teacher will be loaded too" in warning
    assert tracegym.plan(recipe(collect={"model": "litellm:teacher"}), "H200").warnings == []


def test_without_a_card_it_plans_for_this_machines_free_memory(recipe, monkeypatch):
    monkeypatch.setenv("TRACEGYM_DEVICE", "cpu")
    monkeypatch.setattr(devices, "free_bytes", lambda device: 8 * GB)
    result = tracegym.plan(given := recipe(context=1024, sft={"max_length": 1024}))
    assert {(each.place, each.available) for each in result.stages} == {("host", 8 * GB)}
    assert stage(result, "sft").weights >= 4 * PARAMETERS
    assert stage(result, "sft").overhead == PROCESS_BYTES + stage(result, "sft").activations // 2
    [remedy] = result.remedies
    assert (remedy.changes, remedy.gpus, tracegym.plan(given, remedy.gpu).fits) == ({}, 1, True)


@tiny.NEEDS_CUDA
def test_this_machines_gpu_is_planned_for(recipe):
    result = tracegym.plan(recipe())
    assert result.device == torch.cuda.get_device_name()
    assert 0 < stage(result, "sft").available <= torch.cuda.mem_get_info()[1]


@pytest.mark.parametrize(
    ("text", "memory", "count"),
    [
        ("h100", 80 * GB, None),
        ("8 x NVIDIA A100 80GB", 80 * GB, 8),
        ("4090", 24 * GB, None),
        ("2GiB", 2**31, None),
    ],
)
def test_a_card_is_named_loosely(text, memory, count):
    assert (devices.named(text).memory, devices.named(text).count) == (memory, count)


@pytest.mark.parametrize("text", ["", "H10O", "0GB", "0xH100", "24"])
def test_an_unknown_card_is_refused_with_the_known_ones(text):
    with pytest.raises(InputError, match=r"There is no GPU .* 24GB, or one of T4"):
        devices.named(text)


def command(folder, text, *flags):
    (folder / "recipe.yaml").write_text(f"model: Qwen3-8B\nbenchmark: cybench:not-cloned\n{text}")
    return CliRunner().invoke(main, ["plan", str(folder / "recipe.yaml"), *flags])


def test_the_command_answers_no_with_exit_0(tmp_path):
    folder_of(tmp_path, "Qwen/Qwen3-8B")
    text = "context: 12000\nsft: {max_length: 12000}"
    shown, given = (command(tmp_path, text, "--gpu=1x24GB", *more) for more in ([], ["--json"]))
    answer = json.loads(given.stdout)
    assert (shown.exit_code, given.exit_code, answer["fits"]) == (0, 0, False)
    assert [each["stage"] for each in answer["stages"]] == ["sft", "grpo", "rollouts", "eval", "save"]
    assert answer["stages"][0]["total"] > answer["stages"][0]["available"]
    assert "It does not fit 24GB" in shown.stdout
    assert "  In the recipe, set `qlora: true`.\n" in shown.stdout


def test_remedies_on_the_same_gpus_come_first_and_one_that_takes_more_says_so(tmp_path):
    folder_of(tmp_path, "Qwen/Qwen3-8B")
    shown = command(tmp_path, "context: 16384\nvllm: start", "--gpu=24GB").stdout
    first, *_, more, card = shown.partition("make it fit:\n")[2].splitlines()
    assert ("remove `vllm`" in first, "GPUs" in first) == (True, False)
    assert more.endswith("It then takes 2 GPUs.")
    assert card == "  Keep the recipe, and use H100."


@pytest.mark.parametrize(
    ("text", "config", "message"),
    [
        ("contxt: 5", None, "line 3"),
        ("gpus: 2\nparallel: fsdp", None, "needs vLLM"),
        ("qlora: true\nsft: {lora_rank: 0}", None, "lora_rank cannot be 0"),
        ("", "{", "Cannot read the config"),
        ("", '{"model_type": "vit"}', "Cannot read the config"),
        ("", '{"model_type": "gemma4_text"}', "differ in their sizes"),
        ("", '{"model_type": "gemma3n_text"}', "differ in their sizes"),
    ],
)
def test_bad_input_exits_2_with_its_cause(text, config, message, tmp_path):
    folder = folder_of(tmp_path, "Qwen/Qwen3-8B")
    if config:
        Path(folder, "config.json").write_text(config)
    result = command(tmp_path, text, "--gpu=H100")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
