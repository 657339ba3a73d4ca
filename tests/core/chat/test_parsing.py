"""From sampled ids back to a message."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.chat.families import EVERY, SHELL, TASK, calling, load, tool
from tests.scripted import say

ONE_OF_EACH = ["qwen2_5", "qwen3_5_nothink", "llama3_1", "glm4moe", "glm4_7", "smollm2"]
THINKERS = ["qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "glm5"]
seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)


def parse(family, text, tools=SHELL):
    tokenizer, chat = load(family)
    return chat.parse(chat.prompt(TASK, tools), tokenizer.encode(text, add_special_tokens=False), tools)


def round_trip(family, output, tools=SHELL):
    chat = load(family)[1]
    return chat.parse(*chat.example(TASK, tools, output), tools)


def arguments(message):
    return [json.loads(call.arguments) for call in message.tool_calls]


@pytest.mark.parametrize("family", EVERY)
def test_a_reply_comes_back_with_or_without_its_end_token(family):
    chat = load(family)[1]
    for output in (say("It is 21°C,\n\nand 東京 is dry."), say(""), calling({"command": "ls"}), calling({})):
        prompt, completion = chat.example(TASK, SHELL, output)
        for ids in (completion, completion[:-1]):
            parsed = chat.parse(prompt, ids, SHELL)
            assert (parsed.content, parsed.reasoning) == (output.content, None)
            assert [(c.name, c.arguments) for c in parsed.tool_calls] == [
                (c.name, c.arguments) for c in output.tool_calls
            ]


@pytest.mark.parametrize("family", [family for family in EVERY if family != "llama3_1"])
def test_reasoning_text_and_parallel_calls_are_told_apart(family):
    output = calling(*({"command": each} for each in "aab"), content="Three.", reasoning="Let me\nthink.")
    parsed = round_trip(family, output)
    assert parsed.reasoning == (output.reasoning if family in THINKERS else None)
    assert (parsed.content, arguments(parsed)) == ("Three.", arguments(output))
    assert len({call.id for call in parsed.tool_calls + round_trip(family, output).tool_calls}) == 6


FRAGMENTS = ["</tool_call>", "<tool_call>", "</parameter>", "</arg_value>", "</think>", "<|im_end|>"]
FRAGMENTS += ["\n", " ", '"', "\\", "}", "{", "42", "null", "é", "😀"]


@pytest.mark.parametrize("family", [*ONE_OF_EACH, "qwen3", "phi3"])
@seeded
@given(parts=st.lists(st.sampled_from(FRAGMENTS), max_size=6))
def test_any_string_argument_comes_back_unchanged(family, parts):
    command = "x".join(parts)
    assert arguments(round_trip(family, calling({"command": command}))) == [{"command": command}]


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_values_keep_the_types_that_the_schema_gives_them(family):
    null = {"type": "null"}
    cases = {
        "zip": ({"type": "string"}, "75001"),
        "word": ({"type": "string"}, "None"),
        "json": ({"type": "string"}, '{"a":1}'),
        "count": ({"type": "integer"}, 3),
        "ratio": ({"type": "number"}, 0.5),
        "flag": ({"type": "boolean"}, False),
        "list": ({"type": "array"}, [1, "a", True]),
        "map": ({"type": "object"}, {"a": None}),
        "maybe": ({"anyOf": [{"type": "string"}, null], "default": None}, None),
        "digits": ({"anyOf": [{"type": "string"}, null], "default": None}, "12"),
        "either": ({"type": ["integer", "null"]}, 7),
        "level": ({"enum": ["1", "2"]}, "1"),
        "code": ({"$ref": "#/$defs/Code"}, "404"),
        "free": ({}, 5),
        "wrong": ({"type": "integer"}, "many"),
    }
    schema = tool("set", "Set.", **{name: case[0] for name, case in cases.items()})
    schema["function"]["parameters"]["$defs"] = {"Code": {"type": "string"}}
    output = calling({name: case[1] for name, case in cases.items()}, name="set")
    assert round_trip(family, output, [schema]).tool_calls[0].arguments == output.tool_calls[0].arguments


RAW = '{ "x":1.50,\n "note": "caf\\u00e9"}'


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("smollm2", f'<tool_call>{{"name": "unlisted", "arguments": {RAW}}}</tool_call>'),
        ("qwen2_5", f'<tool_call>\n{{"arguments":{RAW} , "name":"unlisted"}}\n</tool_call>\n'),
        (
            "llama3_1",
            f'<|python_tag|>{{"type": "function", "name": "unlisted", "parameters": {RAW}}}<|eom_id|>',
        ),
    ],
)
def test_json_arguments_are_kept_as_written(family, text):
    parsed = parse(family, text)
    assert [(call.name, call.arguments) for call in parsed.tool_calls] == [("unlisted", RAW)]
    assert parsed.content is None


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_call_markup_is_text_when_there_are_no_tools(family):
    tokenizer, chat = load(family)
    _, completion = chat.example(TASK, SHELL, calling({"command": "ls"}))
    parsed = chat.parse(chat.prompt(TASK, []), completion, [])
    assert not parsed.tool_calls
    assert parsed.content == tokenizer.decode(completion[:-1]).rpartition("</think>")[2].lstrip()


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_call_cut_off_anywhere_is_text(family):
    chat = load(family)[1]
    prompt, completion = chat.example(TASK, SHELL, calling({"command": "ls é"}))
    cuts = [chat.parse(prompt, completion[:end], SHELL) for end in range(len(completion) - 1)]
    assert not any(cut.tool_calls for cut in cuts)
    assert "ls é" in cuts[-1].content


@pytest.mark.parametrize(
    ("family", "body"),
    [
        ("smollm2", '{"name": "shell", "arguments": "ls"}'),
        ("smollm2", '{"name": "shell", "arguments": ["ls"]}'),
        ("smollm2", '{"name": "shell", "arguments": {"n": NaN}}'),
        ("smollm2", '{"name": "shell", "arguments": {"n": 1e999}}'),
        ("smollm2", '{"name": "shell", "arguments": {"command": "a"b"}}'),
        ("smollm2", '{"name": "shell", "arguments": {}, "name": "other", "arguments": {}}'),
        ("smollm2", '{"name": "shell"}'),
        ("smollm2", '{"name": 3, "arguments": {}}'),
        ("smollm2", '{"name": "\\ud800", "arguments": {}}'),
        pytest.param("smollm2", '{"name": "shell", "arguments": {"a": ' + "[" * 5000, id="deep"),
        (
            "qwen3_5_nothink",
            "<function=shell>\n<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n</function>",
        ),
        ("qwen3_5_nothink", "<function=shell>\nls\n</function>"),
        ("glm4moe", "shell\n<arg_key>command</arg_key>\n"),
        ("glm4moe", '{"name":"shell"}'),
    ],
)
def test_a_malformed_call_stays_text(family, body):
    text = f"<tool_call>{body}</tool_call>"
    assert parse(family, text) == say(text)


@pytest.mark.parametrize("text", ['{"name": "Ada", "age": 36}', 'Try {"name": "shell", "parameters": {}}'])
def test_json_that_llama_only_says_is_not_a_call(text):
    assert parse("llama3_1", text) == say(text)


def test_a_good_call_beside_a_broken_one_is_kept():
    parsed = parse(
        "smollm2", '<tool_call>{"na<tool_call>{"name": "shell", "arguments": {}}</tool_call> Done.'
    )
    assert (parsed.content, arguments(parsed)) == ('<tool_call>{"na Done.', [{}])


@pytest.mark.parametrize("family", THINKERS)
def test_unfinished_reasoning_is_not_an_answer_or_a_call(family):
    tokenizer, chat = load(family)
    markup = (
        tokenizer.decode(chat.example(TASK, SHELL, calling({}))[1][:-1]).rpartition("</think>")[2].strip()
    )
    prompt, completion = chat.example(TASK, SHELL, calling({}, reasoning=f"Maybe {markup}"))
    parsed = chat.parse(prompt, completion[: completion.index(tokenizer.vocab["</think>"])], SHELL)
    assert (parsed.reasoning, parsed.content, parsed.tool_calls) == (f"Maybe {markup}", "", [])


@pytest.mark.parametrize("family", ONE_OF_EACH)
@seeded
@given(data=st.data())
def test_a_damaged_completion_gives_a_message_that_can_be_stored_and_rendered(family, data):
    tokenizer, chat = load(family)
    prompt, ids = chat.example(TASK, SHELL, calling({"command": "ls é", "n": [1]}))
    start = data.draw(st.integers(0, len(ids)))
    noise = data.draw(st.lists(st.integers(0, len(tokenizer) + 9), max_size=3))
    parsed = chat.parse(prompt, ids[:start] + noise + ids[start + data.draw(st.integers(0, 3)) :], SHELL)
    assert all(isinstance(each, dict) for each in arguments(parsed))
    assert type(parsed).model_validate_json(parsed.model_dump_json()) == parsed
    assert len(chat.prompt([*TASK, parsed], SHELL)) > len(prompt)
