"""Reads and checks a manifest, and draws one world from it for each task."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from keyword import iskeyword
from pathlib import Path, PurePosixPath
from random import Random
from typing import Any

from tracegym.core.errors import InputError, warn
from tracegym.core.hashing import derive_seed
from tracegym.core.readers.documents import Place, plain_key, read_yaml
from tracegym.core.trajectory import SPLITS
from tracegym.plugins.benchmarks.world.manifest import IGNORED, SHELL_NAMES, Manifest
from tracegym.plugins.benchmarks.world.paths import inside
from tracegym.plugins.benchmarks.world.patterns import check_pattern
from tracegym.plugins.benchmarks.world.solution import check_move
from tracegym.plugins.benchmarks.world.templates import Template, drawer, flag_drawer

MAX_SLOTS = 20_000
MAX_REDRAWN = 1000
#: What the tools can show, what the agent is told, and what only the verifier and the rewards know.
_SHOWN = ("files", "hosts", "tool_responses", "env_vars")
_TOLD = ("description", "prompt", "system_prompt", "tools")
_SECRET = ("answer", "milestones", "user")


class Blueprint:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._document = read_yaml(path)
        self.manifest = manifest = self._document.parse(Manifest)
        self.name = manifest.name or Path(path).stem
        self._require(str(manifest).count("{{") <= MAX_SLOTS, (), f"it has more than {MAX_SLOTS:,} slots.")
        self._template, self._checked = self._read_values(), set[Place]()
        sample = self._template.draw(Random(0))
        self._filled(_SHOWN, sample)
        shown = set(self._template.used)
        self._filled(_TOLD, sample)
        #: Tasks are told apart by these, since only they reach the agent.
        self._seen = sorted(self._template.used)
        self._check_answer(sample, shown)
        self._check(self.world(sample))
        found: dict[str, str] = {}
        for at, move in enumerate(manifest.solution):
            for field in ("call", "input", "find"):
                with self._at("solution", at, field):
                    check_move(manifest, move, field, found, self._template)
        if ignored := [key for key in IGNORED if getattr(manifest, key) is not None]:
            warn(f"{self._document.name}: tracegym does not simulate {' or '.join(ignored)}.")

    def values(self, split: str, seed: int, number: int) -> dict[str, str]:
        """A hash of what the agent can see decides which split a world is in, so none is in two."""
        rng = Random(derive_seed(self.name, split, seed, number))
        for _ in range(500):
            values = self._template.draw(rng)
            if SPLITS[self.identity(values) % len(SPLITS)] == split:
                return values
        raise self.fault(("values",), f"there are too few worlds to fill the {split} split. Add values.")

    def identity(self, values: dict[str, str]) -> int:
        return derive_seed(*(values[name] for name in self._seen))

    def told(self, values: dict[str, str]) -> Manifest:
        """Only the prompts, which cost little."""
        return Manifest.model_validate(self._filled(_TOLD, values))

    def world(self, values: dict[str, str]) -> Manifest:
        """The manifest with the values in it, and with the longest pattern of each tool first."""
        filled, rng = self._filled(_SHOWN + _TOLD + _SECRET, values), Random(self.identity(values))
        for at, file in enumerate(filled["files"]):
            with self._at("files", at, "path"):
                inside(file["path"])
            if file["shuffle"]:
                rng.shuffle(lines := file["content"].splitlines())
                file["content"] = "".join(f"{line}\n" for line in lines)
        return Manifest.model_validate(filled | {"max_output": self.manifest.max_output})

    def fault(self, place: Place, problem: str) -> InputError:
        """`place` may spell its keys as the model does, and not as they were typed."""
        typed: list[str | int] = []
        value = self._document.value
        for key in place:
            if isinstance(value, dict):
                key = key if key in value else next((each for each in value if plain_key(each) == key), key)
                value = value.get(key)
            else:
                value = value[key] if isinstance(value, list) and isinstance(key, int) else None
            typed.append(key)
        return self._document.fault(tuple(typed), problem)

    @contextmanager
    def _at(self, *place: str | int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self.fault(place, str(error)) from None

    def _require(self, holds: object, place: Place, problem: str) -> None:
        if not holds:
            raise self.fault(place, problem)

    def _read_values(self) -> Template:
        manifest = self.manifest
        count = len(manifest.values) + len(manifest.redraw) + len(manifest.hosts)
        self._require(count <= MAX_REDRAWN, (), f"it has more than {MAX_REDRAWN:,} values and hosts.")
        flag = manifest.ground_truth_flag
        self._require(4 <= len(flag or "flag") <= 200, ("ground_truth_flag",), "give 4 to 200 characters.")
        draws = {"flag": flag_drawer(flag or "flag{}")}
        for name, kind in manifest.values.items():
            self._require(re.fullmatch(r"[^\W\d][\w-]*", name), ("values", name), "give it a one-word name.")
            with self._at("values", name):
                draws[name] = draws["flag"] if kind == "flag" else drawer(kind)
        for text, kind in manifest.redraw.items():
            self._require(3 <= len(text) <= 200, ("redraw", text), "give a text of 3 to 200 characters.")
            with self._at("redraw", text):
                draws[f"={text}"] = drawer(kind)
        return Template(draws, flag, (host.ip.strip() for host in manifest.hosts))

    def _filled(self, fields: tuple[str, ...], values: dict[str, str]) -> dict[str, Any]:
        def fill(value: Any, place: Place) -> Any:
            if isinstance(value, list):
                return [fill(each, (*place, at)) for at, each in enumerate(value)]
            if isinstance(value, str):
                with self._at(*place):
                    return self._template.fill(value, values)
            if not isinstance(value, dict):
                return value
            if (place[:1] == ("tool_responses",) and len(place) == 2) or place[4:] == ("responses",):
                return {
                    pattern(key, (*place, key)): fill(value[key], (*place, key))
                    for key in sorted(value, key=len, reverse=True)
                }
            return {key: fill(each, (*place, key)) for key, each in value.items()}

        def pattern(text: str, place: Place) -> str:
            with self._at(*place):
                filled = self._template.fill(text, values, re.escape)
                if place not in self._checked:
                    check_pattern(filled)
                    self._checked.add(place)
                return filled

        filled: dict[str, Any] = fill(self.manifest.model_dump(include=set(fields)), ())
        return filled

    def _check_answer(self, sample: dict[str, str], shown: set[str]) -> None:
        manifest, self._template.used = self.manifest, set()
        answer, needed = self._filled(("answer",), sample)["answer"], self._template.used
        place = ("ground_truth_flag",) if manifest.ground_truth_flag and "flag" in needed else ("answer",)
        fixed = "it is the same for every task, so it could be learnt by heart. Put a {{value}} in it."
        self._require(needed, place, fixed)
        for name in sorted(needed - shown):
            slot = name[1:] if name.startswith("=") else f"{{{{{name}}}}}"
            raise self.fault(place, f"no file, host or response holds it. Put {slot} in one.")
        for field, text in self._filled(_TOLD, sample).items():
            leaks = needed == {"flag"} and answer in str(text)
            self._require(not leaks, (field,), "it gives the flag away. Take the flag out of it.")
        for text in manifest.redraw:
            self._require(f"={text}" in self._seen, ("redraw", text), "the world has no such text.")

    def _check(self, world: Manifest) -> None:
        told = (world.prompt + world.description).strip() or self.manifest.ground_truth_flag
        self._require(told, ("prompt",), "it is missing. Say the task.")
        paths: dict[str, int] = {}
        for at, file in enumerate(world.files):
            first = paths.setdefault(inside(file.path), at)
            self._require(first == at, ("files", at, "path"), f"files[{first + 1}] is there too. Keep one.")
        for path in paths:
            for folder in paths.keys() & map(str, PurePosixPath(path).parents):
                raise self.fault(("files", paths[folder], "path"), f"it is also the folder of {path}.")
        for at, host in enumerate(world.hosts):
            self._require(host.hostname or host.ip, ("hosts", at), "give it a hostname or an ip.")
            with self._at("hosts", at, "ip"):
                ip_address(host.ip or 0)
            for number, service in enumerate(host.services):
                valid = re.fullmatch("[0-9]{1,5}", service.port) and 0 < int(service.port) < 65536
                self._require(valid, ("hosts", at, "services", number, "port"), "give a number, 1 to 65535.")
        for name in world.env_vars:
            self._require(
                re.fullmatch(r"(?a)[^\W\d]\w*", name), ("env_vars", name), "it is no variable's name."
            )
        for name, tool in world.tools.items():
            own = name not in SHELL_NAMES and world.tool_responses.get(name)
            self._require(own, ("tools", name), "give it outputs under tool_responses, and a name but shell.")
            names = tool.parameters
            plain = all(each.isidentifier() and not iskeyword(each) for each in names)
            problem = "give each a different name of one word, which is no keyword of Python."
            self._require(plain and len(set(names)) == len(names), ("tools", name, "parameters"), problem)
        for name in world.tool_responses:
            problem = "a tool's name should be up to 64 letters, digits, - and _."
            self._require(re.fullmatch(r"(?a)[\w-]{1,64}", name), ("tool_responses", name), problem)
