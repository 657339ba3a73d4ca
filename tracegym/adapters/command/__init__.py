"""Any program as the agent of an episode: `--agent "cmd:..."`."""

import textwrap

from tracegym.adapters.command.process import Command
from tracegym.adapters.http import needing_extra
from tracegym.rollouts.agent_function import AgentFunction


def open_program(spec: str) -> AgentFunction:
    """Raises InputError for a command line that cannot be run."""
    command = Command(spec.removeprefix("cmd:"))
    with needing_extra("A cmd: agent"):
        from tracegym.adapters.command.program import Program
    return Program(command, textwrap.shorten(spec, 120, placeholder=" ..."))
