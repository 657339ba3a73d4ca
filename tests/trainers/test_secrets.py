"""Training learns stand-ins, and no secret or placeholder."""

import base64
import json
import re

import pytest

import tracegym
from tests import tiny
from tests.core.chat.families import user
from tests.games import Corridor
from tests.scripted import ScriptedModel, call, say
from tests.stores import store_of
from tracegym import Message, Score, Step, Task, TracegymWarning, Trajectory
from tracegym.core.trajectory import Tokens
from tracegym.recorders.redaction import Redactor
from tracegym.recorders.redaction.stand_ins import StandIns
from tracegym.trainers.policy import Policy

PASSWORD, ADDRESS, KEY = "Hunter2Xk9", "ada.lovelace@example.org", "sk-" + "Zq81Lm4Tv7Rw2Yb6Nc3Kd9Hs"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("base"))


@pytest.fixture
def learnt(monkeypatch):
    """The prompt and the reply of each example that goes through the network."""
    texts, logprobs = [], Policy.logprobs

    def watched(policy, tree, *more):
        decode = policy.model.tokenizer.decode
        texts.extend((decode(list(each.prompt)), decode(list(each.completion))) for each in tree.examples)
        return logprobs(policy, tree, *more)

    monkeypatch.setattr(Policy, "logprobs", watched)
    return texts


def run(prompt, reply, number=0, label=None, **fields):
    reply = say(reply) if isinstance(reply, str) else reply
    return Trajectory(
        id=f"run-{number}",
        task=Task(id=f"task-{number}", prompt=prompt, split="train"),
        status="done",
        answer=reply.content,
        score=label and Score(outcome=1, answer=label),
        steps=[Step(messages=[user(prompt)], output=reply, **fields)],
    )


def swapped(*runs):
    """The first prompt and the reply of each."""
    stand_ins = StandIns(runs)
    stand_ins.remember(runs)
    steps = [stand_ins.swapped(each, str(at)).steps[0] for at, each in enumerate(runs)]
    return [(step.messages[0].content, step.output) for step in steps]


@pytest.mark.parametrize("learn_secrets", [False, True])
def test_sft_learns_a_secret_only_when_told_to(learn_secrets, base, learnt, tmp_path):
    named, chat = f"Use mysql -p{PASSWORD}", tiny.model().chat
    prompt, completion = chat.example([user("Log in.")], [], say(named))
    sampled = Tokens(prompt=prompt, completion=completion, vocabulary=chat.fingerprint)
    runs = [
        run("And now?", f"Try {PASSWORD}.", 0),
        run("Log in.", named, 1, label=named),
        run("Log in.", named, 2, tokens=sampled),
    ]
    store = store_of(tmp_path / "s.db", runs)
    tracegym.train_sft(base, store=store, out=tmp_path / "out", epochs=1, learn_secrets=learn_secrets)
    assert [PASSWORD in reply for _, reply in learnt[-3:]] == [learn_secrets] * 3
    assert list(tracegym.Store(store).trajectories()) == runs


@pytest.mark.parametrize("learn_secrets", [False, True])
def test_corrections_teach_a_secret_only_when_told_to(learn_secrets, base, learnt, tmp_path):
    options = {"steps": 1, "tasks_per_step": 2, "max_tokens": 8, "learn_secrets": learn_secrets}
    options |= {"teacher": ScriptedModel(lambda _: say(PASSWORD)), "teacher_prompt": f"password={PASSWORD}"}
    tracegym.train_dagger(base, Corridor, out=tmp_path / "out", **options)
    assert {PASSWORD in reply for _, reply in learnt} == {learn_secrets}


@pytest.mark.parametrize("redacted", [False, True])
def test_a_copied_value_is_still_a_copy_and_differs_between_runs(redacted):
    one = run(f"Mail {ADDRESS} with {KEY}", call("mail", to=ADDRESS, key=KEY))
    one = Redactor().trajectory(one) if redacted else one
    values = []
    for prompt, reply in swapped(one, one):
        to, key = json.loads(reply.tool_calls[0].arguments).values()
        assert prompt == f"Mail {to} with {key}"
        assert re.fullmatch(r"[a-z]+@[a-z]+\.[a-z]+" if redacted else r"[a-z]{3}\.[a-z]{8}@example\.org", to)
        assert re.fullmatch(r"\w{20,}" if redacted else r"sk-([A-Z][a-z]\d\d?){7}[A-Z][a-z]", key)
        values += [to, key]
    assert len({*values, ADDRESS, KEY}) == 6
    assert swapped(one, one) == swapped(one, one)


def test_a_later_step_still_extends_the_one_before():
    first = Step(messages=[user(f"Is {PASSWORD} valid?")], output=call("check", text=PASSWORD))
    told = Message(role="tool", content=f"password={PASSWORD}")
    second = Step(messages=[*first.messages, first.output, told], output=say("Yes."))
    first, second = StandIns([]).swapped(Trajectory(id="1", steps=[first, second]), "").steps
    assert second.messages[:2] == [*first.messages, first.output]
    assert PASSWORD not in second.model_dump_json()


@pytest.mark.parametrize(
    ("form", "part"),
    [
        ("Cookie: session={}; theme=dark", "a81Kq0zzP3mX"),
        ("Who is {}@example.org?", "ada.lovelace"),
        ("password: {}", "!#$*^~!#"),
        ('{{"password": {}}}', 48291377),
    ],
)
def test_a_value_keeps_its_type_and_a_part_can_be_copied(form, part):
    [(prompt, reply)] = swapped(run(form.format(part), call("use", value=part)))
    new = json.loads(reply.tool_calls[0].arguments)["value"]
    assert (new != part, type(new), str(new) in prompt) == (True, type(part), True)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: base64.b64encode(f"It is {text}\n".encode()).decode(),
        lambda text: text.encode().hex(),
        lambda text: text[::-1],
    ],
)
def test_a_password_that_the_model_decodes_can_still_be_decoded(encode):
    [(prompt, reply)] = swapped(run(f"Decode {encode(PASSWORD)}", f"password={PASSWORD}"))
    new = reply.content.removeprefix("password=")
    assert (new != PASSWORD, prompt) == (True, f"Decode {encode(new)}")


def test_a_secret_that_is_named_in_base64_is_not_learnt_decoded():
    [(prompt, reply)] = swapped(run(f"password: {base64.b64encode(PASSWORD.encode()).decode()}", PASSWORD))
    assert base64.b64decode(prompt.split()[1]).decode() == reply.content != PASSWORD


@pytest.mark.parametrize("labelled", [True, False])
def test_addresses_that_are_labels_stay_and_others_do_not(labelled):
    teams = ["soc@example.org", "it@example.org"] * 2
    runs = [
        run(f"From {ADDRESS}, for {teams[0]} or {teams[1]}", team, at, team if labelled else None)
        for at, team in enumerate(teams)
    ]
    assert [reply.content for _, reply in swapped(*runs)] == teams
    assert not any(ADDRESS in prompt for prompt, _ in swapped(*runs))


def test_a_label_that_comes_once_stays_only_if_it_cannot_be_copied():
    [(prompt, copied)] = swapped(run(f"From {ADDRESS}", ADDRESS, label=ADDRESS))
    [(_, known)] = swapped(run("Who is on call?", ADDRESS, label=ADDRESS))
    assert (prompt, known.content) == (f"From {copied.content}", ADDRESS)
    assert copied.content != ADDRESS


def test_redacted_labels_are_not_learnt_and_the_user_is_told():
    teams = ["soc@example.org", "it@example.org"] * 2
    runs = [Redactor().trajectory(run("Whose?", team, at, team)) for at, team in enumerate(teams)]
    with pytest.warns(TracegymWarning, match="labels were redacted"):
        assert not any("[" in reply.content for _, reply in swapped(*runs))


@pytest.mark.parametrize("benchmark", ["minictf", "world:seed-vault", "world:night-shift", "world:help-desk"])
def test_the_made_up_benchmarks_are_learnt_as_they_are(benchmark, tmp_path):
    tracegym.collect(benchmark, "expert", tasks=24 if benchmark == "minictf" else 2, store=tmp_path / "s.db")
    runs = list(tracegym.Store(tmp_path / "s.db").trajectories())
    stand_ins = StandIns(runs)
    stand_ins.remember(runs)
    assert runs and all(each.solved and stand_ins.swapped(each, "") is each for each in runs)


@pytest.mark.parametrize("form", ['password="supersecret"', "POSTGRES_PASSWORD=mysecretpassword"])
def test_a_password_that_ends_like_a_name_is_swapped_where_it_is_bare(form):
    secret = form.partition("=")[2].strip('"')
    [(prompt, reply)] = swapped(run(f"Log in with {form}", f"I used {secret}"))
    assert secret not in prompt + reply.content + Redactor().text(f"{form}\nI used {secret}")
    assert reply.content.split()[-1] in prompt


def test_a_mailbox_that_is_a_word_stays_in_the_name_of_a_tool():
    [(prompt, reply)] = swapped(run("From notifications@forge.example", call("list_notifications")))
    assert ("notifications" in prompt, reply.tool_calls[0].name) == (False, "list_notifications")
