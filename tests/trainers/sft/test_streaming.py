"""SFT on a store that is too large to tokenise first, and resuming it."""

import pytest
import torch
from safetensors.torch import load_file

import tracegym
from tests import tiny
from tests.core.chat.families import user
from tests.trainers.sft.test_train import store_of, two_turns
from tracegym import Score
from tracegym.recorders import catalogue
from tracegym.recorders.catalogue import catalogue_of
from tracegym.recorders.sqlite.reader import StoreReader
from tracegym.trainers.sft import dataset

OPTIONS = {"epochs": 1, "precision": "fp32"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("base"))


def runs(count):
    return [
        two_turns(f"{n:02}", between=[user(f"Run {n:02}.")], score=Score(outcome=n % 4 > 0))
        for n in range(count)
    ]


def same_weights(one, other):
    ours, theirs = (load_file(each / "model.safetensors") for each in (one, other))
    return all(torch.equal(ours[name], theirs[name]) for name in theirs)


@pytest.mark.heavy
@pytest.mark.parametrize("limit", [{"MOST_RUNS": 4}, {"MOST_TOKENS": 1000}])
def test_a_large_store_is_read_as_it_is_trained_on_and_gives_the_same_weights(
    limit, base, tmp_path, monkeypatch
):
    store = store_of(tmp_path / "s.db", *runs(40))
    [whole] = tracegym.train_sft(base, store=store, out=tmp_path / "whole", **OPTIONS).recipe
    reads, so_far, read = [], [], StoreReader._read
    monkeypatch.setattr(StoreReader, "_read", lambda self, id: (reads.append(id), read(self, id))[1])
    for name, value in limit.items():
        monkeypatch.setattr(dataset, name, value)
    [streamed] = tracegym.train_sft(
        base, store=store, out=tmp_path / "streamed", on_step=lambda *_: so_far.append(len(reads)), **OPTIONS
    ).recipe
    assert so_far[-1] - so_far[0] >= 30 - 2 * 4  # all but the first batch and the one that is fetched ahead
    assert same_weights(tmp_path / "whole", tmp_path / "streamed")
    assert (whole.data["report"]["sampled"], streamed.data["report"]["sampled"] <= 5) == (None, True)
    for name in "trajectories", "steps", "reply_tokens", "left_out":
        assert streamed.data[name] == whole.data[name]


def test_a_streamed_batch_with_nothing_to_learn_is_passed_over(base, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "MOST_RUNS", 4)
    empty = two_turns("empty")
    cut = empty.model_copy(
        update={"steps": [each.model_copy(update={"finish_reason": "length"}) for each in empty.steps]}
    )
    store = store_of(tmp_path / "s.db", cut, *runs(8))
    [stage] = tracegym.train_sft(base, store=store, out=tmp_path / "out", batch_size=1, **OPTIONS).recipe
    assert sorted(each["loss"] > 0 for each in stage.history) == [False] + [True] * 6


def test_a_sample_ends_when_enough_of_its_runs_have_something_to_learn(base, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "MOST_RUNS", 20)
    monkeypatch.setattr(dataset, "SAMPLED_RUNS", 4)
    options = {"store": store_of(tmp_path / "s.db", *runs(40)), "min_score": 0, "hold_out": False}
    assert tracegym.data_report(base, **options).sampled == 4
    assert tracegym.data_report(base, max_length=2, **options).sampled == 20


def test_an_outline_has_the_label_and_each_maker_of_steps(tmp_path):
    run = two_turns()
    steps = [
        run.steps[0].model_copy(update={"agent": name, "model": "m"}) for name in ("b\ud800", "", "b\ud800")
    ]
    with tracegym.Store(store_of(tmp_path / "s.db", run.model_copy(update={"steps": steps}))) as store:
        store.score("1", 0.5)
        [outline] = catalogue_of(store).outlines()
    assert [(each.agent, each.model) for each in outline.steps] == [("b\ud800", "m"), ("", "m")]
    assert outline.score.outcome == 0.5


@pytest.mark.parametrize(("room", "read_again"), [(1 << 20, []), (1, ["02", "03", "04"])])
def test_outlines_are_read_once_as_far_as_there_is_room_for_them(room, read_again, tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "_PAGE", 2)
    monkeypatch.setattr(catalogue, "MOST_KEPT", room)
    with tracegym.Store(store_of(tmp_path / "s.db", *runs(5))) as store:
        outlines, reads, outline = catalogue_of(store).outlines, [], catalogue._outline
        first = list(outlines())
        monkeypatch.setattr(
            catalogue, "_outline", lambda *given: (reads.append(given[1]), outline(*given))[1]
        )
        assert (list(outlines()), len(first), reads) == (first, 5, read_again)


def stop_at(last):
    def listen(trainer, step, metrics):
        if step == last:
            raise KeyboardInterrupt

    return listen


@pytest.mark.heavy
def test_lora_resumes_only_when_asked_and_only_from_the_same_work(base, tmp_path, capsys):
    options = OPTIONS | {"store": store_of(tmp_path / "s.db", *runs(16))}
    tracegym.train_sft(base, out=tmp_path / "alone", **options)

    def again(name, damage=False, **more):
        with pytest.raises(KeyboardInterrupt):
            tracegym.train_sft(base, out=tmp_path / name, on_step=stop_at(2), **options)
        for state in (tmp_path / name).glob(".tracegym-progress/*.pt") if damage else ():
            state.write_bytes(state.read_bytes()[:100])
        capsys.readouterr()
        tracegym.train_sft(base, out=tmp_path / name, **options | more)
        return capsys.readouterr().err

    assert "Resuming after step 1." in again("asked", resume=True)
    assert same_weights(tmp_path / "alone", tmp_path / "asked")
    assert "With --resume" in again("not asked")
    assert "other settings or data" in again("other", resume=True, learning_rate=1e-5)
    with pytest.raises(tracegym.InputError, match="is damaged"):
        again("damaged", damage=True, resume=True)


def test_no_run_goes_on_from_the_state_of_other_weights_or_reward_options(tmp_path, capsys):
    def sitting(spread, scale):
        model = tiny.saved(tmp_path / "base", initializer_range=spread)
        options = {"steps": 2, "tasks_per_step": 1, "rollouts": 2, "max_tokens": 2, "on_step": stop_at(2)}
        rewards = {scaled: {"scale": scale}}
        with pytest.raises(KeyboardInterrupt):
            tracegym.train_grpo(
                model, tiny.Coin, out=tmp_path / "out", rewards=rewards, resume=True, **options
            )
        return "Resuming after step 1." in capsys.readouterr().err

    def scaled(trajectory, scale=1):
        return scale

    sittings = [(0.1, 1), (0.1, 1), (0.2, 1), (0.1, 2)]
    assert [sitting(*each) for each in sittings] == [False, True, False, False]
