"""The client for code without an event loop."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from retinue.client import connection, plans
from retinue.client.cursor import Cursor
from retinue.client.describe import described_by
from retinue.client.retry import Retry
from retinue.v1.event_pb2 import Event

P = ParamSpec("P")
T = TypeVar("T")


def _method(plan: Callable[P, plans.Plan[T]]) -> Callable[Concatenate["Client", P], T]:
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._carry_out(plan(*args, **kwargs))

    return described_by(plan, method)


def _stream(cursor: Callable[P, Cursor]) -> Callable[Concatenate["Client", P], Generator[Event, None, None]]:
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[Event, None, None]:
        return self._follow(cursor(*args, **kwargs))

    return described_by(cursor, method)


class Client:
    """A connection to Retinue, which threads may share.

    `address` is `HOST:PORT` or an http or https URL. `api_key` defaults to `RETINUE_API_KEY`. Calls wait out an
    outage for `retry_for` seconds: less than a restart takes makes them fail, and more hides a wrong address.
    """

    def __init__(
        self,
        address: str = connection.DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        retry_for: float = connection.DEFAULT_RETRY_FOR,
    ) -> None:
        target, secure = connection.endpoint(address)
        if secure:
            self._channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(), connection.CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(target, connection.CHANNEL_OPTIONS)
        self._rpcs = connection.rpcs(self._channel)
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

    def close(self) -> None:
        """Ends the connection. Runs go on."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _carry_out(self, plan: plans.Plan[T]) -> T:
        outcome = None
        while True:
            try:
                step = plan.send(outcome)
            except StopIteration as end:
                result: T = end.value
                return result
            outcome = self._call(step) if isinstance(step, plans.Call) else self._await(step)

    def _call(self, step: plans.Call) -> Any:
        retry = Retry(self._retry_for)
        while True:
            try:
                return self._rpcs[step.rpc](step.request, metadata=self._metadata)
            except grpc.RpcError as error:
                time.sleep(retry.pause_after(error))

    def _await(self, step: plans.Await) -> Event | None:
        with closing(self._follow(step.cursor)) as events:
            return next((event for event in events if event.WhichOneof("kind") in step.kinds), None)

    def _follow(self, cursor: Cursor) -> Generator[Event, None, None]:
        retry = Retry(self._retry_for)
        while True:
            rpc, request = cursor.opening()
            call = self._rpcs[rpc](request, metadata=self._metadata)
            try:
                for response in call:
                    retry.reset()
                    if cursor.admit(response.event):
                        yield response.event
                return
            except grpc.RpcError as error:
                time.sleep(retry.pause_after(error))
            finally:
                call.cancel()
