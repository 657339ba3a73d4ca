"""Replaces keys, tokens, passwords and e-mail addresses with consistent placeholders."""

from tracegym.recorders.redaction.recorder import RedactingRecorder, redacted, redaction_by
from tracegym.recorders.redaction.redactor import Redactor, secrets_in

__all__ = ["RedactingRecorder", "Redactor", "redacted", "redaction_by", "secrets_in"]
