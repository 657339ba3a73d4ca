"""`train_sft` and `data_report`: from stored runs to a checkpoint folder."""

from typing import Any

from tracegym.app.choosing import Choice
from tracegym.app.training import Location, TrainingRun, trainable_name
from tracegym.core.checkpoint import Checkpoint
from tracegym.core.data_report import DataReport
from tracegym.core.errors import InputError
from tracegym.core.progress import note
from tracegym.core.registry import registry
from tracegym.core.training import SFTSettings
from tracegym.recorders.reading import Traces, open_traces

_NOT_HELD_OUT = "The store's validation and test tasks were trained on, so they cannot measure this model."


def train_sft(model: Location, *, store: Location, out: Location, **options: Any) -> Checkpoint:
    """Teach a model the store's finished trajectories. `options` are the flags of `tracegym train sft`."""
    settings = SFTSettings(**options)
    run = TrainingRun(model, out)
    with open_traces(store) as traces:
        choice = _choose(traces, store, settings)
        train = registry().load("trainer", "sft")
        policy = run.load(settings)
        stage = train(policy, traces.trajectories(), settings, choice.why_not)
    if not settings.hold_out:
        note(_NOT_HELD_OUT)
        stage = stage.model_copy(update={"data": stage.data | {"warning": _NOT_HELD_OUT}})
    return run.save(policy, stage)


def data_report(model: Location, *, store: Location, **options: Any) -> DataReport:
    """What `train_sft` would learn from with these options, and how long it would take. Writes nothing."""
    settings = SFTSettings(**options)
    name = trainable_name(model)
    with open_traces(store) as traces:
        choice = _choose(traces, store, settings)
        registry().load("trainer", "sft")  # names the extra to install, if torch is missing
        from tracegym.trainers.policy import Policy
        from tracegym.trainers.survey import survey

        policy = Policy.load(name, settings)
        return survey(policy, traces.trajectories(), settings, choice.why_not, dry_run=True)[1]


def _choose(traces: Traces, store: Location, settings: SFTSettings) -> Choice:
    """An empty choice is refused here, before a model is loaded."""
    choice = Choice(traces.trajectories(), settings)
    if fault := choice.fault(traces.trajectories()):
        raise InputError(f"{store} {fault}")
    return choice
