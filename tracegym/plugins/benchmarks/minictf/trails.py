"""Builds a trail: a puzzle that starts at a named place, and in which each stage leads to the next.

After its first stage a trail runs in several lanes that look alike, and only one ends in the flag,
so skipping a stage leaves a guess. `unlock` divides a trail into legs. A leg's lanes end in codes,
and the next leg's files exist only once the service has been sent the right one.
"""

import random

from tracegym.core.hashing import derive_seed
from tracegym.plugins.benchmarks.minictf.families import tier
from tracegym.plugins.benchmarks.minictf.parts import Puzzle, draw_flags
from tracegym.plugins.benchmarks.minictf.stages import STAGES, Draft


class Trail:
    """The prompt is ready at once, since listing tasks needs no more. Call `build` one time."""

    def __init__(self, split: str, seed: int, family: str, number: int) -> None:
        source, long = random.Random(derive_seed("minictf", split, seed, family, number)), tier(family) > 3
        self._draft, self._split, self._lanes = Draft(source, numbered=long), split, 6 if long else 3
        self._legs = [_with_notes(leg.strip("+").split("+")) for leg in family.split("unlock")]
        # With no stage before it, the first code lies in a plain note.
        self._legs[0] = self._legs[0] or ["find"]
        self._start = self._name(self._legs[0][0])
        rules = dict.fromkeys(STAGES[skill].rule for leg in self._legs for skill in leg)
        follow = ", ".join(filter(None, rules)).format(self._draft.users[0])
        start = f"Ask the service: {self._start}" if _is_request(self._start) else f"Start at {self._start}"
        self.prompt = f"Find the flag. {start}" + (f" and follow {follow}." if follow else "")

    def build(self) -> Puzzle:
        draft, locked = self._draft, {}
        bait, *flags = draw_flags(draft.random, self._split, 1 + self._lanes)
        ends, milestones = flags, list[str]()
        for leg in reversed(self._legs[1:]):
            start = self._name(leg[0]) if leg else ""
            reply = _pointer(start) if leg else ends[0]
            milestones = [reply, *self._lay(leg, start, ends), *milestones]
            codes = [f"open {draft.code()}" for _ in range(self._lanes)]
            draft.replies[codes[0]] = reply
            locked[codes[0]], draft.files = dict(sorted(draft.files.items())), {}
            ends = list(map(_pointer, codes))
        milestones = [*self._lay(self._legs[0], self._start, ends), *milestones]
        draft.write("flag.txt", bait)
        files = dict(sorted(draft.files.items()))
        return Puzzle(self.prompt, files, flags[0], tuple(milestones), draft.replies, locked)

    def _name(self, skill: str) -> str:
        return STAGES[skill].name.format(self._draft.stem())

    def _lay(self, leg: list[str], start: str, ends: list[str]) -> list[str]:
        """Builds a leg from its ends back to its start. Lane 0 is the real one; returns its milestones."""
        milestones: list[str] = []
        names, texts = list[str](), ends
        for at, skill in reversed(list(enumerate(leg))):
            stage = STAGES[skill]
            leads = names if stage.names_file else texts
            # A lone archive has one member: decoys left outside it would be known for what they are.
            lanes = 1 if set(leg[:at]) <= {"unpack"} else self._lanes
            names = [self._name(skill) for _ in range(lanes)] if at else [start]
            shown = [
                stage.build(self._draft, name, self._choices(leads, lane)) for lane, name in enumerate(names)
            ]
            milestones.insert(0, shown[0])
            texts = list(map(_pointer, names))
        return milestones

    def _choices(self, leads: list[str], lane: int) -> list[str]:
        others = leads[:lane] + leads[lane + 1 :]
        return [leads[lane], *self._draft.random.sample(others, min(2, len(others)))]


def _with_notes(skills: list[str]) -> list[str]:
    """Adds a plain note wherever a stage must name a file, and what follows is not one."""
    leg = []
    for skill, after in zip(skills, [*skills[1:], None], strict=True):
        if skill:
            needs_note = STAGES[skill].names_file and (after is None or _is_request(STAGES[after].name))
            leg += [skill, "find"] if needs_note else [skill]
    return leg


def _is_request(lead: str) -> bool:
    return " " in lead


def _pointer(lead: str) -> str:
    return f"ask the service: {lead}" if _is_request(lead) else f"look in {lead}"
