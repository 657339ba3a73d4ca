"""What an agent function really used, held against what the user asked for."""

import difflib
import threading
from collections import Counter
from collections.abc import Collection, Sequence
from string import digits

from tracegym.core.errors import InputError, TracegymError, warn
from tracegym.core.trajectory import Trajectory

#: A model may name a new host in every rollout. All are counted, and this many are warned of.
_MOST_STOPS = 10


class AgentUsage:
    """Shared by all episodes of a run. Roles and tools are named in code, so only running it shows them."""

    #: The words that differ for an agent that is no function.
    to_call_model = "Build the agent on ctx.model(...)"
    never_used_role = "never asked ctx.model for"

    def __init__(self) -> None:
        self.roles: set[str] = set()
        self.tools: set[str] = set()
        #: Whether any episode has had a reply from `--model`.
        self.model_called = False
        self._reviewed = False
        self._said: set[str] = set()
        self._stops: list[str] = []
        self._lock = threading.Lock()

    def blocked(self, tool: str) -> None:
        self._warn_once(
            f"The model called {tool}, which did not come from ctx.tools, and the call was blocked. "
            f"To answer from recorded results use ctx.tools(..., own=[{tool}]), for a sub-agent or handoff "
            f"ctx.tools(..., agents=[{tool}]), and to let it really run --live-tools {tool}."
        )

    def stopped(self, message: str) -> None:
        """The fence has blocked an attempt of the agent's own."""
        if message not in self._stops and len(self._stops) < _MOST_STOPS:
            self._stops.append(message)
            self._warn_once(message)

    def review(
        self,
        name: str,
        runs: Sequence[Trajectory],
        kept: Collection[str],
        live: Collection[str],
        training: bool,
    ) -> None:
        """Say what a batch of the function `name`'s episodes shows to be wrong."""
        first, self._reviewed = not self._reviewed, True
        self.model_called |= any(step.agent not in kept for run in runs for step in run.steps)
        if all(run.status == "agent_error" for run in runs):
            crash = (
                f"{name} crashed in every episode: {Counter(run.error for run in runs).most_common()[0][0]}"
            )
            if first and not any(run.steps for run in runs):  # no model can have caused it
                if self._stops:
                    raise InputError(f"{name} crashed in every episode. {' '.join(self._stops)}")
                raise TracegymError(crash)
            self._warn_once(crash)
        elif all(run.status == "infra_error" for run in runs):
            return
        self._review_roles(name, kept)
        if not self.model_called and any(run.status == "done" for run in runs):
            fault = f"{name} never called --model"
            remedy = f"{self.to_call_model}, in a role that --keep does not name."
            if training:
                raise InputError(f"{fault}, so there is nothing to train. {remedy}")
            self._warn_once(f"{fault}, so these results say nothing about it. {remedy}")
        for tool in sorted(set(live) - self.tools):
            known = ", ".join(sorted(self.tools)) or "none"
            self._warn_once(f"--live-tools names {tool}, but {name} had no such tool. It had: {known}.", tool)
        if any(run.status == "paused" for run in runs):
            self._warn_once(
                f"{name} stopped to wait for a person. Such episodes are `paused`, and count as unsolved. "
                "Resume the run inside the function, and return its answer."
            )

    def _review_roles(self, name: str, kept: Collection[str]) -> None:
        roles = sorted(self.roles)
        for role in sorted(set(kept) - self.roles):
            fault = f"--keep names the role {role}, which {name} {self.never_used_role}."
            # reviewer1 is no misspelling of reviewer2.
            unlike = [each for each in roles if each.rstrip(digits) != role.rstrip(digits)]
            others = {each.casefold(): each for each in unlike if each not in kept}
            if close := difflib.get_close_matches(role.casefold(), others, n=1, cutoff=0.75):
                raise InputError(f"{fault} Did you mean {others[close[0]]}?")
            self._warn_once(f"{fault} It asked for: {', '.join(roles) or 'none'}.", f"{role}=")

    def _warn_once(self, message: str, key: str | None = None) -> None:
        with self._lock:
            new = (key or message) not in self._said
            self._said.add(key or message)
        if new:
            warn(message)
