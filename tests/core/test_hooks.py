"""Listeners are called as pluggy documents, and none can stop anything."""

import sys
from types import SimpleNamespace

import pytest

import tracegym
from tests.scripted import say
from tracegym import InputError, Step, TracegymWarning, hookimpl
from tracegym.core import episode as episode_module
from tracegym.core.episode import Episode, Sink
from tracegym.core.registry import Registry


@pytest.fixture
def plugins(monkeypatch):
    made = Registry()
    monkeypatch.setattr(episode_module, "registry", lambda: made)
    return made


def listen(plugins, package, function, hook="tracegym_step", **options):
    plugins.register(SimpleNamespace(**{hook: hookimpl(**options)(function)}), package)


def one_step(sink):
    episode = Episode(sink)
    episode.add_step(Step(messages=[], output=say("Done.")))
    return episode.finish()


def test_tryfirst_runs_first_and_trylast_last(plugins):
    heard = []
    listen(plugins, "first", lambda: heard.append("first"), tryfirst=True)
    listen(plugins, "earlier", lambda: heard.append("earlier"))
    listen(plugins, "later", lambda: heard.append("later"))
    listen(plugins, "last", lambda: heard.append("last"), trylast=True)
    one_step(Sink(None))
    assert heard == ["first", "later", "earlier", "last"]


def test_wrappers_run_around_the_others_and_get_their_results(plugins):
    heard = []

    def old_style(index):
        heard.append(f"old before {index}")
        outcome = yield
        heard.append(f"old after {outcome.get_result()}")

    def new_style(index):
        heard.append(f"new before {index}")
        results = yield
        heard.append(f"new after {results}")
        return [*results, 2]

    listen(plugins, "old", old_style, hookwrapper=True, tryfirst=True)
    listen(plugins, "new", new_style, wrapper=True)
    listen(plugins, "plain", lambda: heard.append("plain") or 1)
    one_step(Sink(None))
    assert heard == ["old before 0", "new before 0", "plain", "new after [1]", "old after [1, 2]"]


def test_a_method_listens_under_any_name(plugins):
    class Counter:
        steps = 0

        @hookimpl(specname="tracegym_train_step")
        def count(self, step):
            self.steps += step

    plugins.register(counter := Counter(), "counter")
    plugins.emit("train_step", trainer="sft", step=3, metrics={})
    assert counter.steps == 3


def raises():
    raise ValueError("no")


def exits():
    sys.exit("no")


def raises_before():
    raise ValueError("no")
    yield


def raises_after():
    yield
    raise ValueError("no")


def never_yields():
    return
    yield


def yields_twice():
    yield
    yield


@pytest.mark.parametrize(
    ("listener", "options", "cause"),
    [
        (raises, {}, "ValueError: no"),
        (exits, {}, "SystemExit: no"),
        *(
            (wrapper, {style: True}, cause)
            for style in ("wrapper", "hookwrapper")
            for wrapper, cause in [
                (raises_before, "ValueError: no"),
                (raises_after, "ValueError: no"),
                (never_yields, "did not yield"),
                (yields_twice, "yielded twice"),
            ]
        ),
    ],
)
def test_a_failing_listener_stops_no_agent_store_or_other_listener(
    plugins, tmp_path, listener, options, cause
):
    heard = []

    def around():
        results = yield
        heard.append("around")
        return results

    listen(plugins, "after", lambda: heard.append("after"))
    listen(plugins, "bad", listener, **options)
    listen(plugins, "before", lambda: heard.append("before"))
    listen(plugins, "around", around, wrapper=True)
    with tracegym.Store(tmp_path / "traces.db") as store:
        with pytest.warns(TracegymWarning, match=f"The step hook of bad failed: .*{cause}") as warned:
            run = one_step(Sink(store))
        assert list(store.trajectories()) == [run]
    assert (run.status, heard, len(warned)) == ("done", ["before", "after", "around"], 1)


def test_a_trainer_goes_on_when_a_listener_raises_or_forces_an_error(plugins):
    def forcing():
        (yield).force_exception(ValueError("forced"))

    heard = []
    listen(plugins, "good", lambda step: heard.append(step), "tracegym_train_step")
    listen(plugins, "bad", lambda step: 1 / 0, "tracegym_train_step")
    listen(plugins, "forcing", forcing, "tracegym_train_step", hookwrapper=True)
    with pytest.warns(TracegymWarning) as warned:
        plugins.emit("train_step", trainer="sft", step=3, metrics={})
    assert heard == [3]
    assert [str(each.message) for each in warned] == [
        "The train_step hook of bad failed: ZeroDivisionError: division by zero",
        "The train_step hook failed: ValueError: forced",
    ]


def test_ctrl_c_in_a_listener_still_stops_the_program(plugins):
    def interrupted():
        raise KeyboardInterrupt

    listen(plugins, "slow", interrupted)
    listen(plugins, "around", raises_after, wrapper=True)
    with pytest.raises(KeyboardInterrupt):
        one_step(Sink(None))


@pytest.mark.parametrize(
    ("listener", "options"), [(lambda stop: None, {}), (lambda: None, {"wrapper": True})]
)
def test_a_listener_that_cannot_work_is_refused(plugins, listener, options):
    with pytest.raises(InputError, match="odd implements a hook wrongly"):
        listen(plugins, "odd", listener, **options)


def test_a_plugin_cannot_listen_twice(plugins):
    plugins.register(plugin := SimpleNamespace(tracegym_step=hookimpl(lambda: None)), "once")
    with pytest.raises(InputError, match="twice names a plugin that is registered already"):
        plugins.register(plugin, "twice")
