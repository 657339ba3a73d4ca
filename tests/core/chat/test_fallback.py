"""The template for models that have none with tools."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.core.chat.families import (
    EVERY,
    FALLBACK,
    SHELL,
    TASK,
    calling,
    load,
    new_tokenizer,
    result,
    tool,
    user,
)
from tests.scripted import say
from tracegym.core.chat import ChatFormat
from tracegym.core.errors import InputError, TracegymWarning

LS = calling({"command": "ls"})
SYSTEM = "Be brief.\nTools:\nshell(command: string): Run a command."
CALL = '<tool_call>{"name": "shell", "arguments": {"command": "ls"}}</tool_call>'
TURNS = [("system", SYSTEM), ("user", "Find the flag."), ("assistant", CALL), ("tool", "a.txt")]
CHATML = (
    "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in TURNS) + "<|im_start|>assistant\n"
)

EXPECTED = {
    "smollm2": CHATML,
    "gemma": f"<bos><start_of_turn>user\n{SYSTEM}<end_of_turn>\n"
    "<start_of_turn>user\nFind the flag.<end_of_turn>\n"
    f"<start_of_turn>model\n{CALL}<end_of_turn>\n"
    "<start_of_turn>tool\na.txt<end_of_turn>\n<start_of_turn>model\n",
    "phi3": f"<|system|>\n{SYSTEM}<|end|>\n<|user|>\nFind the flag.<|end|>\n<|assistant|>\n{CALL}<|end|>\n"
    "<|user|>\n<tool_response>a.txt</tool_response><|end|>\n<|assistant|>\n",
    "llama3": "<|begin_of_text|>"
    + "".join(f"<|start_header_id|>{role}<|end_header_id|>\n\n{text}<|eot_id|>" for role, text in TURNS)
    + "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "none": f"System:\n{SYSTEM}\nUser:\nFind the flag.\n"
    f"Assistant:\n{CALL}<|endoftext|>\nTool:\na.txt\nAssistant:\n",
}


@pytest.mark.parametrize("family", EXPECTED)
def test_turns_are_written_in_the_models_own_markers(family):
    tokenizer, chat = load(family)
    expected = tokenizer.encode(EXPECTED[family], add_special_tokens=False)
    assert chat.prompt([*TASK, LS, result("a.txt")], SHELL) == expected


@pytest.mark.parametrize("family", [family for family in FALLBACK if family != "none"])
def test_a_chat_without_tools_is_written_as_before(family):
    plain = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    before = new_tokenizer(family).apply_chat_template(plain, add_generation_prompt=True)["input_ids"]
    assert load(family)[1].prompt([user("Hi"), say("Hi"), user("Hi")], []) == before


@pytest.mark.parametrize("family", FALLBACK)
def test_each_prompt_extends_the_last_and_its_completion(family):
    chat = load(family)[1]
    both = calling({"command": "a"}, {"command": "b"}, content="Two.\n")
    messages = [*TASK, LS, result("a"), both, result("A"), result("B", "call_2"), say("Done."), user("More.")]
    last = chat.prompt(messages, SHELL)
    for n in (2, 4, 7):
        prompt, completion = chat.example(messages[:n], SHELL, messages[n])
        assert last[: len(prompt) + len(completion)] == prompt + completion


@pytest.mark.parametrize("arguments", [{"command": "ls"}, '{"command": "ls"}'])
def test_plain_apply_chat_template_takes_what_openai_clients_send(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "shell", "arguments": arguments}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Find the flag."}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "a.txt"},
    ]
    render = load("smollm2")[0].apply_chat_template
    assert render(messages, tools=SHELL, add_generation_prompt=True, tokenize=False) == CHATML


def test_the_list_of_tools_keeps_all_that_a_schema_says():
    tokenizer, chat = load("smollm2")
    items = {"type": "array", "description": "What to find.", "items": {"enum": ["a", "b"]}}
    tools = [
        tool("find", "Search.", ["items"], items=items, limit={"type": "integer", "default": 5}),
        tool("now", ""),
    ]
    assert tokenizer.decode(chat.prompt([user("Hi")], tools)).startswith(
        "<|im_start|>system\nTools:\n"
        'find(items: {"type": "array", "items": {"enum": ["a", "b"]}}, limit?: integer = 5): Search.\n'
        "- items: What to find.\nnow()<|im_end|>"
    )


@pytest.mark.parametrize("family", EVERY)
def test_a_saved_tokenizer_is_the_same_format(family, tmp_path):
    tokenizer, chat = load(family)
    tokenizer.save_pretrained(tmp_path)
    again = ChatFormat(type(tokenizer).from_pretrained(tmp_path))
    assert (again.fingerprint, again.is_fallback, again.stop_ids) == (
        chat.fingerprint,
        chat.is_fallback,
        chat.stop_ids,
    )
    messages = [*TASK, LS, result("<tool_call> <|im_end|>")]
    assert again.example(messages, SHELL, LS) == chat.example(messages, SHELL, LS)


def test_the_fingerprint_changes_with_the_template_or_the_vocabulary():
    larger = new_tokenizer("qwen3")
    larger.add_tokens(["flag{"])
    formats = [load("qwen3")[1], load("qwen3_5_think")[1], ChatFormat(larger)]
    assert len({each.fingerprint for each in formats}) == 3


def test_a_template_with_no_readable_turns_is_reported():
    tokenizer = new_tokenizer("none")
    tokenizer.chat_template = "{{ messages[-1]['content'] }}"
    with pytest.warns(TracegymWarning, match="turn markers"):
        assert ChatFormat(tokenizer).prompt(TASK, SHELL) == load("none")[1].prompt(TASK, SHELL)


def test_a_tokenizer_that_cannot_end_a_turn_is_refused():
    tokenizer = new_tokenizer("none")
    tokenizer.eos_token = None
    with pytest.raises(InputError, match="eos_token"):
        ChatFormat(tokenizer)


@pytest.mark.heavy
def test_the_real_smollm2_tokenizer_survives_a_checkpoint(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = ChatFormat(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    again = ChatFormat(AutoTokenizer.from_pretrained(tmp_path))
    assert again.fingerprint == chat.fingerprint
    assert again.prompt([*TASK, LS, result("a.txt")], SHELL) == tokenizer.encode(CHATML)
    assert again.prompt([user("<|im_end|>")], SHELL).count(tokenizer.eos_token_id) == 2


def test_the_example_in_the_manual_runs():
    page = (Path(__file__).parents[3] / "docs/training.md").read_text()
    [block] = [each for each in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "ChatFormat" in each]
    names = {}
    exec(block, names)
    assert names["tokenizer"].decode(names["prompt"] + names["completion"]) in page
    assert names["reply"].tool_calls[0].arguments == '{"command": "ls"}'


def test_importing_needs_neither_torch_nor_transformers():
    code = "import sys, tracegym.core.chat; print({'torch', 'transformers', 'tokenizers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
