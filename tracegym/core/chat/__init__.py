"""Messages to token ids and back, through a model's chat template."""

from tracegym.core.chat.format import ChatFormat

__all__ = ["ChatFormat"]
