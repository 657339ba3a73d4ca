"""Text to token ids and back, with users' text never read as a control token."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from tracegym.core.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Vocabulary:
    """A private copy of a tokenizer, because transformers changes the settings of its own on each call.

    `guard` puts a random mark inside control-token text, so that it no longer matches the token.
    `encode` removes the mark in the normaliser, which runs after control tokens have been matched.
    """

    def __init__(self, tokenizer: Any, template: str) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise InputError(
                f"{type(tokenizer).__name__} is not supported. Use a model with a tokenizer.json."
            )
        self._tokenizer = type(backend).from_str(backend.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        special = {token.content for token in added.values() if token.special}
        # Qwen's <tool_call> and <think> are not flagged as special, but the template gives them a meaning.
        tags = {token.content for token in added.values() if re.fullmatch(r"<.+>|\[.+\]", token.content)}
        controls = special | {tag for tag in tags if tag in template}
        self.ids: dict[str, int] = {
            token.content: id for id, token in added.items() if token.content in controls
        }
        self.special, self.control = _any_of(special), _any_of(controls)
        self._mark = f"x{secrets.token_hex(12)}"

    def digest(self) -> str:
        entries = sorted(self._tokenizer.get_vocab().items())
        return hashlib.sha256(json.dumps(entries).encode()).hexdigest()

    def guard(self, value: Any, tokens: re.Pattern[str] | None = None) -> Any:
        """A JSON value in which every string is safe to hand to the template."""
        if isinstance(value, str):
            if _SURROGATE.search(value):
                value = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            return (tokens or self.control).sub(
                lambda found: self._mark.join((found[0][0], found[0][1:])), value
            )
        if isinstance(value, dict):
            return {self.guard(key, tokens): self.guard(item, tokens) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item, tokens) for item in value]
        return value

    def encode(self, text: str) -> list[int]:
        tokenizer = self._unmarking if self._mark in text else self._tokenizer
        ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def encode_after(self, before: str, text: str) -> list[int]:
        """The ids of `text` as a continuation: no token spans the join, and no space is prepended."""
        for anchor in (before[-64:], "\n", "0", "="):
            head, whole = self.encode(anchor), self.encode(anchor + text)
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return self.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=False)
        return text

    @cached_property
    def _unmarking(self) -> Any:
        config = json.loads(self._tokenizer.to_str())
        unmark = {"type": "Replace", "pattern": {"String": self._mark}, "content": ""}
        config["normalizer"] = {
            "type": "Sequence",
            "normalizers": [unmark, *filter(None, [config["normalizer"]])],
        }
        for token in config["added_tokens"]:
            if token["content"] in self.ids:
                token["normalized"] = False
        return type(self._tokenizer).from_str(json.dumps(config))
