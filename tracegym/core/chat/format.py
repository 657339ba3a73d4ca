"""One model's way of writing a conversation: prompts, training examples and parsed replies."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from tracegym.core.chat.arguments import json_object
from tracegym.core.chat.dialect import Dialect
from tracegym.core.chat.grammar import reply_grammar
from tracegym.core.chat.normalising import normal_tool, template_message, template_messages
from tracegym.core.chat.template import (
    ARGUMENTS,
    CHAT,
    HEADER,
    NAME,
    TOOLS,
    Chat,
    Template,
    fallback_template,
)
from tracegym.core.chat.vocabulary import Encoded, Vocabulary, well_formed
from tracegym.core.errors import InputError, warn
from tracegym.core.message import Message, ToolCall, ToolSchema
from tracegym.core.trajectory import Request, Step


class ChatFormat:
    """Renders and parses with a transformers tokenizer's template. Safe to share between threads.

    A template that cannot render tools is replaced on the tokenizer, so `save_pretrained` ships the fallback.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._name = tokenizer.name_or_path or "this model"
        template = Template(tokenizer)
        if not template.renders_tools():
            tokenizer.chat_template = fallback_template(tokenizer, template)
            template = Template(tokenizer)
        self._template = template
        self._vocabulary = vocabulary = Vocabulary(tokenizer, template.source)
        self._dialect = Dialect(template, vocabulary.controls, tokenizer.eos_token or "")
        if not self._dialect.reads_text():
            warn(
                f"The chat template of {self._name} puts markup in replies that tracegym will leave as text."
            )
        # Some SentencePiece tokenizers put a space before any text that follows a control token.
        prompt = template.probe(CHAT[:1])
        _, word = vocabulary.decode_after(vocabulary.encode(prompt), vocabulary.encode_after(prompt, "a"))
        self._padding = " " if word == " a" else ""

        self.is_fallback: bool = template.source.startswith(HEADER)
        #: The tokens that end an assistant's turn.
        self.stop_ids: frozenset[int] = frozenset(vocabulary.controls[stop] for stop in self._dialect.stops)
        #: A hash of the vocabulary and the template, which saving and loading does not change.
        self.fingerprint: str = hashlib.sha256((vocabulary.digest() + template.source).encode()).hexdigest()[
            :16
        ]

    def prompt(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> list[int]:
        """The ids to sample after. Raises InputError for a request that cannot be rendered."""
        return self._vocabulary.encode(self._template.render(*self._request(messages, tools)))

    def example(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        output: Message,
        encoded: Encoded | None = None,
    ) -> tuple[list[int], list[int]]:
        """The prompt, and the ids that the model would have to sample for `output`, through its end token.

        Give the steps of a run one `encoded`, empty at first, and their history is encoded only once.
        """
        chat, schemas = self._request(messages, tools)
        prompt = self._template.render(chat, schemas)
        turn = template_message(self._writable(output), self._vocabulary)
        completion = self._dialect.write([*chat, turn], schemas, prompt)
        return self._vocabulary.encode(prompt, encoded), self._vocabulary.encode_after(prompt, completion)

    def bare_length(self, message: Message) -> int:
        """Its tokens without markup, and without what some templates drop: reasoning, and text by a call."""
        text = (message.content or "").strip()
        if message.tool_calls:
            calls = [[call.name, json_object(call.arguments)] for call in message.tool_calls]
            text = json.dumps(calls, ensure_ascii=False)
        elif message.role == "assistant":
            text = text.rpartition("</think>")[2]
        return len(self._vocabulary.encode(well_formed(text)))

    def known_examples(self) -> list[tuple[list[int], list[int]]]:
        """Their replies have the control tokens that end a turn and mark a call or a thought."""
        asked, examples = [Message(role="user", content="Hello.")], []
        call = ToolCall(name=NAME, arguments=json.dumps(ARGUMENTS))
        for tools, calls in ([], []), (TOOLS, [call]):
            reply = Message(role="assistant", content="Hello!", reasoning="I will answer.", tool_calls=calls)
            with suppress(InputError):  # a template that can be used for plain chat only
                examples.append(self.example(asked, tools, reply))
        return examples

    def parse(self, prompt: Sequence[int], completion: Sequence[int], tools: Sequence[ToolSchema]) -> Message:
        """The message that was sampled. Nothing a model writes raises: what is not a valid call is text.

        transformers' `parse_response` would raise on a malformed call, and lose its arguments' text.
        """
        functions = [tool["function"] for tool in self._tools(tools)]
        signatures = {function["name"]: function["parameters"]["properties"] for function in functions}
        ids = list(takewhile(lambda id: id not in self.stop_ids, completion))
        before, text = self._vocabulary.decode_after(prompt, ids)
        return self._dialect.read(before, text.removeprefix(self._padding), signatures)

    def grammar(self, asked: Request | Step, prompt: Sequence[int]) -> str | None:
        """What `tool_choice` and `response_format` allow after the prompt; None when they allow anything."""
        if asked.response_format is None and asked.tool_choice in (None, "auto", "none"):
            return None
        prompt_end = self._vocabulary.decode(prompt[-16:])
        try:
            return reply_grammar(asked, prompt_end, self._dialect, self._vocabulary.controls)
        except RecursionError as error:
            raise InputError("Cannot honour a schema that is nested so deeply. Flatten it.") from error

    def _request(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema]
    ) -> tuple[Chat, list[ToolSchema]]:
        if not messages:
            raise InputError("The request has no messages. Send at least one.")
        try:
            chat = template_messages(messages, self._vocabulary, parallel=self._dialect.parallel)
            return chat, self._vocabulary.guard(self._tools(tools))
        except RecursionError as error:
            raise InputError("A call's arguments are nested too deeply to render. Flatten them.") from error

    def _tools(self, tools: Sequence[ToolSchema]) -> list[ToolSchema]:
        if tools and not self._dialect.syntax:
            raise InputError(
                f"The chat template of {self._name} writes tool calls in a syntax that tracegym cannot "
                "parse. Use a Qwen, Llama 3.1 or GLM model, reach this one through litellm:, "
                "or remove the template from a copy of the model and train it on the fallback."
            )
        return [normal_tool(tool) for tool in tools]

    def _writable(self, output: Message) -> Message:
        if output.role != "assistant":
            raise InputError(f"An example's output must be the assistant's message, not a {output.role} one.")
        for call in output.tool_calls:
            if json_object(call.arguments) is None:
                raise InputError(
                    f"The arguments of a call to {call.name} are not a JSON object: {call.arguments!r:.80}. "
                    "Leave this step out of training."
                )
        if len(output.tool_calls) > 1 and not self._dialect.parallel:
            warn(
                f"The chat template of {self._name} allows one call a turn, so only the first is trained on."
            )
            return output.model_copy(update={"tool_calls": output.tool_calls[:1]})
        return output
