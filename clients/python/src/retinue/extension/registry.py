"""The decorators that make functions into an extension."""

import asyncio
import inspect
import json
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, TypeVar, overload

import grpc

from retinue.extension import replies, server
from retinue.extension.catalog import Catalog
from retinue.extension.function import Function, Invocation
from retinue.extension.tool import Tool
from retinue.v1.extension_pb2 import ToolDefinition

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_ADDRESS = "127.0.0.1:50051"


class Extension:
    """Functions that the mesh calls, each by its own name.

    Any of them may be async and may take a `Context`. Sync ones share `threads` threads: with too few, slow tools
    make other calls miss their deadlines. An exception is an error result from a tool, and fails closed elsewhere.
    """

    def __init__(self, *, threads: int = 64) -> None:
        self._threads = threads
        self._routes = server.Routes()

    @overload
    def tool(self, function: F, /) -> F: ...
    @overload
    def tool(self, /, *, read_only: bool = False, idempotent: bool = False) -> Callable[[F], F]: ...
    def tool(
        self, function: F | None = None, /, *, read_only: bool = False, idempotent: bool = False
    ) -> F | Callable[[F], F]:
        """A tool, with its schema from the type hints and its description from the docstring.

        `read_only` says that it changes nothing, and `idempotent` that a repeat under the same key does no harm.
        To give the model files, return a `File`, a list of them, or a `ToolResult`.
        """

        def register(target: F) -> F:
            tool = Tool(Function(target))
            self._routes.add("CallTool", target.__name__, tool)
            definition = ToolDefinition(
                name=target.__name__,
                description=inspect.getdoc(target) or "",
                input_schema_json=tool.schema_json,
                read_only=read_only,
                idempotent=idempotent,
            )
            self._routes.tools.append(definition)
            return target

        return register if function is None else register(function)

    def before_model(self, function: F) -> F:
        """A hook that takes a `BeforeModelRequest`."""
        return self._policy("BeforeModel", function, replies.nothing)

    def after_model(self, function: F) -> F:
        """A hook that takes an `AfterModelRequest`."""
        return self._policy("AfterModel", function, replies.nothing)

    def before_tool(self, function: F) -> F:
        """A hook that takes a `BeforeToolRequest`, and may return `Deny`, `ReplaceArguments` or `SupplyResult`."""
        return self._policy("BeforeTool", function, replies.before_tool)

    def after_tool(self, function: F) -> F:
        """A hook that takes an `AfterToolRequest`, and may return `ReplaceResult`."""
        return self._policy("AfterTool", function, replies.after_tool)

    def on_handoff(self, function: F) -> F:
        """A hook that takes an `OnHandoffRequest`."""
        return self._policy("OnHandoff", function, replies.nothing)

    def on_run_end(self, function: F) -> F:
        """A hook that takes an `OnRunEndRequest`."""
        return self._policy("OnRunEnd", function, replies.nothing)

    def input_filter(self, function: F) -> F:
        """Takes a `FilterInputRequest`, and returns the messages that a handoff's target sees."""
        return self._policy("FilterInput", function, replies.input_filter)

    def guardrail(self, function: F) -> F:
        """Takes a `CheckGuardrailRequest`, and may return `Block` or `Rewrite`."""
        return self._policy("CheckGuardrail", function, replies.guardrail)

    def condition(self, function: F) -> F:
        """Takes a dict of the variables that CEL would have. Returns a bool, or "approve", "reject" or "ask"."""
        condition = Function(function).taking("the variables")

        async def evaluate(request: Any, invocation: Invocation) -> replies.Fields:
            return replies.condition(await condition(invocation, json.loads(request.variables_json)))

        self._routes.add("EvaluateCondition", condition.name, evaluate)
        return function

    def instructions(self, function: F) -> F:
        """Returns the text that follows an agent's fixed instructions in this turn, as its `instructions_template`."""
        return self._policy("WriteInstructions", function, replies.instructions)

    def catalog(self, function: Callable[..., Any]) -> Catalog:
        """Returns a mapping of sub-agents' names to descriptions. Define them with the catalog's `resolver`."""
        listing, catalog = Function(function).taking(), Catalog()

        async def list_agents(_request: object, invocation: Invocation) -> replies.Fields:
            return replies.listing(await listing(invocation))

        self._routes.add("ListCatalog", listing.name, list_agents)
        self._routes.add("ResolveAgent", listing.name, catalog.resolve)
        return catalog

    def serve(
        self, address: str = DEFAULT_ADDRESS, *, token: str | None = None, tls: grpc.ServerCredentials | None = None
    ) -> None:
        """Serves until interrupted. Calls must bear `token` if there is one; beyond loopback there must be."""

        async def forever() -> None:
            async with self.serving(address, token=token, tls=tls) as url:
                print(f"listening on {url}", file=sys.stderr, flush=True)
                await asyncio.Event().wait()

        with suppress(KeyboardInterrupt):
            asyncio.run(forever())

    def serving(
        self, address: str = DEFAULT_ADDRESS, *, token: str | None = None, tls: grpc.ServerCredentials | None = None
    ) -> AbstractAsyncContextManager[str]:
        """`serve` on your own event loop, for the length of an `async with`. Gives the URL, so the port may be 0."""
        return server.serving(self._routes, address, token, tls, self._threads)

    def _policy(self, rpc: str, target: F, reply: Callable[[object], replies.Fields]) -> F:
        function = Function(target).taking(f"the {rpc}Request")

        async def handle(request: object, invocation: Invocation) -> replies.Fields:
            return reply(await function(invocation, request))

        self._routes.add(rpc, function.name, handle)
        return target
