"""Guesses the next tokens of a reply from n-grams, for speculative decoding."""

from collections import Counter, defaultdict
from collections.abc import Sequence

_ORDERS = (8, 4, 2)
_LOOK_BACK = 512
_MAX_REMEMBERED = 200_000
#: Stands for "whatever followed the same two tokens earlier in this context".
_COPY = "copy"


class Drafter:
    """Tool calls repeat themselves, and file names and flags are copied, so n-grams guess much of a reply.

    A guess only lets one forward pass cover several positions. Each token is still sampled from the
    model, and the guess is dropped where the sample differs, so the distribution is unchanged.
    """

    def __init__(self) -> None:
        #: How often each n-gram was seen in a reply, and how often each guess after it was right.
        self._seen = Counter[str]()
        self._right: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def learn(self, prompt: list[int], completion: list[int]) -> None:
        if len(self._seen) > _MAX_REMEMBERED:
            self._seen.clear()
            self._right.clear()
        text = recent_text(prompt)
        for token in map(chr, completion):
            guesses = [token, _COPY] if _copied(text) == token else [token]
            for order in _ORDERS:
                self._seen[key := text[-order:]] += 1
                right = self._right[key]
                for guess in guesses:
                    right[guess] = right.get(guess, 0) + 1
            text = text[1 - _LOOK_BACK :] + token

    def draft(self, text: str, limit: int, least: float) -> list[int]:
        """Up to `limit` tokens, for as long as the chance that all are right is at least `least`."""
        guessed, chance = list[int](), 1.0
        while len(guessed) < limit:
            token, sure = self._guess(text)
            if not token or (chance := chance * sure) < least:
                break
            guessed.append(ord(token))
            text += token
        return guessed

    def _guess(self, text: str) -> tuple[str, float]:
        for order in _ORDERS:
            if seen := self._seen.get(key := text[-order:]):
                right = self._right[key]
                token = max(right, key=right.__getitem__)
                return _copied(text) if token == _COPY else token, right[token] / (seen + 0.25)
        return _copied(text), 0.75


def recent_text(tokens: Sequence[int], before: str = "") -> str:
    """The last tokens with a character for each, which Python searches far faster than a list."""
    return (before + "".join(map(chr, tokens[-_LOOK_BACK:])))[-_LOOK_BACK:]


def _copied(text: str) -> str:
    at = text.rfind(text[-2:], 0, len(text) - 1)
    return text[at + 2] if at >= 0 else ""
