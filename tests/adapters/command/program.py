"""An agent for `cmd:` on the standard library alone. Its arguments are JSON that changes what it does."""

import json
import os
import sys
import urllib.request
from pathlib import Path

how = json.loads(sys.argv[1]) if sys.argv[1:] else {}


def post(url, body, **headers):
    headers |= {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
        return json.load(response)


def mcp(method, **params):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return post(os.environ["TRACEGYM_MCP_URL"], body)["result"]


def ask(messages, tools, role="main"):
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "X-Tracegym-Role": role}
    body = {"messages": messages, "tools": [{"type": "function", "function": each} for each in tools]}
    reply = post(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body | {"temperature": 2}, **headers)
    return reply["choices"][0]["message"]


def run(name, arguments):
    if name in listed:
        return mcp("tools/call", name=listed[name]["name"], arguments=json.loads(arguments))["content"][0][
            "text"
        ]
    Path(how["ran"]).write_text(name)
    return "It ran."


listed = {how.get("prefix", "") + each["name"]: each for each in mcp("tools/list")["tools"]}
tools = [
    {"name": name, "description": each["description"], "parameters": each["inputSchema"]}
    for name, each in listed.items()
] + how.get("own", [])
messages = [
    {"role": "system", "content": os.environ["TRACEGYM_SYSTEM_PROMPT"]},
    {"role": "user", "content": sys.stdin.buffer.read().decode()},
]
while (reply := ask(messages, tools)).get("tool_calls"):
    messages.append(reply)
    for call in reply["tool_calls"]:
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": run(**call["function"])})
print((ask(messages, [], how["role"]) if "role" in how else reply)["content"])
