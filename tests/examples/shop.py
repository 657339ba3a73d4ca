"""A made-up shop's tools, and with `python shop.py` an MCP server for them on stdio.

They work on files in the current folder, and each call that really runs leaves its name in `calls.txt`.
"""

from pathlib import Path


def _note(name):
    with Path("calls.txt").open("a") as calls:
        print(name, file=calls)


def last_deploy(service: str) -> str:
    """How it went."""
    _note("last_deploy")
    return Path("deploy.txt").read_text()


def roll_back(service: str) -> str:
    """Undo it."""
    _note("roll_back")
    return "undone"


if __name__ == "__main__":
    from mcp.server import MCPServer

    server = MCPServer("shop", log_level="WARNING")
    for tool in (last_deploy, roll_back):
        server.add_tool(tool)
    server.run("stdio")
