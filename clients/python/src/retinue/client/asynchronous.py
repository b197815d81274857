"""The client for asyncio."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from retinue.client import connection, plans
from retinue.client.cursor import Cursor
from retinue.client.describe import described_by
from retinue.client.retry import Retry
from retinue.v1.event_pb2 import Event

P = ParamSpec("P")
T = TypeVar("T")


def _method(plan: Callable[P, plans.Plan[T]]) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._carry_out(plan(*args, **kwargs))

    return described_by(plan, method)


def _stream(cursor: Callable[P, Cursor]) -> Callable[Concatenate["AsyncClient", P], AsyncGenerator[Event, None]]:
    def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[Event, None]:
        return self._follow(cursor(*args, **kwargs))

    return described_by(cursor, method)


class AsyncClient:
    """`Client` for asyncio, with the same arguments and methods. It belongs to the first event loop that uses it."""

    def __init__(
        self,
        address: str = connection.DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        retry_for: float = connection.DEFAULT_RETRY_FOR,
    ) -> None:
        self._target, self._secure = connection.endpoint(address)
        self._metadata = connection.authorization(api_key)
        self._retry_for = retry_for

    run = _method(plans.run)
    start = _method(plans.start)
    get = _method(plans.get)
    cancel = _method(plans.cancel)
    retry = _method(plans.retry)
    wait = _method(plans.wait)
    stream = _stream(plans.stream)
    watch = _stream(plans.watch)
    pending_approvals = _method(plans.pending_approvals)
    approve = _method(plans.approve)
    reject = _method(plans.reject)
    answer = _method(plans.answer)
    supply_result = _method(plans.supply_result)
    memories = _method(plans.memories)
    delete_memories = _method(plans.delete_memories)
    delete_user = _method(plans.delete_user)
    identity = _method(plans.identity)

    async def close(self) -> None:
        """Ends the connection. Runs go on."""
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    # A channel is tied to the loop that makes it, and a client may be made before there is one.
    @functools.cached_property
    def _channel(self) -> grpc.aio.Channel:
        if self._secure:
            return grpc.aio.secure_channel(self._target, grpc.ssl_channel_credentials(), connection.CHANNEL_OPTIONS)
        return grpc.aio.insecure_channel(self._target, connection.CHANNEL_OPTIONS)

    @functools.cached_property
    def _rpcs(self) -> dict[str, Any]:
        return connection.rpcs(self._channel)

    async def _carry_out(self, plan: plans.Plan[T]) -> T:
        outcome = None
        while True:
            try:
                step = plan.send(outcome)
            except StopIteration as end:
                result: T = end.value
                return result
            outcome = await (self._call(step) if isinstance(step, plans.Call) else self._await(step))

    async def _call(self, step: plans.Call) -> Any:
        retry = Retry(self._retry_for)
        while True:
            try:
                return await self._rpcs[step.rpc](step.request, metadata=self._metadata)
            except grpc.RpcError as error:
                await asyncio.sleep(retry.pause_after(error))

    async def _await(self, step: plans.Await) -> Event | None:
        async with aclosing(self._follow(step.cursor)) as events:
            async for event in events:
                if event.WhichOneof("kind") in step.kinds:
                    return event
        return None

    async def _follow(self, cursor: Cursor) -> AsyncGenerator[Event, None]:
        retry = Retry(self._retry_for)
        while True:
            rpc, request = cursor.opening()
            call = self._rpcs[rpc](request, metadata=self._metadata)
            try:
                async for response in call:
                    retry.reset()
                    if cursor.admit(response.event):
                        yield response.event
                return
            except grpc.RpcError as error:
                await asyncio.sleep(retry.pause_after(error))
            finally:
                call.cancel()
