"""Record a LangChain agent that runs on any model: python examples/langchain_agent.py [MODEL]"""

import sys

from langchain.agents import create_agent

import tracegym


def service_on(port: int) -> str:
    """Name the service that usually listens on a TCP port."""
    return {22: "ssh", 443: "https", 5432: "postgresql"}.get(port, "unknown")


spec = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = tracegym.load(spec, framework="langchain")
agent = create_agent(model, [service_on], system_prompt="Use the tool, then answer.")

agent = tracegym.record(agent, store="traces.db")
agent.invoke({"messages": [("user", "Which service listens on port 5432?")]}, {"recursion_limit": 20})

trajectory = max(tracegym.Store("traces.db").trajectories(), key=lambda each: each.started_at or 0)
for step in trajectory.steps:
    for call in step.output.tool_calls:
        print("call:", call.name, call.arguments)
for result in trajectory.tool_results:
    print("result:", result.content)
print(f"{trajectory.status}: {trajectory.answer}")
