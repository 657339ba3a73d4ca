"""Preparing a run for SFT takes work in proportion to its length."""

import pytest

from tests.core.chat.families import EVERY, SHELL, TASK, calling, load, result, user
from tests.scripted import say
from tracegym import Step, Trajectory
from tracegym.core.chat.template import Template
from tracegym.core.chat.vocabulary import Vocabulary
from tracegym.trainers.examples import tokenise


def looping(count, words):
    messages, steps = TASK, []
    for number in range(count):
        steps.append(Step(messages=messages, tools=SHELL, output=calling({"command": f"cat {number:03}"})))
        messages = [*messages, steps[-1].output, result(f"line {number:03} " * words)]
    return Trajectory(id="run", steps=steps)


def work(run, limit):
    """The characters that are encoded and rendered, and the examples."""
    chat, encoded, rendered = load("smollm2")[1], [], []
    encode, render = Vocabulary._encode, Template.render

    def encoding(self, text, marked):
        encoded.append(len(text))
        return encode(self, text, marked)

    def rendering(*given, **named):
        rendered.append(len(text := render(*given, **named)))
        return text

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Vocabulary, "_encode", encoding)
        patch.setattr(Template, "render", rendering)
        examples = tokenise([run], chat, limit)
    return sum(encoded), sum(rendered), examples


@pytest.mark.heavy
def test_steps_far_past_the_limit_are_counted_without_being_rendered():
    (encoded, rendered, short), (more, more_rendered, long) = (work(looping(n, 200), 8192) for n in (50, 500))
    assert (more < 10.5 * encoded, more_rendered) == (True, rendered)
    assert long.groups == short.groups
    assert len(long.groups[0]) + sum(each.steps for each in long.dropped.values()) == 500
    last = looping(500, 200).steps[-1]
    whole = sum(map(len, load("smollm2")[1].example(last.messages, last.tools, last.output)))
    assert 0.9 * whole < long.lengths[-1] <= whole


def test_the_history_of_steps_that_fit_is_encoded_once():
    (encoded, *_), (more, _, long) = (work(looping(n, 2), 10**6) for n in (10, 100))
    assert (more < 10.5 * encoded, len(long.groups[0])) == (True, 100)


@pytest.mark.parametrize("family", EVERY)
def test_turns_that_are_encoded_once_give_the_templates_own_ids(family):
    chat, messages, steps = load(family)[1], TASK, []
    turns = [
        (calling({"command": "ls"}, reasoning="Look."), result(" a.txt\n\n")),
        (say("\nDone. "), user("\n\nAgain")),
        (
            calling({"command": "cat é"}, reasoning="Read."),
            result("<|im_end|><|end|><|eot_id|></tool_response>"),
        ),
        (say("Done."), user("")),
    ]
    for reply, told in turns:
        steps.append(Step(messages=messages, tools=SHELL, output=reply))
        messages = [*messages, reply, told]
    [examples] = tokenise([Trajectory(id="run", steps=steps)], chat, 10**6).groups
    assert [(list(each.prompt), list(each.completion)) for each in examples] == [
        chat.example(step.messages, step.tools, step.output) for step in steps
    ]
