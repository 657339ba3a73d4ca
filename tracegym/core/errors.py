"""The errors and warnings that tracegym raises on purpose."""

import logging
import warnings


class TracegymError(Exception):
    """A run failed for a known cause. The command line exits 1."""


class InputError(TracegymError, ValueError):
    """Something the user gave is wrong; the message has the cause and the remedy. Exits 2."""


class InfraError(TracegymError):
    """A failure that the policy cannot have caused, such as a lost connection. Never scored."""


class LimitError(TracegymError):
    """The policy ran out of turns, time or context. Scored as a failure."""


class TracegymWarning(UserWarning):
    """Something was skipped or lost, and the work went on."""


def warn(message: str) -> None:
    """Warn without ever raising: under `-W error` a warning would otherwise stop the user's agent."""
    try:
        warnings.warn(message, TracegymWarning, stacklevel=2)
    except TracegymWarning:
        logging.getLogger("tracegym").warning(message)


def describe(error: BaseException) -> str:
    """One line for an exception, with its type unless the message was written for users."""
    if isinstance(error, TracegymError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
