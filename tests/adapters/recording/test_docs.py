"""The code in the recording page runs."""

import re
from pathlib import Path

from tests.adapters.recording.agents import LANGCHAIN
from tests.scripted import call, in_turn, openai_server, say

PAGE = Path(__file__).parents[3] / "docs" / "recording.md"


def test_the_examples_record_a_run_and_an_episode(stored):
    with openai_server(in_turn(call("owner", host="web-3"), say("The red team."))) as server:
        names = {"model": LANGCHAIN.model(server.url)}
        for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
            if "otel:" not in block:  # that one is run beside a collector, in test_otel.py
                exec(block, names)
    run, episode = stored()
    assert (run.answer, len(run.steps)) == ("The red team.", 2)
    assert (episode.task.id, len(episode.steps), episode.solved) == ("ticket-42", 4, True)
