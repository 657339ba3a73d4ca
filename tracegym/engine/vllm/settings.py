"""Reads the settings that say where vLLM runs and how it is started. It needs no torch."""

import shlex
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from tracegym.core.errors import InputError

KEY_VARIABLE = "VLLM_API_KEY"
#: The only values that --max-lora-rank takes.
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_SECRETS = {"--api-key": KEY_VARIABLE, "--hf-token": "HF_TOKEN"}


def read_urls(text: str) -> list[str]:
    """Each URL once, without its `/v1`. Specs and settings are stored, so one with a secret is refused."""
    if any(mark in text for mark in "@?#"):
        raise InputError(
            "A vLLM URL may hold no user, password or query, since it is stored with the run. "
            f"Put the key in the environment variable {KEY_VARIABLE}."
        )
    urls = [each.strip().rstrip("/").removesuffix("/v1") for each in text.split(",")]
    for url in urls:
        if not _is_url(url):
            raise InputError(f"{url!r} is not the URL of a vLLM server. Write it as http://localhost:8000.")
    return list(dict.fromkeys(urls))


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        named = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return named and text.isprintable() and " " not in text


def command_words(command: str) -> list[str]:
    """The words of `vllm_command`."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"vllm_command cannot be read: {error}. Check its quotes.") from error
    if not words or "\0" in command:
        raise InputError("vllm_command names no program. Write it as: vllm serve")
    for word in words:
        if variable := _SECRETS.get(word.partition("=")[0].replace("_", "-")):
            raise InputError(
                f"vllm_command is stored with the run, so it may hold no key. Put the key in {variable}."
            )
    return words


def program_of(words: list[str]) -> str:
    if not (found := shutil.which(Path(words[0]).expanduser() if words[0].startswith("~/") else words[0])):
        raise InputError(
            f"There is no program {words[0]!r} to start vLLM with. Install vLLM in an environment of its "
            "own, and name its program, as in vllm_command: /opt/vllm/bin/vllm serve"
        )
    return str(found)


def served_rank(rank: int) -> int:
    """The --max-lora-rank that a LoRA of this rank needs."""
    if rank > LORA_RANKS[-1]:
        raise InputError(f"vLLM serves no LoRA of a rank above {LORA_RANKS[-1]}. Lower lora_rank.")
    return next(each for each in LORA_RANKS if each >= rank)
