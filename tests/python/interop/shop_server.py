"""A server on the official MCP SDK whose tool asks the user before it acts."""

from typing import Annotated, Literal

from mcp.server.mcpserver import Elicit, MCPServer, Resolve
from pydantic import BaseModel

server = MCPServer("shop")


class Order(BaseModel):
    copies: int
    paper: Literal["plain", "glossy"]


def ask_for_order() -> Elicit[Order]:
    return Elicit("What should be printed?", Order)


@server.tool()
def print_photo(order: Annotated[Order, Resolve(ask_for_order)]) -> str:
    return f"{order.copies} on {order.paper}"


server.run()
