"""One small agent in each framework, on that framework's own OpenAI client, driven in one way."""

import asyncio

from autogen_agentchat.agents import AssistantAgent
from autogen_ext.models.openai import OpenAIChatCompletionClient
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from openai import DefaultAsyncHttpxClient, DefaultHttpxClient
from pydantic import BaseModel
from strands import Agent, tool
from strands.models.openai import OpenAIModel

from tests.scripted import in_turn, say
from tracegym.core.message import Message, ToolCall
from tracegym.core.wire import read_request

SYSTEM = "You are careful."
MODEL_INFO = {
    "family": "unknown",
    "function_calling": True,
    "json_output": True,
    "structured_output": True,
    "vision": True,
}
CALLS = Message(
    role="assistant",
    content="Checking.",
    tool_calls=[
        ToolCall(id="a", name="price", arguments='{"item": "tea"}'),
        ToolCall(id="b", name="stock", arguments='{"item": "tea"}'),
    ],
)
conversation = in_turn(CALLS, say("Tea costs 3."))


def price(item: str) -> str:
    """The price of an item."""
    return f"{item} costs 3"


def stock(item: str) -> str:
    """How many are left."""
    raise ValueError("the warehouse is closed")


class Verdict(BaseModel):
    """What was found."""

    label: str


class ReportErrors(AgentMiddleware):
    """Tells the model of a tool's error, as the other two frameworks do by themselves."""

    def wrap_tool_call(self, request, handler):
        try:
            return handler(request)
        except ValueError as error:
            return ToolMessage(str(error), tool_call_id=request.tool_call["id"], status="error")

    async def awrap_tool_call(self, request, handler):
        try:
            return await handler(request)
        except ValueError as error:
            return ToolMessage(str(error), tool_call_id=request.tool_call["id"], status="error")


class LangChain:
    name = "langchain"

    def model(self, url, stream=False):
        # The default clients are shared between models, and would outlive each test's event loop.
        clients = {
            "http_client": DefaultHttpxClient(),
            "http_async_client": DefaultAsyncHttpxClient(),
        }
        settings = {"temperature": 0.5, "max_tokens": 64, "stream_usage": True, "streaming": stream}
        return ChatOpenAI(model="small", base_url=url, api_key="k3y", max_retries=0, **clients, **settings)

    def agent(self, url, tools=(price, stock), name="clerk", stream=False, **options):
        tools = [
            StructuredTool.from_function(
                **{"coroutine" if asyncio.iscoroutinefunction(each) else "func": each}
            )
            for each in tools
        ]
        options.setdefault("middleware", [ReportErrors()])
        return create_agent(self.model(url, stream), tools, system_prompt=SYSTEM, name=name, **options)

    def ask(self, agent, prompt):
        return agent.invoke({"messages": [("user", prompt)]})["messages"][-1].content

    async def run(self, agent, prompt):
        return (await agent.ainvoke({"messages": [("user", prompt)]}))["messages"][-1].content

    def stream(self, agent, prompt):
        return agent.astream({"messages": [("user", prompt)]}, stream_mode=["messages", "updates"])


class AutoGen:
    name = "autogen"

    def model(self, url):
        settings = {"temperature": 0.5, "max_tokens": 64, "model_info": MODEL_INFO}
        return OpenAIChatCompletionClient(
            model="small", base_url=url, api_key="k3y", max_retries=0, **settings
        )

    def agent(self, url, tools=(price, stock), name="clerk", stream=False, **options):
        return AssistantAgent(
            name,
            self.model(url),
            tools=list(tools),
            system_message=SYSTEM,
            max_tool_iterations=50,
            model_client_stream=stream,
            **options,
        )

    def ask(self, agent, prompt):
        return asyncio.run(self.run(agent, prompt))

    async def run(self, agent, prompt):
        return (await agent.run(task=prompt)).messages[-1].to_text()

    def stream(self, agent, prompt):
        return agent.run_stream(task=prompt)


class Strands:
    name = "strands"

    def model(self, url):
        client = {"base_url": url, "api_key": "k3y", "max_retries": 0}
        return OpenAIModel(
            client_args=client, model_id="small", params={"temperature": 0.5, "max_tokens": 64}
        )

    def agent(self, url, tools=(price, stock), name="clerk", stream=True, **options):
        tools = [tool(each) if callable(each) and not hasattr(each, "tool_name") else each for each in tools]
        options |= {"system_prompt": SYSTEM, "name": name, "callback_handler": None, "retry_strategy": None}
        return Agent(self.model(url), tools=tools, **options)

    def ask(self, agent, prompt):
        return str(agent(prompt)).strip()

    async def run(self, agent, prompt):
        return str(await agent.invoke_async(prompt)).strip()

    def stream(self, agent, prompt):
        return agent.stream_async(prompt)


LANGCHAIN, AUTOGEN, STRANDS = FRAMEWORKS = LangChain(), AutoGen(), Strands()


def assert_steps_are_what_was_sent(trajectory, bodies):
    fields = {"messages", "tools", "tool_choice", "response_format", "sampling"}
    assert bodies
    assert [step.model_dump(include=fields) for step in trajectory.steps] == [
        read_request(body).model_dump(include=fields) for body in bodies
    ]
