"""`train dagger`: a teacher corrects the model's own episodes, and the model learns the corrections."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tracegym.core.checkpoint import Checkpoint, Stage
from tracegym.core.episode import StoreSpec
from tracegym.core.errors import TracegymError
from tracegym.core.protocols import Model
from tracegym.core.registry import registry
from tracegym.core.settings import DAggerSettings, StepListener
from tracegym.core.specs import ModelSpec, open_model
from tracegym.core.trajectory import Trajectory
from tracegym.pipeline.agents import BenchmarkSpec, Setup, SpendingSettings
from tracegym.pipeline.models import Location, check_model, hf_name
from tracegym.pipeline.resuming import FREE_IN_TRAINING, budget_in, inputs_hash
from tracegym.pipeline.training import RoundOptions, Training, check_processes, check_rounds, on_first_rank
from tracegym.plugins.models.expert import Expert
from tracegym.recorders.redaction.stand_ins import StandIns
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.spending import Metered, no_price, price_of

if TYPE_CHECKING:
    from tracegym.trainers.journal import Journal
    from tracegym.trainers.policy import Policy


class DAggerOptions(DAggerSettings, SpendingSettings, RoundOptions):
    """The flags of `tracegym train dagger`."""


def check(benchmark: BenchmarkSpec, teacher: ModelSpec, options: DAggerOptions) -> tuple[Setup, Model | None]:
    """Also gives the teacher, unless it has weights to load."""
    setup = check_rounds(benchmark, options)
    if teacher == "expert":
        opened: Model | None = Expert(corrects=True).for_benchmark(setup.benchmark)
    else:
        opened = check_model(teacher, setup.benchmark)
    if options.max_cost is not None and not (options.prices or (opened and price_of(opened))):
        raise no_price(opened.name if opened else f"hf:{hf_name(teacher)}")
    return setup, opened


@on_first_rank
def train_dagger(
    model: Location,
    benchmark: BenchmarkSpec,
    *,
    teacher: ModelSpec = "expert",
    out: Location,
    store: StoreSpec | None = None,
    resume: bool = True,
    log: Collection[str] = (),
    on_step: StepListener | None = None,
    **options: Any,
) -> Checkpoint:
    """Have a teacher correct the model's own episodes. `options` are the flags of `tracegym train dagger`.

    A run that was interrupted, or that met its spending cap, goes on where it stopped.
    """
    chosen = DAggerOptions(**options)
    check_processes(chosen, "dagger")
    training = Training("dagger", model, out, resume, log, on_step)
    (setup, opened), settings = check(benchmark, teacher, chosen), chosen.part(DAggerSettings)
    trainer = registry().load("trainer", "dagger")

    def train(policy: "Policy", runner: Runner, journal: "Journal") -> Stage:
        source, budget = opened or open_model(teacher), budget_in(journal.log, chosen.max_cost)
        if price := price_of(source, chosen.prices):
            source, journal.every_step = Metered(source, price, budget), True
        more = {} if settings.learn_secrets else {"disguise": partial(_disguised, settings)}
        stage: Stage = trainer(
            policy, runner, source, settings, chosen.difficulty, budget=budget, journal=journal, **more
        )
        if not stage.history:
            raise TracegymError("The spending cap was reached before anything was learnt. Raise --max-cost.")
        return stage.model_copy(update={"data": stage.data | {"teacher": source.name, "cost": budget.spent}})

    inputs = inputs_hash(chosen.on(setup.benchmark), [model, teacher], setup.name, free=FREE_IN_TRAINING)
    return training.in_rounds(setup, chosen, settings, store, inputs, train)


def _disguised(settings: DAggerSettings, runs: Sequence[Trajectory], step: int) -> list[Trajectory]:
    stand_ins = StandIns(runs)
    stand_ins.remember([settings.teacher_prompt, *runs])
    return [stand_ins.swapped(run, f"{settings.seed} {step} {at}") for at, run in enumerate(runs)]
