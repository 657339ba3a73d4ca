import pytest

from tests.core.chat.families import SHELL, TASK, load, result


@pytest.mark.parametrize(("depth", "calls"), [(20, 1), (600, 0)])
def test_whatever_is_parsed_as_a_call_can_be_rendered_in_the_next_prompt(depth, calls):
    tokenizer, chat = load("smollm2")
    nested = "[" * depth + "]" * depth
    text = f'<tool_call>{{"name": "shell", "arguments": {{"command": {nested}}}}}</tool_call>'
    reply = chat.parse(chat.prompt(TASK, SHELL), tokenizer.encode(text), SHELL)
    assert len(reply.tool_calls) == calls
    assert nested in tokenizer.decode(chat.prompt([*TASK, reply, result("ok")], SHELL))
