"""A baseline that always gives one answer."""

import tracegym


class OldModel:
    def __init__(self, text: str = "I do not know."):
        """`--model old-model:TEXT` passes the text. A backend would take a model's name or a URL here."""
        self.name, self.text = f"old-model:{text}", text

    async def complete(self, request: tracegym.Request) -> tracegym.Step:
        """Called many times at once, from any event loop.

        Raise tracegym.InfraError if a server cannot be reached, and tracegym.LimitError if the prompt is too
        long. The first is left out of a solve rate, and the second counts as a failure.
        """
        if request.tool_choice not in (None, "auto", "none") or request.response_format:
            raise tracegym.InputError("The model old-model cannot honour tool_choice or response_format.")
        reply = tracegym.Message(role="assistant", content=self.text)
        return tracegym.Step.answering(request, reply, model=self.name)
