"""How the gateway's calls become episodes."""

import json

import pytest

import tracegym
from tests.app.gateway.clients import LOOK, Served, echo, refusal, result, until, user
from tests.scripted import ScriptedModel, call, say
from tracegym import InfraError, Step
from tracegym.app.gateway import episodes
from tracegym.core.registry import registry

SYSTEM = {"role": "system", "content": "Be brief."}


def named(name):
    return {"X-Tracegym-Episode": name}


def shape(served):
    return [(run.status, len(run.steps), len(run.tool_results)) for run in served.runs()]


@pytest.mark.parametrize("file", ["traces.db", "traces.jsonl"])
def test_a_conversation_is_one_episode_that_is_done_at_each_answer(start, tmp_path, file):
    served, history, ids = start(store=tmp_path / file), [SYSTEM], set()
    for turn in (1, 2):
        history.append(user(f"Question {turn}"))
        asking, first = served.chat(*history, tools=[LOOK])
        history += [asking, result(asking, f"found {turn}")]
        answer, second = served.chat(*history, tools=[LOOK])
        history.append(answer)
        ids |= {first, second}
        assert shape(served) == [("done", 2 * turn, turn)]
    [run] = served.runs()
    assert ({run.id}, run.answer, run.task.prompt) == (ids, "re: found 2", "Question 1")
    assert [(each.call_id, each.name, each.arguments, each.content) for each in run.tool_results] == [
        ("call_1", "look", '{"n": 1}', f"found {turn}") for turn in (1, 2)
    ]


def test_a_history_is_known_however_a_client_writes_it_again(start):
    served = start(
        lambda request: say('{"a":1,  "b":2}\n') if len(request.messages) > 2 else call("look", x=1.50)
    )
    asking, episode = served.chat(SYSTEM, user("Hi"))
    asking["tool_calls"][0]["function"]["arguments"] = '{ "x":1.50 }'
    del asking["content"]
    history = [
        {"role": "developer", "content": "It is noon."},
        user([{"type": "text", "text": "Hi"}]),
        asking,
    ]
    history.append(result(asking, "found"))
    assert served.chat(*history)[1] == episode
    answer = {"role": "assistant", "name": "me", "content": '{"b": 2, "a": 1}'}
    assert served.chat(*history[2:], answer, user("And with the start trimmed?"))[1] == episode


def test_an_apps_own_turn_after_a_call_does_not_break_the_episode(start):
    served = start(lambda request: call("look", id="") if len(request.messages) == 1 else say("ok"))
    asking, episode = served.chat(user("Hi"))
    summary = {"role": "assistant", "content": "In short: found."}
    assert served.chat(user("Hi"), asking, result(asking, "found"), summary, user("More"))[1] == episode


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("told_by", ["call id", "user", "connection"])
def test_clients_with_the_same_opening_keep_their_own_episodes(start, told_by, order):
    served = start()
    with Served(served.gateway, None, None) as other:
        clients = [served, other if told_by == "connection" else served]
        fields = [{"call id": {"tools": [LOOK]}, "user": {"user": name}}.get(told_by, {}) for name in "ab"]
        opened = [client.chat(user("Hi"), **own) for client, own in zip(clients, fields, strict=True)]
        for at in (0, 1)[::order]:
            reply, episode = opened[at]
            then = result(reply, str(at)) if told_by == "call id" else user(str(at))
            assert clients[at].chat(user("Hi"), reply, then, **fields[at])[1] == episode
    assert [run.answer for run in served.runs()] == ["re: 0", "re: 1"]


def test_a_reply_is_continued_once_and_only_with_its_own_history(start):
    served = start(lambda _: say("ok"))
    reply, episode = served.chat(user("A"))
    assert served.chat(user("B"), reply, user("More"))[1] != episode
    assert served.chat(user("A"), reply, user("More"))[1] == episode
    assert served.chat(user("A"), reply, user("Or rather"))[1] != episode


def test_a_header_or_url_joins_unrelated_calls(start):
    served, name = start(), "tickets/é 42"
    _, episode = served.chat(user("Plan"), headers={"X-Tracegym-Role": "planner", **named(name.encode())})
    url = served.gateway.url.replace("/v1", f"/episodes/{name}/v1")
    client = served.openai.with_options(base_url=url)
    assert client.chat.completions.create(model="m", messages=[user("Act")]).episode_id == episode
    assert [each.id for each in client.models.list()] == ["scripted"]
    assert served.chat(user("By id"), headers=named(episode))[1] == episode
    [run] = served.runs()
    assert (run.task.id, run.task.prompt, [step.agent for step in run.steps]) == (
        name,
        "Plan",
        ["planner", "", ""],
    )
    assert client.post(f"/episodes/{episode}/score", body={"score": 1}, cast_to=object)["score"] == 1
    both = served.post(f"{url}/chat/completions", json={"messages": [user("Hi")]}, headers=named("other"))
    for response in (both, *(served.send_chat(user("Hi"), headers=named(each)) for each in ("", "x" * 257))):
        assert refusal(response) == (400, "input_error")


def test_a_score_ends_an_episode_and_can_be_corrected(start):
    served = start()
    _, episode = served.chat(user("Hi"), tools=[LOOK], headers=named("t/1"))
    told = served.post("episodes/t/1/score", json={"score": 1}).json()
    assert told == {"episode_id": episode, "status": "done", "score": 1}
    assert served.post(f"episodes/{episode}/score", json={"score": 0.25}).is_success
    assert served.chat(user("yes"), headers=named("t/1"))[1] != episode
    assert served.post("episodes/t/1/score", json={"answer": "Re: yes"}).is_success
    assert [(run.answer, run.score.outcome) for run in served.runs()] == [('{"n": 1}', 0.25), ("re: yes", 1)]
    for body in ({}, {"score": 2}, {"score": "good"}, {"reward": 1}, {"answer": 3}, {"self": 1}):
        assert refusal(served.post("episodes/t/1/score", json=body)) == (400, "input_error")
    for unknown in ("t/2", episode[:2]):
        assert refusal(served.post(f"episodes/{unknown}/score", json={"score": 1})) == (
            404,
            "episode_not_found",
        )


def test_an_answer_is_judged_by_the_stores_verifier(start):
    served = start(lambda _: say('{"risk": "low", "confidence": "high"}'))
    with tracegym.Store(served.store) as store:
        store.use_verifier("field:risk")
    route = f"episodes/{served.chat(user('Hi'))[1]}/score"
    bodies = ({"answer": "high"}, {"score": 1}, {"answer": "high"}, {"answer": "low"})
    assert [served.post(route, json=body).json()["score"] for body in bodies] == [0, 1, 0, 1]


def test_a_label_given_meanwhile_survives_the_next_call(start):
    served = start()
    reply, episode = served.chat(user("Hi"))
    with tracegym.Store(served.store) as store:
        store.score(episode, 0.5)
    served.chat(user("Hi"), reply, user("More"))
    assert [(len(run.steps), run.score.outcome) for run in served.runs()] == [(2, 0.5)]


def test_a_deleted_episode_does_not_come_back(start):
    served = start()
    _, episode = served.chat(user("A secret"), headers=named("t"))
    with tracegym.Store(served.store) as store:
        store.delete(episode)
    served.chat(user("Hi"), headers=named("t"))
    assert [(run.task.id, run.task.prompt, len(run.steps)) for run in served.runs()] == [("t", "Hi", 1)]


def test_a_named_episode_is_continued_without_its_name_only_if_no_other_fits(start):
    served = start()
    reply, plain = served.chat(user("Hi"))
    _, with_name = served.chat(user("Hi"), headers=named("t"))
    assert [served.chat(user("Hi"), reply, user("More"))[1] for _ in range(2)] == [plain, with_name]


@pytest.mark.parametrize(
    ("finish", "status"),
    [("length", "truncated"), ("content_filter", "infra_error"), ("error", "infra_error")],
)
def test_a_demanded_call_is_an_answer_and_a_cut_reply_is_not(start, finish, status):
    class Cut(ScriptedModel):
        async def complete(self, request):
            return Step.answering(request, say("It was"), finish_reason=finish)

    start().chat(user("Hi"), tools=[LOOK], tool_choice="required")
    (served := start(Cut(None))).chat(user("Hi"))
    assert [(run.status, run.answer) for run in served.runs()] == [("done", '{"n": 1}'), (status, None)]


def test_an_idle_episode_is_interrupted_and_a_late_result_still_joins(start):
    served = start(idle=0.05)
    asking, _ = served.chat(user("Hi"), tools=[LOOK])
    until(lambda: shape(served) == [("interrupted", 1, 0)])
    served.chat(user("Hi"), asking, result(asking, "late"))
    assert shape(served) == [("done", 2, 1)]


def test_a_failed_call_is_noted_and_its_retry_joins(start):
    failures = [InfraError("lost")]

    def flaky(request):
        if len(request.messages) > 1 and failures:
            raise failures.pop()
        return echo(request)

    served = start(flaky)
    asking, _ = served.chat(user("Hi"), tools=[LOOK])
    assert served.send_chat(user("Hi"), asking, result(asking, "x")).status_code == 503
    assert [(run.status, run.error) for run in served.runs()] == [("infra_error", "lost")]
    served.chat(user("Hi"), asking, result(asking, "x"))
    assert shape(served) == [("done", 2, 1)]


def test_episodes_go_on_after_a_restart(start):
    served = start()
    asking, episode = served.chat(user("Hi"), tools=[LOOK])
    _, other = served.chat(user("Other"), headers=named("t"))
    served.gateway.close()
    assert shape(served) == [("interrupted", 1, 0), ("done", 1, 0)]
    served = start()
    assert served.chat(user("Hi"), asking, result(asking, "x"))[1] == episode
    assert served.chat(user("More"), headers=named("t"))[1] == other
    assert shape(served) == [("done", 2, 1), ("done", 2, 0)]


@pytest.mark.parametrize(("limit", "value"), [("MOST_EPISODES", 2), ("MOST_BYTES", 50_000)])
def test_old_episodes_are_forgotten_but_can_still_be_named(start, monkeypatch, limit, value):
    monkeypatch.setattr(episodes, limit, value)
    served = start()
    asking, first = served.chat(user("Hi"), tools=[LOOK])
    _, second = served.chat(user("Named"), headers=named("t"))
    for number in range(15):
        served.chat(user(str(number)))
    assert served.runs()[0].status == "interrupted"
    assert served.chat(user("Hi"), asking, result(asking, "x"))[1] != first
    assert served.chat(user("More"), headers=named("t"))[1] == second
    assert served.post(f"episodes/{first}/score", json={"score": 1}).json()["status"] == "done"


def test_an_endless_episode_goes_on_as_a_new_one(start, monkeypatch):
    monkeypatch.setattr(episodes, "MOST_STEPS", 2)
    served = start()
    for _ in range(5):
        served.chat(user("Hi"), headers=named("t"))
    assert [(run.task.id, len(run.steps)) for run in served.runs()] == [("t", 2), ("t", 2), ("t", 1)]


def test_a_call_that_cannot_be_stored_is_not_answered(start, tmp_path):
    class Full(tracegym.Store):
        def step(self, trajectory_id, index, step):
            if step.messages[0].content == "Too much":
                raise OSError("No space left on device")
            super().step(trajectory_id, index, step)

    with Full(tmp_path / "traces.db") as store:
        served = start(store=store)
        assert refusal(response := served.send_chat(user("Too much"))) == (503, "infra_error")
        assert "No space left" in response.text
        served.chat(user("Less"))
        assert [run.status for run in store.trajectories()] == ["infra_error", "done"]


def test_redaction_changes_what_the_store_and_listeners_get_and_not_the_call(start, tmp_path, monkeypatch):
    heard = []
    monkeypatch.setattr(registry(), "emit", lambda event, **arguments: heard.append(arguments))
    served, text = start(redact_pattern=r"CASE-\d+"), "Ask ada@corp.test about CASE-7781"
    asking, _ = served.chat(user(text), tools=[LOOK])
    assert shape(served) == [("running", 1, 0)]
    answer, episode = served.chat(user(text), asking, result(asking, text))
    assert answer["content"] == f"re: {text}"
    served.post(f"episodes/{episode}/score", json={"answer": f"re: {text}"})
    [run] = served.runs()
    assert (run.solved, len(run.steps), run.answer[:7]) == (True, 2, "re: Ask")
    stored = json.dumps(run.model_dump()).encode() + b"".join(
        each.read_bytes() for each in tmp_path.iterdir()
    )
    assert b"ada@corp" not in stored
    assert b"CASE-7781" not in stored
    assert heard[-1]["trajectory"].answer == run.answer
    assert "ada@corp" not in str(heard) and "CASE-7781" not in str(heard)


def test_a_redacted_episode_is_scored_by_its_real_name_and_answer_after_a_restart(start):
    with (served := start(redact_pattern=r"CASE-\d+")).gateway:
        served.chat(user("CASE-7781"), headers=named("CASE-7781"))
    served = start(redact_pattern=r"CASE-\d+")
    assert served.post("episodes/CASE-7781/score", json={"answer": "re: CASE-7781"}).json()["score"] == 1
