"""Guesses a reply's next tokens from its own context and from earlier replies."""

from collections import Counter, defaultdict

_ORDERS = (8, 4, 2)
_LOOK_BACK = 512
_MAX_REMEMBERED = 200_000
#: Stands for "whatever followed the same two tokens earlier in this context".
_COPY = -1


class Drafter:
    """Tool calls repeat themselves, and file names and flags are copied, so n-grams guess much of a reply.

    A guess only lets one forward pass cover several positions. Each token is still sampled from the
    model, and the guess is dropped where the sample differs, so the distribution is unchanged.
    """

    def __init__(self) -> None:
        #: How often each n-gram was seen in a reply, and how often each guess after it was right.
        self._seen = Counter[tuple[int, ...]]()
        self._right: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)

    def learn(self, prompt: list[int], completion: list[int]) -> None:
        if len(self._seen) > _MAX_REMEMBERED:
            self._seen.clear()
            self._right.clear()
        text = prompt[-_LOOK_BACK:]
        for token in completion:
            guesses = [token, _COPY] if _copied(text) == token else [token]
            for order in _ORDERS:
                self._seen[key := tuple(text[-order:])] += 1
                self._right[key].update(guesses)
            text.append(token)

    def draft(self, tokens: list[int], limit: int, least: float) -> list[int]:
        """Up to `limit` tokens, for as long as the chance that all are right is at least `least`."""
        text, guessed, chance = tokens[-_LOOK_BACK:], list[int](), 1.0
        while len(guessed) < limit:
            token, sure = self._guess(text + guessed)
            if token is None or (chance := chance * sure) < least:
                break
            guessed.append(token)
        return guessed

    def _guess(self, text: list[int]) -> tuple[int | None, float]:
        for order in _ORDERS:
            if seen := self._seen[key := tuple(text[-order:])]:
                token, right = self._right[key].most_common(1)[0]
                return _copied(text) if token == _COPY else token, right / (seen + 0.25)
        return _copied(text), 0.75


def _copied(text: list[int]) -> int | None:
    for at in range(len(text) - 2, max(len(text) - _LOOK_BACK, 0), -1):
        if text[at] == text[-1] and text[at - 1] == text[-2]:
            return text[at + 1]
    return None
