"""Each way of attending over a tree, and of recurring over one, against the definition."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import tiny
from tracegym.engine.tree import branching, chunks, delta, flash
from tracegym.engine.tree.attention import TreeLayout
from tracegym.engine.tree.cache import CacheView, PrefixCache
from tracegym.engine.tree.trie import Trie
from tracegym.trainers.trees import Example, Tree

CPU = torch.device("cpu")


def forest(seed, prompt=1300):
    """Tasks behind a short common start. Some have long prompts, and their rollouts branch again."""
    source, examples = random.Random(seed), []
    for task in range(3):
        start = [1] * source.choice([0, 40]) + [2 + task] * source.choice([30, prompt, prompt * 5 // 4])
        for rollout in range(source.randrange(1, 4)):
            turn = [10 + rollout] * source.randrange(1, 150)
            examples += [Example(start + turn[:cut] + [20], [7] * 3) for cut in (len(turn) // 2, len(turn))]
    return Tree(sorted(examples, key=lambda each: each.inputs))


def replies(tree, seed):
    """As the sampler has them: the last few nodes of each path, and one prompt from its very start."""
    source = random.Random(seed)
    spans = [(path, source.randrange(1, 3)) for path, added in tree.spans if added > 2]
    spans.insert(len(spans) // 2, (tree.trie.insert([99] * 20), 20))
    return spans


def visible(spans, nodes, window):
    seen = torch.zeros(sum(count for _, count in spans), nodes, dtype=torch.bool)
    depths = ((path, depth) for path, count in spans for depth in range(len(path) - count, len(path)))
    for row, (path, depth) in enumerate(depths):
        seen[row, path[max(0, depth + 1 - (window or nodes)) : depth + 1]] = True
    return seen


def pairs_of(part):
    """Which of its nodes each of a part's rows sees, by what its kernel is documented to do."""
    rows, keys = part.rows.stop - part.rows.start, torch.arange(len(part.nodes))
    if isinstance(part, flash.Trunk):
        assert (part._above + rows + part._below) % 512 == len(keys) % 512 == 0
        return keys <= torch.arange(rows)[:, None] + (part._above if part._causal else len(keys))
    if not isinstance(part, flash.Paths):
        return ~part.hidden()
    queries, ends, *_, causal = part._shape
    run = torch.bucketize(torch.arange(rows), queries[1:], right=True)
    last = (ends[run + 1] - (queries[run + 1] - torch.arange(rows) if causal else 1))[:, None]
    back = part._window.get("window_size_left", len(keys))
    return (keys >= ends[run][:, None]) & (keys <= last) & (keys >= last - back)


def layout_of(tree, spans, device, kernel):
    """With a cache, if the spans are not the whole tree."""
    if spans is tree.spans:
        return TreeLayout(spans, device, kernel)
    cache = PrefixCache(len(tree.trie))
    cache.trie = tree.trie
    nodes = torch.tensor([node for path, count in spans for node in path[-count:]], device=device)
    return TreeLayout(spans, device, kernel, CacheView(cache, nodes, {}, {}))


@pytest.mark.heavy
@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("sampling", [False, True])
@pytest.mark.parametrize("kernel", ["blocks", "flash", "cudnn"])
def test_the_parts_join_each_token_to_each_of_its_ancestors_once(kernel, sampling, window, monkeypatch):
    monkeypatch.setattr(flash, "MAX_KEYS", 4000)
    overlapped = False
    for seed in range(3):
        tree = forest(seed)
        spans = replies(tree, seed) if sampling else tree.spans
        expected = visible(spans, len(tree.trie), window)
        found, parts = (
            torch.zeros(expected.shape, dtype=torch.int8),
            layout_of(tree, spans, CPU, kernel).attention(window).parts,
        )
        for part in parts:
            found[part.rows].index_add_(1, part.nodes, pairs_of(part).to(torch.int8))
        assert torch.equal(found, expected.to(torch.int8))
        overlapped |= sum(part.rows.stop - part.rows.start for part in parts) > len(expected)
    assert overlapped == (window is None and (kernel == "cudnn" or (kernel == "flash" and sampling)))


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("sampling", [False, True])
@pytest.mark.parametrize(
    ("device", "kernel", "dtype", "size", "value_size"),
    [
        ("cpu", "blocks", torch.float32, 8, 8),
        ("cpu", "blocks", torch.float32, 8, 4),  # which the fused kernel does not take
        ("cpu", "blocks", torch.bfloat16, 8, 8),
        pytest.param("cuda", "blocks", torch.float32, 16, 16, marks=tiny.NEEDS_CUDA),
        pytest.param("cuda", "flash", torch.bfloat16, 8, 8, marks=tiny.NEEDS_CUDA),
        pytest.param("cuda", "flash", torch.bfloat16, 256, 256, marks=tiny.NEEDS_CUDA),
        pytest.param("cuda", "cudnn", torch.bfloat16, 128, 128, marks=tiny.NEEDS_CUDA),
    ],
    ids=str,
)
def test_a_kernel_gives_the_outputs_and_gradients_of_plain_attention(
    device, kernel, dtype, size, value_size, sampling, window
):
    for seed in range(3 if device == "cuda" else 1):
        tree = forest(seed, 1300 if device == "cuda" else 300)
        # Every other time one token each, for which FlashAttention has a way of its own.
        spans = replies(tree, seed) if sampling else tree.spans
        spans = [(path, 1) for path, _ in spans] if sampling and seed % 2 else spans
        rows, layout = sum(count for _, count in spans), layout_of(tree, spans, torch.device(device), kernel)
        torch.manual_seed(seed)
        shapes = (6, rows, size), (2, len(tree.trie), size), (2, len(tree.trie), value_size)
        given = [torch.randn(1, *each).to(device, dtype).requires_grad_() for each in shapes]
        query, key, value = (each.float().repeat_interleave(6 // each.shape[1], 1) for each in given)
        hidden = ~visible(spans, len(tree.trie), window).to(device)
        expected = ((query @ key.mT * 0.2).masked_fill(hidden, -torch.inf).softmax(-1) @ value).transpose(
            1, 2
        )
        tolerance = 1e-5 if dtype == torch.float32 else 0.02
        if sampling:
            with torch.no_grad():
                known = torch.cat(given[1:], 3)[0].transpose(0, 1)
                layout.cache.cache.write(torch.arange(len(known), device=device), 0, known)
                new = (each[:, :, layout.cache.nodes] for each in given[1:])
                found = layout.attend(0, given[0], *new, 0.2, window)
        else:
            found, slope = layout.attend(0, *given, 0.2, window), torch.randn_like(expected)
            gradients = (torch.autograd.grad((each * slope).sum(), given) for each in (found, expected))
            for one, other in zip(*gradients, strict=True):
                assert tiny.relative_error(one.float(), other.float()) < tolerance
        assert tiny.relative_error(found.float(), expected) < tolerance


def test_attention_follows_the_paths_and_not_the_square_of_the_row():
    def pairs(branches):
        tree = Tree([Example([1] * 50 + [2 + at] * 200, [0]) for at in range(branches)])
        return sum(block.hidden().numel() for block in TreeLayout(tree.spans, CPU).attention().parts)

    assert pairs(40) < 11 * pairs(4)


def test_a_kernel_that_fails_its_trial_is_not_used_and_the_log_says_why(monkeypatch, capsys):
    trial = branching.kernel_works.__wrapped__
    assert trial("blocks", 4, 2, 8, CPU)
    assert not trial("flash", 4, 2, 8, CPU)  # it has no kernel for a CPU
    monkeypatch.setattr(flash.Paths, "forward", lambda _, query, *__: (query.clone(), query[..., 0].float()))
    monkeypatch.setattr(flash.Paths, "backward", lambda _, __, *given, scale: given[:3])
    assert not trial("flash", 4, 2, 8, CPU)
    said = " ".join(capsys.readouterr().err.split())
    assert said.count("FlashAttention cannot be used here") == 2
    assert said.count("its results are off") == 1


def delta_layer(device="cpu", **sizes):
    network, _ = tiny.network("qwen3_5", device, **sizes)
    delta.use_tree_recurrence(network)
    [layer] = delta.delta_layers(network)
    return layer


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("seed", range(3))
def test_each_branch_recurs_from_its_parents_state(seed, device, monkeypatch):
    monkeypatch.setattr(chunks, "SLAB_TOKENS", {"cpu": 200, "gpu": 200})
    layer, tree = delta_layer(device), forest(seed, 200)
    x = torch.randn(1, len(tree.trie), 32, device=device, requires_grad=True)
    layout = TreeLayout(tree.spans, x.device)
    found = layer(x, tree=layout)
    expected = torch.cat([layer(x[:, path])[:, len(path) - added :] for path, added in tree.spans], 1)
    assert len(layout.chunks.slabs) > 2
    assert tiny.relative_error(found, expected) < 1e-5
    slope, inputs = torch.randn_like(found), [x, *layer.parameters()]
    for pair in zip(*(torch.autograd.grad(each, inputs, slope) for each in (found, expected)), strict=True):
        assert tiny.relative_error(*pair) < 1e-4


class Written(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if not operator.is_view:
            self.bytes += sum(each.nbytes for each in tree_leaves(result) if torch.is_tensor(each))
        return result


def test_the_delta_rules_backward_pass_is_linear_in_its_tokens():
    layer = delta_layer()

    def written(length):
        layout = TreeLayout([(Trie().insert([1] * length), length)], CPU)
        total = layer(torch.randn(1, length, 32, requires_grad=True), tree=layout).sum()
        with Written() as count:
            total.backward()
        return count.bytes

    assert written(4096) < 4.1 * written(1024)


@tiny.NEEDS_CUDA
def test_trls_delta_kernels_give_the_same_outputs_and_are_used_only_where_they_train(capsys):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    layer, tree = delta_layer("cuda", **sizes).bfloat16(), forest(0, 200)
    x, layout = (
        torch.randn(1, len(tree.trie), 32).to("cuda", torch.bfloat16),
        TreeLayout(tree.spans, layer.A_log.device),
    )
    with torch.no_grad():
        expected = layer(x, tree=layout)
        layer.fused = True
        assert tiny.relative_error(layer(x, tree=layout).float(), expected.float()) < 0.03
    layer.device = x.device
    branching.use_delta_kernels(layer, torch.bfloat16)
    assert layer.fused or "Triton" in capsys.readouterr().err


@pytest.mark.parametrize("groups", [2, 4])
def test_scores_in_the_thousands_leave_bf16_attention_close_to_fp32(groups):
    """As in Qwen2, whose queries and keys have large biases."""
    torch.manual_seed(0)
    tree, found = forest(0, 300), []
    given = [torch.randn(1, heads, len(tree.trie), 16).bfloat16() for heads in (4, groups, groups)]
    given[0][..., 0] = given[1][..., 0] = 90
    slope = torch.randn(1, len(tree.trie), 4, 16)
    for dtype in (torch.bfloat16, torch.float32):
        query, key, value = (each.detach().to(dtype).requires_grad_() for each in given)
        output = TreeLayout(tree.spans, CPU).attend(0, query, key, value, None, None)
        assert output.is_contiguous()
        (output * slope).sum().backward()
        found.append([output.detach(), query.grad[..., 1:], key.grad, value.grad])
    for rough, exact in zip(*found, strict=True):
        assert tiny.relative_error(rough.float(), exact) < 0.03
