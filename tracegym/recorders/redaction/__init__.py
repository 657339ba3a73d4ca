"""Replaces keys, tokens, passwords and e-mail addresses with consistent placeholders.

Others import the names below, `Censor` for text that is sent out, `StandIns` for training data and
`placeholders.Key`. `rules`, `detection` and `traversal` are this package's own.
"""

from tracegym.recorders.redaction.recorder import RedactingRecorder, redacted, redaction_by
from tracegym.recorders.redaction.redactor import Redactor, secrets_in

__all__ = ["RedactingRecorder", "Redactor", "redacted", "redaction_by", "secrets_in"]
