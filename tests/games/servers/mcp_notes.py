"""An MCP server that keeps notes. It speaks on stdio, or with a socket's descriptor as its argument, over HTTP."""

import os
import sys
import time

import uvicorn
from mcp import MCPError
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import Response

server, notes = MCPServer("notes"), []


@server.tool()
def note(text: str) -> str:
    """Add a note, and see them all."""
    if not text:
        raise ToolError("A note cannot be empty.")
    notes.append(text)
    return " ".join(notes)


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def picture() -> list:
    return ["A dot:", Image(data=b"dot", format="png")]


@server.tool()
def refuse() -> str:
    raise MCPError(-32602, "Not today.")


@server.tool()
def crash() -> str:
    os._exit(1)


@server.tool()
async def hang(path: str) -> str:
    with open(path, "w") as file:  # noqa: PTH123
        file.write(str(os.getpid()))
    time.sleep(600)
    return "awake"


def guarded(app):
    """It wants a token, and is unavailable once it has the note `down`."""

    async def guard(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", b"Bearer opensesame-123") not in scope["headers"]:
            return await Response(status_code=401)(scope, receive, send)
        unavailable = scope["type"] == "http" and "down" in notes
        return await (Response(status_code=503) if unavailable else app)(scope, receive, send)

    return guard


if sys.argv[1:]:
    uvicorn.run(guarded(server.streamable_http_app()), fd=int(sys.argv[1]), log_level="error")
else:
    server.run()
