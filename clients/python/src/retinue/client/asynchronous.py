"""The client for asyncio."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

import grpc

from retinue.client import connection, feed, file_plans, plans, session_plans, usage_plans
from retinue.client.bound_session import BoundSession
from retinue.client.cursor import Cursor
from retinue.client.deadline import checked_timeout
from retinue.client.describe import described_by
from retinue.client.options import SessionOptions
from retinue.client.retry import Retry
from retinue.client.steps import Await, Call, Collect, Pages, Peek, Plan, Position
from retinue.v1.event_pb2 import Event

P = ParamSpec("P")
T = TypeVar("T")


def _method(plan: Callable[P, Plan[T]]) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._carry_out(plan(*args, **kwargs))

    return described_by(plan, method)


def _stream(cursor: Callable[P, Cursor]) -> Callable[Concatenate["AsyncClient", P], AsyncGenerator[Event, None]]:
    def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[Event, None]:
        return self._follow(cursor(*args, **kwargs))

    return described_by(cursor, method)


def _subscription(
    plan: Callable[P, Plan[Position[T]]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, AsyncGenerator[T, None]]]:
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[T, None]:
        return self._follow(await self._carry_out(plan(*args, **kwargs)))

    return described_by(plan, method)


def _listing(pages: Callable[P, Pages[T]]) -> Callable[Concatenate["AsyncClient", P], AsyncGenerator[T, None]]:
    def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[T, None]:
        return self._turn(pages(*args, **kwargs))

    return described_by(pages, method)


def _session_method(
    plan: Callable[Concatenate[BoundSession, P], Plan[T]],
) -> Callable[Concatenate["AsyncSessionHandle", P], Coroutine[Any, Any, T]]:
    async def method(self: "AsyncSessionHandle", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._client._carry_out(plan(self._bound, *args, **kwargs))

    return described_by(plan, method)


def _session_stream(
    cursor: Callable[Concatenate[BoundSession, P], Cursor],
) -> Callable[Concatenate["AsyncSessionHandle", P], AsyncGenerator[Event, None]]:
    def method(self: "AsyncSessionHandle", /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[Event, None]:
        return self._client._follow(cursor(self._bound, *args, **kwargs))

    return described_by(cursor, method)


async def _outcome(step: Call, call: Any) -> Any:
    if isinstance(step, Peek):
        try:
            return await call.read()
        finally:
            call.cancel()
    return [piece async for piece in call] if isinstance(step, Collect) else await call


class AsyncClient:
    """`Client` for asyncio, with the same arguments and methods. It belongs to the first event loop that uses it."""

    def __init__(
        self,
        address: str = connection.DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        retry_for: float = connection.DEFAULT_RETRY_FOR,
        call_timeout: float | None = connection.DEFAULT_CALL_TIMEOUT,
    ) -> None:
        self._call_timeout = checked_timeout("call_timeout", call_timeout)
        self._target, self._secure = connection.endpoint(address)
        self._metadata = connection.metadata(api_key)
        self._retry_for = retry_for

    run = _method(plans.run)
    start = _method(plans.start)
    get = _method(plans.get)
    runs = _listing(plans.runs)
    cancel = _method(plans.cancel)
    retry = _method(plans.retry)
    wait = _method(plans.wait)
    stream = _stream(plans.stream)
    watch = _stream(plans.watch)
    watch_runs = _subscription(feed.watch_runs)
    upload = _method(file_plans.upload)
    delete_upload = _method(file_plans.delete_upload)
    download = _method(file_plans.download)
    files = _method(file_plans.files)
    sessions = _listing(session_plans.sessions)
    get_session = _method(session_plans.get_session)
    messages = _method(session_plans.messages)
    tasks = _method(session_plans.tasks)
    fork_session = _method(session_plans.fork_session)
    delete_session = _method(session_plans.delete_session)
    pending_approvals = _method(plans.pending_approvals)
    approve = _method(plans.approve)
    reject = _method(plans.reject)
    answer = _method(plans.answer)
    supply_result = _method(plans.supply_result)
    memories = _method(plans.memories)
    delete_memories = _method(plans.delete_memories)
    delete_user = _method(plans.delete_user)
    usage = _method(usage_plans.usage)
    identity = _method(plans.identity)

    def session(self, session_id: str, agent: str, **defaults: Unpack[SessionOptions]) -> "AsyncSessionHandle":
        """A handle whose runs share this session, agent and options. The first run creates the session."""
        return AsyncSessionHandle(self, BoundSession(session_id, agent, defaults))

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

    async def _carry_out(self, plan: Plan[T]) -> T:
        outcome = None
        while True:
            try:
                step = plan.send(outcome)
            except StopIteration as end:
                result: T = end.value
                return result
            outcome = await (self._call(step) if isinstance(step, Call) else self._await(step))

    async def _call(self, step: Call) -> Any:
        retry = Retry(self._retry_for, None if step.lasts_a_run else self._call_timeout, step.deadline)
        while True:
            try:
                call = self._rpcs[step.rpc](step.request, metadata=self._metadata, timeout=retry.timeout())
                return await _outcome(step, call)
            except grpc.RpcError as error:
                if retry.finds_done(error, step.repeat_code):
                    return None
                await asyncio.sleep(retry.pause_after(error))

    async def _turn(self, pages: Pages[T]) -> AsyncGenerator[T, None]:
        while pages.has_more:
            for item in await self._carry_out(pages.next()):
                yield item

    async def _await(self, step: Await) -> Event | None:
        async with aclosing(self._follow(step.cursor)) as events:
            async for event in events:
                if event.WhichOneof("kind") in step.kinds:
                    return event
        return None

    async def _follow(self, position: Position[T]) -> AsyncGenerator[T, None]:
        retry = Retry(self._retry_for, None, position.deadline)
        while True:
            rpc, request = position.opening()
            call = self._rpcs[rpc](request, metadata=self._metadata, timeout=retry.timeout())
            try:
                async for response in call:
                    retry.reset()
                    if (news := position.news(response)) is not None:
                        yield news
                return
            except grpc.RpcError as error:
                await asyncio.sleep(retry.pause_after(error))
            finally:
                call.cancel()


class AsyncSessionHandle:
    """One session of an `AsyncClient`, as its `session` returns it."""

    def __init__(self, client: AsyncClient, bound: BoundSession) -> None:
        self.id = bound.id
        self._client = client
        self._bound = bound

    run = _session_method(BoundSession.run)
    start = _session_method(BoundSession.start)
    stream = _session_stream(BoundSession.stream)
    get = _session_method(BoundSession.get)
    messages = _session_method(BoundSession.messages)
    tasks = _session_method(BoundSession.tasks)
    delete = _session_method(BoundSession.delete)

    async def fork(self, new_session_id: str = "", *, before_run_id: str = "") -> "AsyncSessionHandle":
        """Copies the session, whole or up to the run of one of its messages, and returns a handle for the copy."""
        copy = await self._client.fork_session(self.id, new_session_id, before_run_id=before_run_id)
        return AsyncSessionHandle(self._client, replace(self._bound, id=copy.id))
