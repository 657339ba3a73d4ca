"""Checks all that can be checked of a recipe before any work starts."""

from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from tracegym.core.benchmark import Benchmark, draw_tasks
from tracegym.core.errors import InputError
from tracegym.core.noun import Settings
from tracegym.core.readers.documents import Document
from tracegym.core.registry import registry
from tracegym.core.rewards import open_rewards
from tracegym.core.settings import GRPOSettings, RoundSettings, SFTSettings
from tracegym.core.trajectory import Task
from tracegym.pipeline.agents import AgentSettings, BenchmarkSpec, Setup
from tracegym.pipeline.evolve import SearchSettings, check_reviewer, search_tasks
from tracegym.pipeline.grpo import check_tasks, check_validation
from tracegym.pipeline.logs import check_logs
from tracegym.pipeline.recipe.sampling import check_sampling, stages_sampled
from tracegym.pipeline.recipe.settings import GRPO, Recipe
from tracegym.pipeline.run_settings import SpendingSettings
from tracegym.pipeline.sft import check_runs
from tracegym.pipeline.teaching import Teacher
from tracegym.pipeline.training import check_model, trainable_name
from tracegym.plugins.models.expert import has_advice
from tracegym.rollouts.spending import price_of


def check(recipe: Recipe, document: Document | None, finished: Collection[str] = ()) -> Benchmark:
    """An hour's run must not fail at its last stage for a misspelt name. Loads no weights.

    What only the `finished` stages needed, such as a teacher or a store, may be gone.
    """

    @contextmanager
    def at(*keys: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if document:
                raise document.fault(keys, str(error)) from None
            raise InputError(f"{'.'.join(keys)}: {error}") from None

    for keys, problem in _contradictions(recipe):
        with at(*keys):
            raise InputError(problem)
    with at("model"):
        trainable_name(recipe.model)
    for stage in stages_sampled(recipe):
        with at(*stage.keys):
            check_sampling(recipe, stage)
    with at("log"):
        check_logs(recipe.log)
    with at("benchmark"):
        benchmark = Setup(recipe.benchmark, AgentSettings(sandbox=recipe.sandbox)).benchmark
    for key in ("agent", "verifier"):
        with at(key):
            Setup(benchmark, AgentSettings(**{key: getattr(recipe, key)}))
    with at("eval"):
        setup = _setup(recipe, recipe.eval, benchmark)
        setup.check(next(tasks_of(recipe, recipe.eval, benchmark, recipe.eval.split)))
    if recipe.eval.reviewer:
        with at("eval", "reviewer"):
            check_model(recipe.eval.reviewer)
    if recipe.sft and "sft" not in finished:
        with at("sft", "trainer"):
            registry().load("trainer", recipe.sft.trainer)
        if store := recipe.own_traces:
            with at("sft", "store"):
                check_runs(store, recipe.narrowed(recipe.sft, SFTSettings))
        elif "collect" not in finished:
            with at("collect"):
                _check_teacher(recipe, benchmark)
    if recipe.dagger and "dagger" not in finished:
        with at("dagger"):
            setup, tiers = _setup(recipe, recipe.dagger, benchmark), _tiers(recipe, recipe.dagger)
            check_tasks(setup, rounds := recipe.narrowed(recipe.dagger, RoundSettings), tiers)
            if rounds.validation_tasks:
                check_validation(setup, rounds, tiers)
            spending = recipe.narrowed(recipe.dagger, SpendingSettings)
            Teacher(recipe.options(recipe.dagger)["teacher"], setup.benchmark, spending)
    if recipe.grpo and "grpo" not in finished:
        with at("grpo", "trainer"):
            registry().load("trainer", recipe.grpo.trainer)
        for name, choice in recipe.grpo.rewards.items():
            with at("grpo", "rewards", name):
                open_rewards({name: choice}, load=False)
        with at("grpo"):
            settings, tiers = recipe.narrowed(recipe.grpo, GRPOSettings), _tiers(recipe, recipe.grpo)
            check_tasks(_setup(recipe, recipe.grpo, benchmark), settings, tiers)
        if recipe.grpo.teacher:
            with at("grpo", "teacher"):
                check_model(recipe.grpo.teacher, benchmark)
        asked = {"validation_tasks", "validate_every"} & recipe.grpo.model_fields_set
        if asked and (cause := why_no_validation(recipe, recipe.grpo, benchmark)):
            with at("grpo", max(asked)):
                raise InputError(f"{cause} Add some, or leave this key out.")
    if recipe.evolve and "evolve" not in finished:
        with at("evolve", "reviewer"):
            check_reviewer(recipe.evolve.reviewer)
        with at("evolve"):
            setup = _setup(recipe, recipe.evolve, benchmark)
            search_tasks(setup, recipe.narrowed(recipe.evolve, SearchSettings))
    return benchmark


def tasks_of(recipe: Recipe, section: Settings, benchmark: Benchmark, split: str) -> Iterator[Task]:
    return draw_tasks(benchmark, split, recipe.options(section)["seed"], _tiers(recipe, section))


def why_no_validation(recipe: Recipe, grpo: GRPO, benchmark: Benchmark) -> str | None:
    """Why GRPO cannot have the validation tasks that it would use."""
    if grpo.validation_tasks:
        setup = Setup(benchmark, recipe.narrowed(grpo, AgentSettings))
        try:
            check_validation(setup, recipe.narrowed(grpo, GRPOSettings), _tiers(recipe, grpo))
        except InputError as error:
            return str(error).partition(". ")[0].rstrip(".") + "."  # its remedy is for `eval`
    return None


def _contradictions(recipe: Recipe) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each key that would have no effect or spoil the result, and why."""
    if not (recipe.trainings or recipe.evolve):
        yield ("sft",), "There is nothing to train. Leave sft or grpo on, or use `tracegym eval`."
    if recipe.collect.model_fields_set and not recipe.sft:
        yield ("collect",), "Only SFT learns from these traces, and it is off. Leave this section out."
    if recipe.collect.model_fields_set and recipe.own_traces:
        yield ("sft", "store"), "SFT learns from this store or from `collect`. Leave one of them out."
    if recipe.collect.split != "train":
        yield ("collect",), "SFT learns from the train split only. Leave out `split`."
    if recipe.eval.split == "train":
        yield ("eval", "split"), "Tasks that are trained on cannot measure a model. Write test or validation."
    if recipe.evolve and (recipe.eval.system_prompt is not None or not recipe.eval.evolved_prompt):
        key = "system_prompt" if recipe.eval.evolved_prompt else "evolved_prompt"
        yield ("eval", key), "The evolved prompt would not be measured. Leave out this key, or `evolve`."
    if recipe.grpo and not any(recipe.grpo.rewards):
        yield ("grpo", "rewards"), "It names no reward. Write composite, or leave it out."
    for name, rounds in recipe.trainings.items():
        if not isinstance(rounds, RoundSettings):
            continue
        unused = {
            ("steps", "difficulty"): rounds.stages and "the stages set it",
            ("mastery", "revisit"): rounds.curriculum != "adaptive" and "the curriculum is not adaptive",
            ("validate_every",): not rounds.validation_tasks and "validation_tasks is 0",
        }
        for keys, cause in unused.items():
            for key in keys:
                if cause and key in rounds.model_fields_set:
                    yield (name, key), f"It has no effect, since {cause}. Leave it out."


def _tiers(recipe: Recipe, section: Settings) -> list[int]:
    return recipe.narrowed(section, AgentSettings).difficulty


def _setup(recipe: Recipe, section: Settings, benchmark: BenchmarkSpec) -> Setup:
    setup = Setup(benchmark, episodes := recipe.narrowed(section, AgentSettings))
    for role in episodes.keep:
        check_model(role.partition("=")[2], setup.benchmark)
    return setup


def _check_teacher(recipe: Recipe, benchmark: Benchmark) -> None:
    section = recipe.collect
    setup = _setup(recipe, section, section.benchmark or benchmark)
    tasks = list(islice(tasks_of(recipe, section, setup.benchmark, "train"), section.count(setup.benchmark)))
    if section.model == "expert" and (cause := _why_no_expert(setup.benchmark, tasks)) is not None:
        raise InputError(
            f"The benchmark has no scripted expert to learn from{cause}. Name a teacher with `model` under "
            "collect, give your own traces with `store` under sft, or write `sft: off`."
        )
    teacher = check_model(section.model, setup.benchmark)
    setup.check(tasks[0], teacher)
    priced = teacher and (price_of(teacher, None) or getattr(teacher, "in_process", False))
    if section.max_cost and not (section.prices or priced):
        raise InputError(
            f"max_cost needs the price of {section.model}, which is not known. "
            "Give input_price and output_price, in dollars for a million tokens."
        )


def _why_no_expert(benchmark: Benchmark, tasks: Iterable[Task]) -> str | None:
    """None if it advises, or has a script for any of the tasks."""
    if has_advice(benchmark):
        return None
    cause = ""
    for task in tasks:
        try:
            if isinstance(script := benchmark.expert(task), Generator):
                next(script, None)
        except NotImplementedError as error:
            cause = f" ({str(error).rstrip('.')})" if str(error) else ""
            continue
        except InputError:
            raise
        except Exception:  # noqa: BLE001 - the benchmark's code, whose faults an episode will report
            return None
        return None
    return cause
