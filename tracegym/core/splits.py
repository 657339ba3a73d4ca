"""Which split a recorded run is in. The `store:` benchmark, SFT and exports all ask here.

Every store's split rests on this: a change here moves users' test tasks into training.
"""

import hashlib
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from tracegym.core.trajectory import CORRECTED, SPLITS, Task, Trajectory

_MARK = "\0"
_YEAR, _NUMBER = r"(?:19|20)\d\d", r"(?:[0-3]?\d)"
_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_WEEKDAY = r"(?:(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?,? )?"
_DATE = "|".join(
    (
        rf"{_YEAR}[-/.][01]?\d[-/.]{_NUMBER}",
        rf"{_NUMBER}[-/.]{_NUMBER}[-/.]{_YEAR}",
        rf"{_NUMBER}/{_NUMBER}/\d\d",
        r"\d\d/\d\d(?=-\d\d:)",
        rf"{_NUMBER}(?:st|nd|rd|th)?[ /-]{_MONTH}(?:,?[ /-]{_YEAR})?",
        rf"{_MONTH} {_NUMBER}(?:st|nd|rd|th)?(?:,? {_YEAR})?",
    )
)
_ZONE = r"(?:z| ?(?:utc|gmt|[ecmp][sd]t|[cew]es?t|[bij]st))?(?: ?[+-][01]\d:?[034][05])?"
_CLOCK = rf"(?:\d\d?:\d\d:\d\d(?:[.,]\d{{1,9}})?|(?<!\w-)[012]?\d:[0-5]\d)(?: ?[ap]\.?m\b)?{_ZONE}"
_EPOCH = r"1\d{9}"
_TIME = "|".join(
    (
        rf"{_WEEKDAY}(?:{_DATE})(?:(?:[t_:-]|,? (?:at )?){_CLOCK}(?: {_YEAR})?)?",
        _CLOCK,
        rf"{_YEAR}[01]\d[0-3]\d[t_-]\d{{6}}z?",
        rf"{_EPOCH}\.\d{{3,9}}(?::\d+)?",
    )
)
#: In a structured input, which is spelt as JSON, these would run into the next word.
_ESCAPE = re.compile(r"\\(?:[nrt]|u[0-9a-f]{4})")
_FOUND = re.compile(
    # A redacted secret, and an IPv6 or MAC address, are kept whole.
    r"\[[a-z_]{3,11}_[0-9a-f]{12}\]|(?<![0-9a-z])(?:"
    r"(?:[0-9a-f]{0,4}:){4,7}[0-9a-f]{1,4}|[0-9a-f:]{1,30}::[0-9a-f:]{1,30}"
    rf"|(?<!\d[.:])(?P<time>{_TIME})"  # not the end of an address, with its port
    r"|(?P<uuid>[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
    r"|(?P<word>[0-9a-z]{6,}+)"
    r")(?![0-9a-z])",
    re.ASCII | re.IGNORECASE,
)
# What the words before a value say of it.
_GAP = r"""[\\"' :=#]{1,8}$"""
_NAMES_A_TIME = re.compile(
    rf"(?:time|timestamp|epoch|date|created|seen|(?<![a-z])(?:ts|at))(?:_?[mn]s)?{_GAP}"
)
_TRACING = "(?:req|request|trace|span|correlation|session|sess)"
_NAMES_A_TRACE = re.compile(rf"{_TRACING}(?:[ _-]?id{_GAP}|[_-]$)")
_NAMES_AN_ID = re.compile(rf"(?:(?:message|msg|transaction|logon|run|call)[ _-]?id|nonce|[ug]uid){_GAP}")
_NAMES_CONTENT = re.compile(
    r"(?:hash|hashes|md5|sha-?\d+|digest|checksum|file|sample|hex|base\d\d|decode|decrypt|crack|-enc\w*)"
    r"(?:\W{1,4}(?:is|of|this|the|file|string|value)){0,3}\W{1,8}$"
)
_NAMES_ANY_ID = re.compile(rf"(?<![a-z])id{_GAP}")
#: A token of both letter cases after any name of an id, as in `alertId: V1StGXR8_Z5jdHi6B-myT`.
_NAMED_TOKEN = re.compile(r"""((?:(?<![A-Za-z])id|I[dD])[\\"' :=#]{1,8})([\w-]{8,44}+)(?![\w-])""", re.ASCII)
_HEX = re.compile(r"[0-9a-f]{8,}", re.IGNORECASE)
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_TWO_WORDS = re.compile(r"\W*+(?:[A-Za-z_]++\W*+){0,2}")
_ULID = re.compile("0[0-9A-HJKMNP-TV-Z]{25}")
#: The tag of a run that a person has left out of training.
TAG, LEFT_OUT = "training", "left out"
#: The side of a task that is tied to two splits, and so is used in neither.
NEITHER = "neither"


@lru_cache(64)
def steady(text: str) -> str:
    """The text with a mark for each time and random id. A plain number and a file's hash are neither.

    Ids stay if there is next to nothing else, as in "Triage alert ID": they are then what the task is about.
    """
    spaced = " ".join(_ESCAPE.sub(r"\g<0> ", text).split())
    marked = _NAMED_TOKEN.sub(lambda found: found[1] + _MARK if _is_token(found[2]) else found[0], spaced)
    marked = _FOUND.sub(lambda found: _MARK if _is_time(found) or _is_id(found) else found[0], marked)
    if _TWO_WORDS.fullmatch(marked):
        marked = _FOUND.sub(lambda found: _MARK if _is_time(found) else found[0], spaced)
    return text if marked == spaced else marked


def _before(found: re.Match[str]) -> str:
    return found.string[max(found.start() - 40, 0) : found.start()].lower()


def _is_time(found: re.Match[str]) -> bool:
    if word := found["word"]:
        return word.isdigit() and len(word) in (10, 13, 16, 19) and bool(_NAMES_A_TIME.search(_before(found)))
    return bool(found["time"])


def _is_id(found: re.Match[str]) -> bool:
    if not (word := found["word"]):
        return bool(found["uuid"])
    if word.isdigit():
        return len(word) >= 8 and bool(_NAMES_A_TRACE.search(_before(found)))
    if word.isalpha() and len(word) < 12 and not _HEX.fullmatch(word):
        return False
    before = _before(found)
    if _NAMES_A_TRACE.search(before) or _NAMES_AN_ID.search(before):
        return not word.isalpha() or _looks_random(word) or len(_PIECE.findall(word)) > 3
    if len(word) in (40, 64) and _HEX.fullmatch(word):  # SHA-1 and SHA-256
        return bool(_NAMES_ANY_ID.search(before))
    return _looks_random(word) and not _NAMES_CONTENT.search(before)


def _is_token(word: str) -> bool:
    return word.lower() != word != word.upper() and len(word) <= 3 * len(_PIECE.findall(word))


def _looks_random(word: str) -> bool:
    """Hex, or a word whose letters change case and mix with digits more often than a name's do."""
    if _HEX.fullmatch(word) or _ULID.fullmatch(word):
        return True
    return 16 <= len(word) <= 44 and len(word) / len(_PIECE.findall(word)) <= (2.5 if word.isalpha() else 4)


def content_hash(task: Task) -> str:
    """A name for exactly what the task asks."""
    return _digest(_spelt([task.prompt, task.input]))


def wording(task: Task) -> str:
    """Equal for tasks that ask the same, apart from letter case and spacing."""
    return _hash_of_words(_asked(task), task.id)


def likeness(task: Task, fingerprint: str | None = None) -> str:
    """Equal for repeats: tasks that ask the same, apart from letter case, spacing, times and random ids.

    A task whose group is its own id stands alone, so its times and ids count.
    Every store's split rests on this and on `by_hash`: changing either would move test tasks into training.
    """
    text = _asked(task) if task.group == task.id else steady(_asked(task))
    return _hash_of_words(f"{text} {_spelt(fingerprint) if fingerprint else ''}", task.id)


def is_left_out(tags: Mapping[str, str]) -> bool:
    return tags.get(TAG) == LEFT_OUT


def is_rollout(run: Trajectory) -> bool:
    """Whether the run measured or trained a model, and so says nothing of the original one."""
    if run.task is None or run.task.split is None:
        return False
    stages = ("eval", "rollout", "validation", CORRECTED)
    return run.task.recorded_in is not None or run.tags.get("stage") in stages


class Splits:
    """A task's split is the one it came with, else that of an earlier run which it is tied to, else a hash.

    Its id, its group and its content tie it. `content` says which tasks have the same.
    """

    def __init__(self, runs: Iterable[Trajectory] = (), content: Callable[[Task], str] = likeness) -> None:
        self._content = content
        self._first: dict[tuple[str, str], str] = {}
        #: The ties of tasks that came with a split, each with whether that was held out.
        self._claims: set[tuple[tuple[str, str], bool]] = set()
        #: For each id, the split of each of its runs, and whether that run is left out.
        self._recorded = defaultdict[str, set[tuple[str, bool]]](set)
        for run in runs:
            self.add(run)

    def add(self, run: Trajectory) -> None:
        """Give the runs oldest first."""
        if (task := run.task) is None or is_rollout(run) or task.side == NEITHER:
            return
        if not task.text and run.status != "done":
            return  # its content is written when it ends, and must be what decides
        split = self.of(task)
        self._recorded[task.id].add((split, is_left_out(run.tags)))
        for tie in self._ties(task):
            self._first.setdefault(tie, split)
            if task.split:
                self._claims.add((tie, task.split != "train"))

    def of(self, task: Task) -> str:
        if task.split:
            return task.split
        ties = self._ties(task)
        earlier = next(filter(None, map(self._first.get, ties)), None)
        return earlier or (task.side if task.side and task.side in SPLITS else by_hash(ties[1][1]))

    def straddles(self, task: Task) -> bool:
        """Whether the task is also tied to another split. It is then used in neither."""
        if task.side == NEITHER:
            return True
        if task.split:  # a rollout has the split that its task had at the time
            splits = {split for split, _ in self._recordings_of(task)}
            return bool(splits) and task.split not in splits
        split = self.of(task)
        return any(
            self._first.get(tie, split) != split or (tie, split == "train") in self._claims
            for tie in self._ties(task)
        )

    def left_out(self, run: Trajectory) -> bool:
        """Whether a person left it out of training, or all the recorded runs of the task that it tried."""
        marks = {left_out for _, left_out in self._recordings_of(run.task)} if run.task else set()
        return is_left_out(run.tags) or marks == {True}

    def pinned(self, task: Task) -> Task:
        """A copy that is on the same side without the store's other runs."""
        side = NEITHER if self.straddles(task) else self.of(task)
        return task if side == Splits().of(task) else task.model_copy(update={"side": side})

    def _recordings_of(self, task: Task) -> set[tuple[str, bool]]:
        return self._recorded.get(task.id, set()) if task.recorded_in else set()

    def _ties(self, task: Task) -> list[tuple[str, str]]:
        """The strongest first."""
        group = [("group", hash_of_group(task.group))] if task.group else []
        return [("id", task.id), *group, ("content", self._content(task))]


def hash_of_group(group: str) -> str:
    return _digest(f"group {group}")


def _asked(task: Task) -> str:
    return f"{task.prompt} {'' if task.input is None else _spelt(task.input)}"


def _hash_of_words(text: str, id: str) -> str:
    words = unicodedata.normalize("NFC", text).casefold().split()
    return _digest(" ".join(words) if words else f"id {id}")


def _spelt(value: Any) -> str:
    """The same in every process, also for a benchmark's input that is not JSON."""
    try:
        return json.dumps(value, sort_keys=True, default=_stand_in)
    except (TypeError, ValueError):  # keys of mixed kinds, or a value that holds itself
        return _stand_in(value)


def _stand_in(value: Any) -> str:
    if isinstance(value, set | frozenset):
        return str(sorted(map(_spelt, value)))
    return re.sub(r" at 0x[0-9a-fA-F]+>", ">", str(value))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def by_hash(content: str) -> str:
    tenth = int(content, 16) % 10
    return "train" if tenth < 7 else "validation" if tenth < 8 else "test"
