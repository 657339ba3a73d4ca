"""A base model learns to write control tokens that it never saw."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import tracegym
from tests import tiny
from tests.core.chat.families import TASK, load
from tests.scripted import say
from tests.stores import store_of
from tracegym import Step, Trajectory
from tracegym.core.settings import GRPOSettings, SFTSettings
from tracegym.engine.sampler.model import HFModel
from tracegym.trainers.policy import Policy


def never_chatted(architecture):
    """Its added tokens share one row, as pretraining leaves those that it never met."""
    network, tokenizer = tiny.network(architecture, initializer_range=0.5)
    with torch.no_grad():
        weight, unseen = network.get_output_embeddings().weight, list(tokenizer.added_tokens_decoder)
        weight[unseen] = weight[unseen[0]].clone()
    return network, tokenizer


def chance_of_ending(network, family):
    return tiny.one_by_one(network, *load(family)[1].example(TASK, [], say("Done.")))[-1].exp().item()


@pytest.fixture(scope="module", params=["llama", "qwen3"], ids=["tied", "untied"])
def tuned(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    for part in never_chatted(request.param):
        part.save_pretrained(folder / "base")
    run = Trajectory(id="1", status="done", steps=[Step(messages=TASK, output=say("Done."))])
    store = store_of(folder / "s.db", [run])
    tracegym.train_sft(folder / "base", store=store, out=folder / "out", epochs=60, learning_rate=0.02)
    return folder, tiny.ARCHITECTURES[request.param][1]


@pytest.mark.heavy
def test_the_checkpoint_ends_its_turn(tuned):
    folder, family = tuned
    assert chance_of_ending(AutoModelForCausalLM.from_pretrained(folder / "out"), family) > 0.9


def test_the_exported_adapter_ends_its_turn(tuned):
    folder, family = tuned
    tracegym.export_checkpoint(folder / "out", folder / "adapter", adapter=True)
    base = AutoModelForCausalLM.from_pretrained(folder / "base")
    adapted = PeftModel.from_pretrained(base, folder / "adapter")
    ids = torch.arange(base.config.vocab_size)[None, -20:]
    assert chance_of_ending(adapted, family) > 0.9
    whole = AutoModelForCausalLM.from_pretrained(folder / "out")
    assert tiny.relative_error(adapted.merge_and_unload()(ids).logits, whole(ids).logits) < 1e-3


def test_only_unseen_tokens_that_replies_need_are_moved_and_only_to_be_taught():
    def moved(parts, settings):
        rows = Policy(HFModel(*parts, name="hf:tiny"), settings).new_rows
        return set(parts[1].convert_ids_to_tokens(list(rows)))

    needed = {"<|im_end|>", "<tool_call>", "</tool_call>", "<think>", "</think>"}
    assert moved(never_chatted("qwen3"), SFTSettings()) == needed
    assert (
        moved(never_chatted("qwen3"), GRPOSettings()) == moved(tiny.network("qwen3"), SFTSettings()) == set()
    )


def test_a_token_that_the_model_tells_from_its_twins_is_left_alone():
    network, tokenizer = never_chatted("llama")
    prompt, reply = load("smollm2")[1].known_examples()[0]
    with torch.no_grad():
        network.model.norm.weight *= 100
        network.lm_head.weight = torch.nn.Parameter(network.lm_head.weight.clone())
        hidden = network.model(torch.tensor([prompt + reply[:-1]]))[0][0, -1]
        network.lm_head.weight[reply[-1]] += 0.05 * hidden / hidden.norm()
    assert Policy(HFModel(network, tokenizer, name="hf:tiny"), SFTSettings()).new_rows == {}


def test_a_checkpoint_that_is_merged_into_freshly_read_weights_has_the_rows_too(tuned, monkeypatch):
    folder, _ = tuned
    monkeypatch.setattr(Policy, "is_whole", False)
    tracegym.train_sft(folder / "base", store=folder / "s.db", out=folder / "again", epochs=1)
    heads = (AutoModelForCausalLM.from_pretrained(folder / each).lm_head.weight for each in ("out", "again"))
    assert torch.equal(*heads)
