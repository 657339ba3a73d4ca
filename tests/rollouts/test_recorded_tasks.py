"""Evaluation on the tasks of a store."""

import pytest

import tracegym
from tests import tiny
from tests.rollouts.apps import build
from tests.scripted import ScriptedModel, say


def test_a_model_that_was_trained_on_the_test_split_is_not_evaluated_on_it_in_silence(tmp_path):
    store, out = tmp_path / "traces.db", tmp_path / "out"
    agent = tracegym.record(build("langchain", tracegym.load(ScriptedModel(lambda _: say("yes")))), store)
    for number in range(20):
        with tracegym.episode(task=f"T-{number}") as episode:
            agent.invoke({"messages": [("user", f"Ticket {number}")]})
            episode.score(1.0, answer="yes")
    base = tiny.saved(tmp_path / "base")
    warning = (
        tracegym.train_sft(base, store=store, out=out, epochs=1, hold_out=False).recipe[0].data["warning"]
    )
    with pytest.warns(tracegym.TracegymWarning) as caught:
        tracegym.evaluate(f"store:{store}", out, tasks=1, max_tokens=2)
    assert f"{out}: {warning}" in [str(each.message) for each in caught]
