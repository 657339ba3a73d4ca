import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import tracegym
from tests import tiny
from tests.core.chat.families import SHELL, TASK, calling, load, result, user
from tests.scripted import say
from tracegym import InputError, Score, Step, Task, Trajectory
from tracegym.core.settings import SFTSettings
from tracegym.core.specs import open_model
from tracegym.core.trajectory import Tokens
from tracegym.trainers.examples import tokenise
from tracegym.trainers.policy import Policy
from tracegym.trainers.sft import train
from tracegym.trainers.trees import pack


def two_turns(id="1", reasoning=(None, None), between=(), **fields):
    first = calling({"command": "ls"}, reasoning=reasoning[0])
    last = say("Done.").model_copy(update={"reasoning": reasoning[1]})
    steps = [
        Step(messages=TASK, tools=SHELL, output=first),
        Step(messages=[*TASK, first, result("a.txt"), *between], tools=SHELL, output=last),
    ]
    return Trajectory(id=id, steps=steps, **{"status": "done"} | fields)


def store_of(path, *trajectories):
    with tracegym.Store(path) as store:
        for each in trajectories:
            store.add(each)
    return path


def test_training_uses_the_sampled_ids_even_where_the_tokenizer_would_split_otherwise():
    tokenizer, chat = load("qwen2_5")
    spelt = [*(tokenizer.encode(letter)[0] for letter in "message"), tokenizer.eos_token_id]
    prompt, usual = chat.example(TASK, [], say("message"))
    assert usual != spelt

    def trained_on(vocabulary):
        tokens = Tokens(prompt=prompt, completion=spelt, vocabulary=vocabulary)
        step = Step(messages=TASK, output=say("message"), tokens=tokens)
        return list(tokenise([Trajectory(id="1", steps=[step])], chat, 1000).groups[0][0].completion)

    assert trained_on(chat.fingerprint) == spelt
    assert trained_on("another model's") == usual


@pytest.mark.parametrize("family", ["qwen2_5", "smollm2"])
def test_the_separator_after_a_turn_is_context_without_loss(family):
    tokenizer, chat = load(family)
    [tree] = pack(tokenise([two_turns()], chat, 1000).groups[0], 1000)
    assert tree.trie.depths == list(range(len(tree.trie)))
    end = (
        next(at for at, target in zip(tree.sources, tree.targets, strict=True) if target in chat.stop_ids) + 1
    )
    assert tokenizer.decode(tree.trie.tokens[end : end + 2]) == "<|im_end|>\n"
    assert end not in tree.sources


def test_each_reasoning_turn_trains_in_the_context_it_was_sampled_in():
    tokenizer, chat = load("qwen3")
    trajectory = two_turns(reasoning=("FIRST", "SECOND"), between=[user("And?")])
    [tree] = pack(tokenise([trajectory], chat, 1000).groups[0], 1000)
    paths = sorted(tokenizer.decode([tree.trie.tokens[node] for node in path]) for path, _ in tree.spans)
    assert sorted(("FIRST" in path, "SECOND" in path) for path in paths) == [(False, True), (True, False)]
    assert all(word in tokenizer.decode(tree.targets) for word in ("FIRST", "SECOND"))


def test_a_step_past_the_limit_is_dropped_and_counted_and_nothing_left_is_an_error(capsys):
    policy = Policy(tiny.model(), SFTSettings())
    long = two_turns(between=[user("very " * 500)])
    stage = train.train(policy, [long], SFTSettings(max_length=300, epochs=1))
    assert (stage.data["steps"], list(stage.data["dropped"].values())) == (1, [1])
    assert "dropped: steps longer than 300 tokens" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"Nothing is left.*2 steps longer than 5 tokens"):
        train.train(policy, [long], SFTSettings(max_length=5))


def test_the_loss_is_the_mean_over_the_reply_tokens_of_a_batch_that_spans_trees():
    policy, (plain, _) = Policy(tiny.model(), SFTSettings()), tiny.network()
    policy.budget = replace(policy.budget, most=50)
    batch = [two_turns(), two_turns(between=[user("Go on.")])]
    examples = [each for group in tokenise(batch, policy.model.chat, 1000).groups for each in group]
    assert len(policy.pack(examples)) > 1
    expected = -torch.cat([tiny.one_by_one(plain, each.prompt, each.completion) for each in examples]).mean()
    stage = train.train(policy, batch, SFTSettings(epochs=1))
    assert stage.history[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_failed_unfinished_and_held_out_runs_are_left_out(tmp_path):
    store = store_of(
        tmp_path / "traces.db",
        two_turns("unscored"),
        two_turns("solved", score=Score(outcome=1)),
        two_turns("failed", score=Score(outcome=0)),
        two_turns("crashed", status="agent_error"),
        two_turns("held out", score=Score(outcome=1), task=Task(id="t", split="test")),
    )
    [stage] = tracegym.train_sft(tiny.saved(tmp_path / "base"), store=store, out=tmp_path / "out").recipe
    assert stage.data["trajectories"] == 2
    assert sorted(stage.data["left_out"].values()) == [1, 1, 1]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"lora_rank": 8}),
        ("llama", {"lora_rank": 8, "precision": "bf16"}),
        ("qwen3", {"lora_rank": 0, "precision": "bf16"}),
        ("sliding", {"lora_rank": 0}),
        ("qwen3_5", {"lora_rank": 8}),
    ],
)
def test_the_checkpoint_holds_what_was_learnt(architecture, options, tmp_path):
    base, trajectory = tiny.saved(tmp_path / "base", architecture), two_turns()
    store = store_of(tmp_path / "traces.db", trajectory)
    tracegym.train_sft(base, store=store, out=tmp_path / "out", epochs=60, learning_rate=0.02, **options)
    [step] = tiny.ask(open_model(tmp_path / "out"), [trajectory.steps[1].messages], SHELL, max_tokens=20)
    assert (step.output.content, step.finish_reason) == ("Done.", "stop")


@pytest.mark.heavy
def test_plain_transformers_loads_the_checkpoint_and_replies_alike(tmp_path):
    store, out = store_of(tmp_path / "traces.db", two_turns()), tmp_path / "out"
    base = tiny.saved(tmp_path / "base")
    tracegym.train_sft(base, store=store, out=out, lora_rank=16, epochs=120, learning_rate=0.02)
    program = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
import sys
tokenizer = AutoTokenizer.from_pretrained({str(out)!r})
model = AutoModelForCausalLM.from_pretrained({str(out)!r})
messages = {[{"role": each.role, "content": each.content} for each in TASK]!r}
tools = {SHELL!r}
inputs = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_tensors="pt")
print(model.generate(**inputs, max_new_tokens=80)[0].tolist())
assert "tracegym" not in sys.modules and "peft" not in type(model).__module__
"""
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    [step] = tiny.ask(open_model(out), [TASK], SHELL, max_tokens=80)
    assert json.loads(printed) == step.tokens.prompt + step.tokens.completion
    assert step.output.tool_calls[0].arguments == '{"command": "ls"}'
    assert tracegym.Checkpoint.read(out).base_model == base
    assert {"README.md", "model.safetensors", "chat_template.jinja"} <= {path.name for path in out.iterdir()}
