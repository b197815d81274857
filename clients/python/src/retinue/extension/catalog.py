"""Sub-agents that are chosen while a run is under way."""

from collections.abc import Callable
from typing import Any, TypeVar

from retinue.extension import replies
from retinue.extension.function import Function, Invocation
from retinue.v1.extension_pb2 import ResolveAgentRequest

F = TypeVar("F", bound=Callable[..., Any])


class Catalog:
    """What `Extension.catalog` returns. Without a resolver, each listed name means the configured agent."""

    def __init__(self) -> None:
        self._resolver: Function | None = None

    def resolver(self, function: F) -> F:
        """Takes the name that a model picked. Returns that agent's definition, or `None` for the configured one."""
        self._resolver = Function(function).taking("the agent's name")
        return function

    async def resolve(self, request: ResolveAgentRequest, invocation: Invocation) -> replies.Fields:
        """Answers `ResolveAgent`."""
        return replies.definition(await self._resolver(invocation, request.agent) if self._resolver else None)
