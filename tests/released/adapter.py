"""An adapter for a very small agent framework."""

import json
from dataclasses import dataclass, replace

import tracegym
from tracegym.core.episode import Episode, Sink


@dataclass
class Agent:
    """Stands for your framework's agent. Replace it with an import, and mend `tracegym_framework_of`."""

    model: object
    tools: dict
    instructions: str
    sink: Sink | None = None

    async def ask(self, prompt: str) -> str:
        if self.sink is None:
            return await self._loop(prompt, None)
        episode = Episode(self.sink)
        try:
            answer = await self._loop(prompt, episode)
        except BaseException as error:
            status = "agent_error" if isinstance(error, Exception) else "interrupted"
            episode.finish(status, error=repr(error))
            raise
        episode.set_answer(answer)
        episode.finish()
        return answer

    async def _loop(self, prompt: str, episode: Episode | None) -> str:
        messages = [
            tracegym.Message(role="system", content=self.instructions),
            tracegym.Message(role="user", content=prompt),
        ]
        schemas = [tool.schema for tool in self.tools.values()]
        while True:  # tracegym enforces --max-turns
            step = await self.model.complete(tracegym.Request(messages=messages, tools=schemas))
            if episode:
                episode.add_step(step)
            if not step.output.tool_calls:
                return step.output.content or ""
            messages.append(step.output)
            for call in step.output.tool_calls:
                text = await self._use(call)
                if episode:
                    result = tracegym.ToolResult(
                        call_id=call.id, name=call.name, arguments=call.arguments, content=text
                    )
                    episode.add_tool_result(result)
                messages.append(tracegym.Message(role="tool", content=text, tool_call_id=call.id))

    async def _use(self, call: tracegym.ToolCall) -> str:
        """The model's mistakes go back to it as text."""
        try:
            tool, arguments = self.tools[call.name], dict(json.loads(call.arguments or "{}"))
        except (KeyError, TypeError, ValueError):
            return f"Error: call one of {', '.join(self.tools)} with a JSON object."
        return await tool.call(arguments)


class OldAdapter:
    def record(self, agent: Agent, sink: Sink) -> Agent:
        """An agent that behaves as before, and reports each run to the sink."""
        return replace(agent, sink=sink)

    def model(self, model):
        """The framework's own model object, answered by `await model.complete(request)`."""
        return model

    def tools(self, tools) -> list:
        """The framework's own tools, from each one's `name`, `description`, `parameters` and `call`."""
        return list(tools)

    def agent(self, model, tools: list, system_prompt: str) -> Agent:
        """The framework's stock tool-calling agent, with no turn limit of its own."""
        return Agent(model, {tool.name: tool for tool in tools}, system_prompt)

    async def run(self, agent: Agent, prompt: str) -> str:
        return await agent.ask(prompt)
