"""Two processes against one. They are GPUs where the machine has two, and otherwise run on the processor."""

from dataclasses import replace

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny
from tests.trainers.test_trees import rollouts
from tracegym import InputError
from tracegym.core.settings import GRPOSettings
from tracegym.core.system.log import Log
from tracegym.trainers import journal
from tracegym.trainers.grpo.loss import backward
from tracegym.trainers.network.loading import Types
from tracegym.trainers.parallel.policy import DistributedPolicy, balanced, heaviest
from tracegym.trainers.parallel.starting import started_ranks
from tracegym.trainers.policy import Policy
from tracegym.trainers.trees import Example, Tree

pytestmark = [pytest.mark.heavy, pytest.mark.gpu, pytest.mark.usefixtures("two_devices")]
MODES = pytest.mark.parametrize("parallel", ["ddp", "fsdp"])


@pytest.fixture(scope="module")
def ranks(two_devices):
    with started_ranks(2) as found:
        yield found


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    text = {
        each: tiny.saved(tmp_path_factory.mktemp(each), each)
        for each in ("llama", "qwen3_5", "sliding", "softcap")
    }
    return text | {"vision": with_vision(tmp_path_factory.mktemp("vision"))}


def with_vision(folder):
    """Gemma 3 is loaded with its vision tower, which text never passes through."""
    network, tokenizer = tiny.network()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=sizes | {"vocab_size": network.config.vocab_size, "head_dim": 8},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    for part in (AutoModelForCausalLM.from_config(config), tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def examples(seed, count):
    return [
        replace(each, weight=0.01, advantage=each.weight, old_logprobs=[-6.0] * len(each.completion))
        for each in rollouts("appended", seed, count)
    ]


def weights(policy):
    return torch.cat([each.flatten().cpu() for _, each in policy.named_weights()])


def started(policy):
    """With the same LoRA each time, and not a fresh one, which is zero and would hide faults."""
    noise = torch.Generator().manual_seed(1)
    policy.fix_reference()
    policy.set_weights(
        [each.cpu() + 0.02 * torch.randn(each.shape, generator=noise) for _, each in policy.named_weights()]
    )
    optimiser = policy.optimiser()
    optimiser.param_groups[0]["lr"] = 0.01
    return optimiser


def update(policy, optimiser, trees):
    return backward(policy, trees, policy.settings) | {"grad_norm": policy.step(optimiser)}


def uneven():
    """The ranks make different numbers of passes, and the largest tree has layers computed again."""
    trees = [Tree(examples(seed, count)) for seed, count in enumerate([9, 1, 2, 1, 3])]
    trees[0].kept_tokens = 40
    return trees


def one_path():
    return [Tree(examples(7, 1))]


@MODES
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"lora_rank": 4}),
        ("llama", {"lora_rank": 0, "beta": 0.1}),
        ("sliding", {"lora_rank": 4, "beta": 0.1}),
        ("qwen3_5", {"lora_rank": 4}),
        ("softcap", {"lora_rank": 4}),
        ("vision", {"lora_rank": 1}),  # under FSDP, the second rank has no row of a LoRA's first matrix
    ],
)
def test_two_processes_make_the_update_that_one_makes(parallel, architecture, options, ranks, models):
    settings, found = GRPOSettings(precision="fp32", parallel=parallel, **options), []
    for load in (Policy.load, lambda *given: DistributedPolicy.load_on(ranks, *given)):
        policy = load(models[architecture], settings)
        optimiser = started(policy)
        before = weights(policy)
        many = policy.pack(examples(1, 5)) if policy.model.cannot_branch else uneven()
        # With one path, the second rank has nothing to train on.
        metrics = [update(policy, optimiser, trees) for trees in (many, one_path())]
        found.append((weights(policy) - before, [(each["loss"], each["grad_norm"]) for each in metrics]))
    (alone, own), (together, shared) = found
    # Adam magnifies the rounding of a gradient that is near its epsilon, so one weight may stray.
    others = (together - alone).abs().argsort()[:-1]
    assert tiny.relative_error(together[others], alone[others]) < 1e-4
    assert tiny.relative_error(together, alone) < 1e-3
    torch.testing.assert_close(shared, own, rtol=1e-4, atol=0)


def test_two_processes_make_the_update_of_one_with_qlora(ranks, models):
    settings, found = GRPOSettings(precision="fp32", qlora=True), []
    for policy in (
        Policy.load(models["llama"], settings),
        DistributedPolicy.load_on(ranks, models["llama"], settings),
    ):
        started(policy)
        backward(policy, uneven(), settings)
        found.append(tiny.gradient(policy.network))
    assert tiny.relative_error(*found) < 1e-4


@MODES
@pytest.mark.parametrize(("architecture", "rank"), [("llama", 4), ("llama", 0), ("qwen3_5", 4)])
def test_in_the_types_of_a_gpu_the_update_is_near_that_of_fp32(parallel, architecture, rank, ranks, models):
    name, kept = models[architecture], torch.bfloat16 if rank else torch.float32
    settings, found = GRPOSettings(precision="fp32", parallel=parallel, lora_rank=rank, beta=0.1), []
    shared = DistributedPolicy.load_on(ranks, name, settings, Types(torch.bfloat16, kept))
    for policy in (Policy.load(name, settings), shared):
        optimiser = started(policy)
        before = weights(policy)
        norm = update(policy, optimiser, policy.pack(examples(1, 5)))["grad_norm"]
        found.append((weights(policy) - before, norm))
    (exact, exact_norm), (rough, norm) = found
    assert {each.dtype for each in shared.parameters()} == {torch.float32}
    assert norm == pytest.approx(exact_norm, rel=0.1)
    assert (rough.sign() == exact.sign()).float().mean() > 0.9  # AdamW's first step is the gradient's sign


def test_under_fsdp_no_whole_weight_waits_for_the_backward_pass(ranks, models):
    """Autocast's copies in bf16 would, and so every GPU would hold the whole model."""
    settings = GRPOSettings(lora_rank=0, parallel="fsdp")
    policy = DistributedPolicy.load_on(ranks, models["llama"], settings, Types(torch.bfloat16, torch.float32))
    layer, saved, held = policy.network.model.layers[0].mlp.up_proj, [], []

    def save(tensor):
        if sorted(tensor.shape) == sorted(layer.weight.shape):
            saved.append(tensor)
        return tensor

    def read(tensor):
        held.append(sum(each.untyped_storage().nbytes() for each in saved))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(save, read):
        backward(policy, one_path(), settings)
    assert len(saved) >= 6 and held[0] <= 3 * 2 * layer.weight.numel()  # the last layer is being fetched


def test_the_layers_that_are_computed_again_are_those_of_the_text(models):
    policy, passes = Policy.load(models["vision"], GRPOSettings()), []
    tree = Tree(examples(0, 2))
    tree.kept_tokens = len(tree.trie) * 2 // 3  # room for one of the two layers
    for layer in policy.network.get_decoder().layers:
        layer.self_attn.register_forward_pre_hook(lambda part, _: passes.append(part.layer_idx))
    backward(policy, [tree], policy.settings)
    assert passes == [0, 1, 0]


def test_under_fsdp_a_process_holds_half_of_the_weights(ranks, models):
    policy = DistributedPolicy.load_on(ranks, models["llama"], GRPOSettings(lora_rank=0, parallel="fsdp"))
    update(policy, policy.optimiser(), uneven())
    held = sum(each.to_local().numel() for each in policy.network.parameters())
    assert held / len(weights(policy)) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("first", "second"), [("fsdp", "fsdp"), ("fsdp", None), (None, "fsdp"), ("ddp", "fsdp")]
)
def test_a_save_resumes_under_any_layout(first, second, ranks, models, tmp_path, monkeypatch):
    def load(parallel):
        settings = GRPOSettings(precision="fp32", lora_rank=3, parallel=parallel or "ddp")
        name = models["llama"]
        return DistributedPolicy.load_on(ranks, name, settings) if parallel else Policy.load(name, settings)

    monkeypatch.setattr(journal, "_WORK_PER_SAVE", 0)
    log, policy = journal.Journal(Log(tmp_path / "state.jsonl")), load(first)
    optimiser = started(policy)
    for steps in (1, 2):
        update(policy, optimiser, uneven())
        log.save(policy, optimiser, lambda steps=steps: {"history": [{}] * steps})
    assert len(list(tmp_path.glob("*/*.distcp"))) == (2 if first else 0)
    before = weights(policy)
    update(policy, optimiser, one_path())
    expected = weights(policy) - before

    policy = load(second)
    optimiser = policy.optimiser()
    assert log.restore(policy, optimiser) == {"history": [{}, {}]}
    optimiser.param_groups[0]["lr"] = 0.01
    update(policy, optimiser, one_path())
    assert tiny.relative_error(weights(policy) - before, expected) < 1e-4


def test_a_lost_shard_is_named_and_the_processes_go_on(ranks, models, tmp_path):
    policy = DistributedPolicy.load_on(ranks, models["llama"], GRPOSettings(parallel="fsdp"))
    log, optimiser = journal.Journal(Log(tmp_path / "state.jsonl")), policy.optimiser()
    log.save(policy, optimiser, dict)
    max(tmp_path.glob("*/*.distcp")).unlink()
    with pytest.raises(InputError, match=r"Cannot resume from .*state\.pt"):
        log.restore(policy, optimiser)
    assert update(policy, optimiser, uneven())["grad_norm"] > 0


@pytest.mark.parametrize(
    ("owner", "method", "error"),
    [
        (FileSystemReader, "read_data", KeyboardInterrupt()),
        (FileSystemReader, "read_data", torch.OutOfMemoryError()),
        (DistributedPolicy, "load_shards", RuntimeError("Connection closed by peer")),
    ],
)
def test_a_sound_save_is_not_called_damaged(owner, method, error, ranks, models, tmp_path, monkeypatch):
    def fail(*_):
        raise error

    policy = DistributedPolicy.load_on(ranks, models["llama"], GRPOSettings())
    (log := journal.Journal(Log(tmp_path / "state.jsonl"))).save(policy, policy.optimiser(), dict)
    if owner is FileSystemReader:  # the second process would end
        policy = Policy.load(models["llama"], GRPOSettings())
    monkeypatch.setattr(owner, method, fail)
    with pytest.raises(type(error)):
        log.restore(policy, policy.optimiser())


def test_trees_are_dealt_by_tokens_and_not_by_count():
    trees = [Tree([Example([1] * size, [2])]) for size in (10, 30, 100, 20, 40)]
    assert balanced(trees, 2) == [[2], [4, 1, 3, 0]]
    assert heaviest(trees, 2) == 100


def test_one_bushy_tree_is_cut_so_that_both_ranks_work(ranks, models):
    policy = DistributedPolicy.load_on(ranks, models["llama"], GRPOSettings())
    [whole] = Policy.pack(policy, batch := examples(0, 9))
    trees = policy.pack(batch)
    assert heaviest(trees, 2) < 0.7 * len(whole.trie)
    assert sum(len(tree.targets) for tree in trees) == len(whole.targets)
