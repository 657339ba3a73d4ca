"""Turns the rewards that a user chose, with their options, into weights and functions."""

import difflib
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from tracegym.core.errors import InputError, TracegymError, describe
from tracegym.core.protocols import Reward
from tracegym.core.readers.documents import read_yaml, typed
from tracegym.core.registry import registry
from tracegym.core.system.references import name_of

#: A failure can earn only `format` and `milestones`, which with `judge` weigh less than `binary` alone.
COMPOSITE: Mapping[str, float] = {
    "binary": 1.0,
    "temporal_decay": 0.2,
    "information_sparsity": 0.1,
    "uniqueness": 0.1,
    "format": 0.1,
    "milestones": 0.3,
}
DEFAULT_WEIGHTS = {**COMPOSITE, "judge": 0.1}
#: A weight, None for the reward's default weight, or the reward's options with an optional `weight`.
Choice = float | str | Mapping[str, Any] | None


class BadOption(InputError):
    """One of a reward's options is wrong. `option` lets the reader of a file name its line."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


def bound(name: str, target: Any, options: dict[str, Any], text: str, load: bool = True) -> Reward:
    """A class is made with the options. A function is given them at each call."""
    if isinstance(target, type):
        checked = _checked(name, target, _parameters(name, target), options, text)
        try:
            if not load and hasattr(target, "check_options"):
                target.check_options(**checked)
                return _unloaded
            made = target(**checked)
        except TracegymError:
            raise
        except Exception as error:  # the plugin's code
            raise InputError(f"The reward {name} cannot be made: {describe(error)}") from error
        return bound(name, made, {}, "")
    parameters = _parameters(name, target)
    count = 2 if _takes_environment(parameters, options) else 1
    checked = _checked(name, target, parameters[count:], options, text)
    try:
        inspect.signature(target).bind(*range(count), **checked)
    except TypeError as error:
        raise _no_function(name) from error
    function: Reward = target
    if count == 2 and not checked:
        return function
    return lambda trajectory, environment: target(*(trajectory, environment)[:count], **checked)


def _unloaded(trajectory: Any, environment: Any) -> float:
    raise TracegymError("The reward was only checked. Open it with load=True.")


def _no_function(name: str) -> InputError:
    return InputError(f"The reward {name} must be a function of (trajectory, environment) or (trajectory).")


def _parameters(name: str, target: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError) as error:
        raise _no_function(name) from error


def _takes_environment(parameters: list[inspect.Parameter], options: Mapping[str, Any]) -> bool:
    """In `def short(trajectory, limit=5)` the second parameter is an option."""
    if any(each.kind is each.VAR_POSITIONAL for each in parameters[:2]):
        return True
    return any(
        each.kind <= each.POSITIONAL_OR_KEYWORD
        and each.name not in options
        and (each.default is each.empty or each.default is None)
        for each in parameters[1:2]
    )


def _checked(
    name: str, target: Callable[..., Any], free: list[inspect.Parameter], options: dict[str, Any], text: str
) -> dict[str, Any]:
    """The options, each as the type that its parameter is annotated with."""
    named = {each.name: each for each in free if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    if text and not named:
        raise InputError(f"The reward {name} has no options. Write {name} alone.")
    options = options | ({next(iter(named)): text} if text else {})
    if not any(each.kind is each.VAR_KEYWORD for each in free):
        for option in sorted(options.keys() - named.keys()):
            close = difflib.get_close_matches(option, known := ["weight", *named], n=1)
            remedy = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."
            raise BadOption(f"The reward {name} has no option {option}. {remedy}", option)
    for option, parameter in named.items():
        if parameter.default is parameter.empty and option not in options:
            if not isinstance(target, type) and parameter.kind is not parameter.KEYWORD_ONLY:
                raise _no_function(name)
            raise BadOption(
                f"The reward {name} needs the option {option}. Write {name}:FILE.yaml with its options in "
                f"that file, or put them under {name} in a recipe."
            )
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):  # then the options are taken as they were written
        hints = get_type_hints(
            inspect.getattr_static(target, "__init__") if isinstance(target, type) else target,
            include_extras=True,
        )
    return {option: _value(name, option, value, hints.get(option, Any)) for option, value in options.items()}


def _value(name: str, option: str, value: Any, hint: Any) -> Any:
    try:
        return typed(value) if hint is Any else TypeAdapter(hint).validate_python(value)
    except PydanticUserError:  # a type that pydantic cannot check
        return value
    except ValidationError as error:
        problem = error.errors()[0]["msg"].replace("Input should", "It should")
        raise BadOption(
            f"The option {option} of the reward {name} is {value!r}. {problem}.", option
        ) from None


def open_rewards(
    chosen: Mapping[Any, Choice], *, load: bool = True
) -> tuple[dict[str, float], dict[str, Reward]]:
    """The weight and the function of each reward, by name.

    A key is a plugin, `plugin:OPTIONS.yaml`, `plugin:TEXT` (its first option), `module:function`,
    `file.py:function` or a function. `composite` stands for `COMPOSITE` times its weight, and a reward that
    is also named by itself takes the weight given there.

    With `load=False` they are only checked: a class that has `check_options` is asked that, and is not made.
    """
    if not isinstance(chosen, Mapping) or not chosen:
        raise InputError(f"The rewards are {chosen!r}. Give names and weights, as {{'binary': 1}}.")
    weights: dict[str, float] = {}
    functions: dict[str, Reward] = {}
    for key, choice in _spelt_out(chosen).items():
        name = key if isinstance(key, str) else name_of(key)
        if name in weights:
            raise InputError(f"Two rewards are called {name}. Rename one.")
        weights[name], functions[name] = _open(name, key, _options(choice), load)
    return weights, functions


def _spelt_out(chosen: Mapping[Any, Choice]) -> dict[Any, Choice]:
    others = {key: choice for key, choice in chosen.items() if key != "composite"}
    if "composite" not in chosen:
        return others
    options = _options(chosen["composite"])
    scale = _weight("composite", options.pop("weight", 1))
    for option in options:
        raise BadOption(f"The reward composite takes only a weight. Write {option} beside it.", option)
    replaced = {str(key).partition(":")[0] for key in others} - others.keys()
    return {name: scale * weight for name, weight in COMPOSITE.items() if name not in replaced} | others


def _options(choice: Choice) -> dict[str, Any]:
    given = choice if isinstance(choice, Mapping) else {"weight": choice}
    return {
        str(key).strip().lower().replace("-", "_").replace(" ", "_"): value
        for key, value in given.items()
        if value is not None
    }


def _weight(name: str, given: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(weight := float(given)):
            return weight
    raise BadOption(f"The weight of the reward {name} is {given!r}. Give a number.", "weight")


def _open(name: str, key: Any, options: dict[str, Any], load: bool) -> tuple[float, Reward]:
    plugin, _, text = name.partition(":")
    if not isinstance(key, str) or plugin not in registry().entries("reward"):
        plugin, text = name, ""
    if isinstance(key, str) and difflib.get_close_matches(name, ["composite"], cutoff=0.8):
        raise InputError(f"There is no reward named {name!r}. Did you mean composite?")
    target = registry().load("reward", plugin) if isinstance(key, str) else key
    document = read_yaml(text) if text.lower().endswith((".yaml", ".yml", ".json")) else None
    if document is not None and not isinstance(document.value, dict):
        raise document.fault((), f"write the options of {plugin} as lines of `key: value`.")
    merged = (_options(document.value) if document else {}) | options
    try:
        weight = _weight(name, merged.pop("weight", DEFAULT_WEIGHTS.get(plugin, 1.0)))
        return weight, bound(plugin, target, merged, "" if document else text, load)
    except BadOption as error:
        if document is None or error.option in options:
            raise
        place = [each for each in document.value if error.option in _options({each: ""})]
        raise document.fault(place[:1], str(error)) from None
