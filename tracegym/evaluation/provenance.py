"""Hashes and versions that say exactly what a result was measured with."""

import inspect
import platform
import shlex
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from tracegym.core.hashing import file_hash, value_hash
from tracegym.core.noun import Noun

_LIBRARIES = (
    "tracegym torch transformers litellm langchain langgraph autogen-agentchat strands-agents bashkit"
)
_SCRIPTS = {".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb"}
PromptSource = Literal["benchmark", "option", "checkpoint"]


class Provenance(Noun):
    """Each hash is a SHA-256."""

    #: Of the ids, prompts, inputs, choices and fingerprints of the tasks, in order.
    tasks: str
    #: Of a local model's weights, configuration, tokenizer and chat template.
    weights: str | None = None
    #: The commit of a model from the Hugging Face Hub.
    revision: str | None = None
    #: Of the prompt's UTF-8. Where it differs between tasks, of all of them with a NUL between.
    system_prompt: str
    system_prompt_from: PromptSource
    #: Of the file that defines the benchmark, agent, verifier or model, where that is not tracegym's.
    code: dict[str, str] = {}
    versions: dict[str, str]


def hub_revision(name: str) -> str | None:
    """Of a model that has been loaded. It reads the local cache only."""
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(name, "config.json")
    return Path(found).parent.name if isinstance(found, str) else None


def code_hash(made: Any) -> str | None:
    """Of the file that defines a function, a class, or an object's class. None for tracegym's own.

    For a `cmd:` agent, of the scripts that its command line names.
    """
    if isinstance(made, str):
        with suppress(OSError, ValueError):
            scripts = [Path(word) for word in shlex.split(made.removeprefix("cmd:"))]
            hashes = [file_hash(path) for path in scripts if path.suffix in _SCRIPTS and path.is_file()]
            return value_hash(hashes) if hashes else None
        return None
    made = getattr(made, "func", made)
    with suppress(TypeError, OSError, ValueError):  # built in, or typed at a prompt
        own = inspect.isroutine(made) or inspect.isclass(made)
        path = Path(inspect.getfile(inspect.unwrap(made) if own else type(made)))
        if not path.is_relative_to(Path(__file__).parents[1]):
            return file_hash(path)
    return None


def versions() -> dict[str, str]:
    """Of what is installed among the libraries that can change a result."""
    found = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
