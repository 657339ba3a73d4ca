"""Checks a recipe before any work starts, so that an hour's run does not fail late for a misspelt name."""

import warnings
from collections.abc import Collection, Generator, Iterable, Iterator

from tracegym.core.benchmark import Benchmark
from tracegym.core.errors import InputError, TracegymWarning, about
from tracegym.core.noun import Settings
from tracegym.core.registry import registry
from tracegym.core.settings import RoundSettings, TrainSettings
from tracegym.core.system.launcher import launched
from tracegym.core.trajectory import Task
from tracegym.engine.vllm import checks as vllm
from tracegym.pipeline import collect, dagger, evaluate, evolve, grpo, sft
from tracegym.pipeline.agents import AgentSettings, Setup
from tracegym.pipeline.episodes import Episodes
from tracegym.pipeline.models import check_access, check_model, hf_name, trainable_name
from tracegym.pipeline.recipe.settings import SFT, Collect, DAgger, Eval, Evolve, Recipe, S
from tracegym.pipeline.tracking import check_trackers
from tracegym.pipeline.training import check_processes
from tracegym.plugins.models.expert import has_advice


def check_keys(recipe: Recipe) -> None:
    """What is wrong on any machine, as far as that shows without opening the benchmark."""
    for keys, problem in _contradictions(recipe):
        with about(*keys):
            raise InputError(problem)
    for name, section in recipe.sections.items():
        with about(name):
            options = recipe.options(section)
        if isinstance(options, AgentSettings):
            with about(name, "vllm"):
                vllm.check_settings(options, options.training)
                if _sampled(recipe, name) is None and options.vllm not in (None, vllm.START):
                    raise InputError(
                        f"Your server cannot have the weights that {name} samples, since this run makes "
                        "them. Write `vllm: start`. A URL can go under collect, for its teacher, or under "
                        "the first stage that trains, which is grpo with `sft: off`."
                    )


def check_stages(recipe: Recipe, finished: Collection[str] = ()) -> tuple[Benchmark, Episodes]:
    """Each stage's own check, which loads no weights. Gives the benchmark, and the episodes that measure.

    What only the `finished` stages needed, such as a teacher or a store, may be gone.
    """
    check_keys(recipe)
    with about("model"):
        trainable_name(recipe.model)
    with about("log"):
        check_trackers(recipe.log)
    with about("benchmark"):
        benchmark = Setup(recipe.benchmark, AgentSettings(sandbox=recipe.sandbox)).benchmark
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TracegymWarning)  # each stage gives its own when it runs
        with about("eval"):
            test = evaluate.check(benchmark, None, _with_roles(recipe.options(recipe.eval), benchmark))
        for name, section in recipe.sections.items():
            if name not in finished and not (name == "collect" and "sft" in finished):
                with about(name):
                    _check_stage(recipe, _with_roles(recipe.options(section), benchmark), benchmark)
    return benchmark, test


def check_machine(recipe: Recipe, finished: Collection[str]) -> None:
    """What is wrong on this machine: its GPUs, its launcher and its vLLM."""
    for name, options in _still_to_run(recipe, finished):
        model = hf_name(_sampled(recipe, name) or recipe.model)
        if isinstance(options, TrainSettings):
            with about(name):
                check_processes(options, getattr(options, "trainer", name))
                if options.gpus > 1 and not launched():
                    from tracegym.trainers.parallel.starting import check_gpus

                    check_gpus(options.gpus)
        if isinstance(options, AgentSettings) and options.vllm and model:
            with about(name, "vllm"):
                vllm.check_machine(model, options, options.training, options.max_tokens)


def check_hosted(recipe: Recipe, finished: Collection[str]) -> None:
    """Make a tiny call to each hosted model, so that a wrong key shows now and not hours in."""
    for name, options in _still_to_run(recipe, finished):
        with about(name):
            check_access(options)


def _still_to_run(recipe: Recipe, finished: Collection[str]) -> Iterator[tuple[str, Settings]]:
    """A recipe on `steps:` runs every stage again, once it has finished."""
    last = "evolve" if recipe.evolve else [*recipe.trainings][-1]
    done_with = {"collect": "sft", "eval": f"evaluating {last}"}
    for name, section in recipe.sections.items():
        if "swap" in finished or not (name in finished or done_with.get(name) in finished):
            yield name, recipe.options(section)


def _check_stage(recipe: Recipe, options: Settings, benchmark: Benchmark) -> None:
    match options:
        case Collect():
            _check_teacher(options, benchmark)
        case SFT():
            with about("trainer"):
                registry().load("trainer", options.trainer)
            if recipe.own_traces:
                with about("store"), sft.check(recipe.own_traces, options):
                    pass
        case DAgger():
            dagger.check(benchmark, str(options.teacher), options)
        case grpo.GRPOOptions():
            grpo.check(benchmark, options)
        case Evolve():
            evolve.check(benchmark, options.reviewer, options)


def _with_roles(options: S, benchmark: Benchmark) -> S:
    """The options, once the models that they keep for other roles are known to be there."""
    for role in options.keep if isinstance(options, AgentSettings) else ():
        check_model(role.partition("=")[2], benchmark)
    return options


def _sampled(recipe: Recipe, stage: str) -> str | None:
    """The model that a stage samples. None for weights that the run has yet to make."""
    if stage == "collect":
        return recipe.collect.model
    return recipe.model if stage == next(iter(recipe.trainings), "evolve") else None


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
    if recipe.swaps:
        yield from _against_swapping(recipe)
    elif recipe.calibrate.model_fields_set:
        yield ("calibrate",), "A recipe calibrates on `benchmark: steps:STORE` only. Leave this section out."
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


def _against_swapping(recipe: Recipe) -> Iterator[tuple[tuple[str, ...], str]]:
    for key, given in (("collect", recipe.collect.model_fields_set), ("evolve", recipe.evolve)):
        if given:
            yield (key,), "A recipe on steps: learns from the recorded calls alone. Leave this section out."
    if recipe.sft and recipe.sft.store:
        yield ("sft", "store"), "SFT learns from the store that steps: names. Leave it out."
    if recipe.sft and not recipe.sft.hold_out:
        yield ("sft", "hold_out"), "The threshold is set on held-out runs. Leave it out."
    for key in ("split", "temperature", "attempts", "reviewer", "system_prompt", "tasks"):
        if getattr(recipe.eval, key) != getattr(Eval(), key):
            yield (
                ("eval", key),
                "The swap is measured as it is deployed, on the whole test split. Leave it out.",
            )


def _check_teacher(options: Collect, benchmark: Benchmark) -> None:
    if options.model == "expert":
        alone = collect.check(options.benchmark or benchmark, None, options)
        if (cause := _why_no_expert(alone.setup.benchmark, alone.tasks)) is not None:
            raise InputError(
                f"The benchmark has no scripted expert to learn from{cause}. Name a teacher with `model` "
                "under collect, give your own traces with `store` under sft, or write `sft: off`."
            )
    collect.check(options.benchmark or benchmark, options.model, options)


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
