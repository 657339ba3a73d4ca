"""Reads the URLs of vLLM servers."""

from urllib.parse import urlsplit

from tracegym.core.errors import InputError

KEY_VARIABLE = "VLLM_API_KEY"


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
