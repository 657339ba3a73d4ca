"""`train_grpo` and `train_dagger`: from a model and a benchmark to a checkpoint folder."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracegym.core.benchmark import draw_tasks, training_tasks
from tracegym.core.checkpoint import Checkpoint, Stage
from tracegym.core.episode import StoreSpec
from tracegym.core.errors import TracegymError
from tracegym.core.hashing import value_hash
from tracegym.core.noun import Settings
from tracegym.core.protocols import Reward
from tracegym.core.registry import registry
from tracegym.core.rewards import Choice, open_rewards
from tracegym.core.settings import DAggerSettings, GRPOSettings, RoundSettings, StepListener
from tracegym.core.specs import ModelSpec
from tracegym.core.trajectory import Trajectory
from tracegym.engine.vllm.checks import check_settings
from tracegym.engine.vllm.sampling import capped, served
from tracegym.pipeline.agents import AgentSettings, BenchmarkSpec, Setup
from tracegym.pipeline.ledger import open_ledger
from tracegym.pipeline.run_settings import SpendingSettings, deciding
from tracegym.pipeline.running import check_store, recording_to
from tracegym.pipeline.teaching import Teacher
from tracegym.pipeline.training import Location as Location
from tracegym.pipeline.training import TrainingRun as TrainingRun
from tracegym.pipeline.training import check_model, check_processes, on_first_rank
from tracegym.pipeline.training import trainable_name as trainable_name
from tracegym.recorders.redaction.stand_ins import StandIns
from tracegym.recorders.sqlite import trainings
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.spending import Budget
from tracegym.trainers.curriculum import open_curriculum

if TYPE_CHECKING:
    from tracegym.trainers.policy import Policy


@on_first_rank
def train_grpo(
    model: Location,
    benchmark: BenchmarkSpec,
    *,
    out: Location,
    store: StoreSpec | None = None,
    rewards: Mapping[Any, Choice] | None = None,
    resume: bool = False,
    log: Collection[str] = (),
    trainer: str = "grpo",
    on_step: StepListener | None = None,
    **options: Any,
) -> Checkpoint:
    """Improve a model on a benchmark's train split. `options` are the flags of `tracegym train grpo`.

    `rewards` gives each reward its weight or its options; left out, it is {"binary": 1}.
    """
    episodes, settings = AgentSettings(**_taken(options, AgentSettings)), GRPOSettings(**options)
    rounds = _Rounds("grpo", trainer, model, benchmark, out, store, resume, log, episodes, settings)
    if settings.teacher:
        check_model(settings.teacher, rounds.setup.benchmark)
    weights, functions = open_rewards(rewards or {"binary": 1.0})

    def train(policy: "Policy", runner: Runner, **journal: Any) -> Stage:
        stage: Stage = rounds.trainer(policy, runner, weights, settings, episodes.difficulty, **journal)
        return stage

    return rounds.run(train, [weights, [*(rewards or {}).values()]], on_step, weights, functions)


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
    episodes = AgentSettings(**_taken(options, AgentSettings))
    spending, settings = SpendingSettings(**_taken(options, SpendingSettings)), DAggerSettings(**options)
    rounds = _Rounds("dagger", "dagger", model, benchmark, out, store, resume, log, episodes, settings)
    source = Teacher(teacher, rounds.setup.benchmark, spending)

    def train(policy: "Policy", runner: Runner, journal: Any) -> Stage:
        # Beside the trainer's state, so that the two are kept and removed together.
        anchor = journal.path.with_suffix(".spending") / "ledger"
        with closing(open_ledger(anchor, value_hash(source.mark), None, resume, False)) as ledger:
            budget = Budget(spending.max_cost, ledger.spent, ledger.charge)
            journal.every_step = source.is_paid
            more = {"budget": budget, "journal": journal}
            if not settings.learn_secrets:
                more["disguise"] = partial(_disguised, settings)
            stage: Stage = rounds.trainer(
                policy, runner, source.open(budget), settings, episodes.difficulty, **more
            )
        if not stage.history:
            raise TracegymError("The spending cap was reached before anything was learnt. Raise --max-cost.")
        return stage.model_copy(update={"data": stage.data | {"teacher": source.name, "cost": budget.spent}})

    return rounds.run(train, [source.mark], on_step)


def _disguised(settings: DAggerSettings, runs: Sequence[Trajectory], step: int) -> list[Trajectory]:
    stand_ins = StandIns(runs)
    stand_ins.remember([settings.teacher_prompt, *runs])
    return [stand_ins.swapped(run, f"{settings.seed} {step} {at}") for at, run in enumerate(runs)]


def _taken(options: dict[str, Any], kind: type[Settings]) -> dict[str, Any]:
    return {name: options.pop(name) for name in kind.model_fields.keys() & options}


class _Rounds:
    """Training with the agent in the loop. All is checked before a model is loaded."""

    def __init__(
        self,
        stage: str,
        trainer: str,
        model: Location,
        benchmark: BenchmarkSpec,
        out: Location,
        store: StoreSpec | None,
        resume: bool,
        log: Collection[str],
        episodes: AgentSettings,
        settings: RoundSettings,
    ) -> None:
        check_settings(episodes, settings)
        check_processes(settings, trainer)
        self._run = TrainingRun(model, out, resume=resume, log=log)
        self.setup = Setup(benchmark, episodes, training=True)
        check_tasks(self.setup, settings, episodes.difficulty)
        if settings.validation_tasks:
            check_validation(self.setup, settings, episodes.difficulty)
        check_store(store)
        self._stage, self._name, self._model, self._out, self._store = stage, trainer, model, out, store
        self._episodes, self._settings = episodes.on(self.setup.benchmark), settings

    @property
    def trainer(self) -> Any:
        return registry().load("trainer", self._name)

    def run(
        self,
        train: Callable[..., Stage],
        deciding_too: list[object],
        on_step: StepListener | None,
        weights: Mapping[str, float] | None = None,
        rewards: Mapping[str, Reward] | None = None,
    ) -> Checkpoint:
        """`train` is given the policy, its runner and, if the trainer takes one, the journal."""
        run, setup, episodes, settings = self._run, self.setup, self._episodes, self._settings
        trainer, given = self.trainer, deciding(episodes, "concurrency", "timeout")
        work = [self._name, setup.name, given, deciding(settings), *deciding_too]
        chosen = episodes.model_dump(include={"agent", "keep", "live_tools", "verifier"})
        named = {"benchmark": setup.name} | {name: value for name, value in chosen.items() if value}
        with ExitStack() as sampling:
            # The server comes first, so that a trainer on the same GPU sizes its trees by what is left.
            name, asleep = trainable_name(self._model), ExitStack()
            if server := episodes.vllm and sampling.enter_context(served(name, episodes, settings)):
                from tracegym.engine.vllm.publishing import publishing, sleep_of

                # A plugin's trainer may update with the server awake.
                if self._name == self._stage and (sleep := sleep_of(server)):
                    asleep.enter_context(sleep())
            with run.loaded(settings, self._name) as policy:
                if server:
                    asleep.close()
                    sampling.enter_context(publishing(policy, server, Path(self._out)))
                runner = setup.runner(capped(server or policy.model, episodes), rewards=rewards or {})
                with (
                    recording_to(self._store) as sink,
                    trainings.recorded(
                        sink.recorder, self._stage, self._model, self._out, settings, weights
                    ) as keep,
                    run.journal_for(trainer, work, [keep, on_step]) as journal,
                ):
                    stage = train(policy, replace(runner, sink=sink), **journal)
                sampling.close()
                return run.save(policy, stage.model_copy(update={"data": named | stage.data}))


def check_tasks(setup: Setup, settings: RoundSettings, difficulty: list[int]) -> None:
    """Refuse tiers that have no task, before a model is loaded."""
    for tiers in [tiers for tiers, _ in settings.schedule] or [difficulty]:
        setup.check(next(training_tasks(setup.benchmark, settings.seed, tiers)))
    if settings.curriculum == "fixed":
        open_curriculum(setup.benchmark, settings, difficulty, {})


def check_validation(setup: Setup, settings: RoundSettings, difficulty: list[int]) -> None:
    setup.check(next(draw_tasks(setup.benchmark, "validation", settings.seed, settings.tiers(difficulty))))
