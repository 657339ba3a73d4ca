"""The benchmark on a tiny network. Nothing here depends on how long anything took."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from perf import workloads
from perf.bench import Bench, chat_format
from perf.demo import Recipe
from perf.jobs import Outcome, Rollout, Work
from perf.machine import flops
from perf.results import compared, text
from perf.rows import USUAL, measure
from perf.run import main
from perf.sides import alternate, here
from tests import tiny
from tracegym import Checkpoint, TracegymError
from tracegym.engine.tree.trie import shared_length
from tracegym.rollouts.session import Limits

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore:Every task's attempts", "ignore:.*environment_factory"),
]
TARGETS = {"sft": 2.5, "sft_long_prompt": 6, "rollout": 6, "grpo_step": 8, "no_sharing": 0.95}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    folder = tmp_path_factory.mktemp("perf")
    recipe = Recipe(model=tiny.saved(folder / "base"), traces=4, limits=Limits(max_tokens=8))
    yield Bench(here, here, recipe, repeats=1, scale=0.001, cache=folder / "cache")


def test_every_row_runs_and_both_sides_compute_the_same_loss(bench):
    names = set(USUAL) - {"rollout_server"}
    rows = json.loads(json.dumps(dict(measure(bench, names))))

    assert rows.keys() == names
    assert rows["grpo_step"]["tracegym"]["tokens"] > rows["rollout"]["tracegym"]["tokens"]
    assert rows["overlap"]["off"][0]["history"]["too_old"] == [None, None]
    assert rows["overlap"]["on"][0]["history"]["too_old"] == [0, 0]
    assert rows["overlap"]["ceiling"] > 1
    for name, target in TARGETS.items():
        row = rows[name]
        assert row["target"] == target
        assert 0 < row["min"] <= row["ratio"] <= row["max"]
        assert row["tracegym"]["tokens"] > 0 and row["peer"]["tokens"] > 0 and row["matmul_share"] > 0
        assert row["check"]["same"]
        assert sum(each["verdict"].startswith("chosen") for each in row["peer_options"].values()) == 1
    for name in ("sft", "sft_long_prompt", "grpo_step"):
        assert rows[name]["ceiling"] > rows[name]["ratio"]
    assert rows["sft"]["tracegym"]["tokens"] < rows["sft"]["peer"]["tokens"]
    assert len(rows["sft"]["peer_options"]) == 5
    assert rows["rollout"]["tracegym"]["rollouts"] == rows["rollout"]["peer"]["rollouts"] == 2
    assert rows["grpo_step"]["peer"]["tokens"] > rows["rollout"]["peer"]["tokens"]
    assert 8 < rows["store_growth"]["value"] < 12
    assert all(text(name, row).startswith(f"{name}: ") for name, row in rows.items())


@pytest.mark.filterwarnings("ignore:llama.cpp will split")
def test_llama_cpps_server_runs_the_same_rollouts(bench, tmp_path):
    if not shutil.which("llama-server") and not os.environ.get("CI"):
        pytest.skip("needs llama-server")
    network, tokenizer = tiny.network(tie_word_embeddings=False)
    broken = [id for id in range(len(tokenizer)) if not tokenizer.decode([id]).isascii()]
    network.get_input_embeddings().weight.data[:, 0] = 50.0
    network.get_output_embeddings().weight.data[broken, 0] = -50.0  # the server refuses half a character
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path)
    Checkpoint(base_model="tiny").write(tmp_path)
    [(_, row)] = measure(replace(bench, checkpoint=tmp_path), ["rollout_server"])
    assert row["tracegym"]["rollouts"] == row["peer"]["rollouts"] == 2
    assert row["peer"]["tokens"] > row["peer"]["sampled_tokens"] > 0


@pytest.mark.filterwarnings("ignore:.*rollout_func")
@pytest.mark.parametrize("kind", ["large", "hybrid"])
def test_the_large_rows_share_the_prompt_and_agree_with_trl(kind, bench):
    rows = dict(measure(bench, [f"{kind}_update", f"{kind}_rollout"]))
    assert rows[f"{kind}_update"]["check"]["same"]
    assert all(0 < row["tracegym"]["tokens"] < 0.7 * row["peer"]["tokens"] for row in rows.values())


@pytest.mark.parametrize("row", ["sft", "rollout"])
def test_a_peer_that_computes_another_gradient_stops_the_run(bench, row):
    def other_rank(function, job, *arguments):
        return here(
            function, replace(job, settings=job.settings.model_copy(update={"lora_rank": 8})), *arguments
        )

    with pytest.raises(TracegymError, match="losses differ"):
        dict(measure(replace(bench, peer=other_rank, batching="padding"), [row]))


def test_a_peer_with_another_prompt_stops_the_run(bench):
    def other_task(function, job, *arguments):
        tasks = [task.model_copy(update={"prompt": "Look around."}) for task in job.tasks]
        return here(function, replace(job, tasks=tasks), *arguments)

    with pytest.raises(TracegymError, match="TRL built a prompt that is not in the fixed batch"):
        dict(measure(replace(bench, peer=other_task), ["rollout"]))


def test_the_rollout_ratio_is_by_sampled_token_and_pools_the_repeats(bench):
    twice, other = (
        [Rollout("a", (1, 2), True)] * 2,
        [Rollout("b", (1, 2), True), Rollout("b", (3,) * 6, False)],
    )
    work = [(Work(1, 10), Work(8, 100)), (Work(3, 20), Work(6, 200))]
    rollouts = [(twice, other), (other, twice)]

    by_token, by_step = compared(bench, 6, work, rollouts, per_sampled_token=True), compared(bench, 6, work)

    assert (by_token["ratio"], by_token["min"], by_token["max"]) == pytest.approx((3.5, 4, 4))
    assert (by_step["ratio"], by_step["min"], by_step["max"]) == pytest.approx((3.5, 2, 8))
    ours = by_token["tracegym"]
    assert (ours["tokens"], ours["identical"], ours["solve_rate"], ours["mixed_groups"]) == (
        30,
        0.25,
        0.75,
        0.5,
    )
    assert "MISSED" in text("rollout", by_token | {"peer_options": {}})


def test_the_sides_take_turns_to_go_first():
    order = []

    def side(name):
        return lambda job: order.append(name) or Outcome(Work(job, len(name)))

    pairs = alternate([1, 2], side("tracegym"), side("peer"))

    assert order == ["tracegym", "peer", "peer", "tracegym"]
    assert [(ours.whole.tokens, peer.whole.tokens) for ours, peer in pairs] == [(8, 4), (8, 4)]


def test_the_flop_formula_counts_what_torch_counts_for_the_matrices():
    from torch.utils.flop_counter import FlopCounterMode

    network, _ = tiny.network()
    with FlopCounterMode(display=False) as counter:
        network.requires_grad_(False)(torch.arange(10)[None], logits_to_keep=3)

    layers = [name for name in counter.get_flop_counts() if name.endswith(("_proj", "lm_head"))]
    counted = sum(sum(counter.get_flop_counts()[name].values()) for name in layers)
    assert flops(network, 10, 3, training=False) == counted


def test_the_long_prompt_is_shared_and_unrelated_traces_share_only_the_first_marker(bench):
    chat = chat_format(bench.recipe.model)

    def shared(traces):
        return shared_length(*(chat.prompt(each.steps[0].messages, each.steps[0].tools) for each in traces))

    traces = workloads.demo_traces(bench.recipe, 2)
    long = workloads.behind_long_prompt(traces, 2000, lambda *request: len(chat.prompt(*request)))

    assert 2000 <= shared(long) < 2150
    assert len(long[0].steps[-1].tools) > 1
    assert shared(workloads.unrelated_traces(2)) < 10


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sfft"], "is not one of"),
        (["--checkpoint", "nowhere"], "holds no model"),
        (["--repeats", "0"], "range"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, cause):
    result = CliRunner().invoke(main, arguments)

    assert result.exit_code == 2
    assert cause in result.stderr


@pytest.mark.slow
def test_the_script_runs_each_side_in_a_process_and_prints_only_json(bench, tmp_path):
    script = Path(__file__).parents[2] / "perf" / "run.py"
    options = ["--json", "--scale", "0.001", "--repeats", "1", "--model", bench.recipe.model, "no_sharing"]

    done = subprocess.run([sys.executable, script, *options], cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert list(json.loads(done.stdout)) == ["no_sharing"]
    assert "no_sharing: " in done.stderr
