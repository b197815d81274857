"""The client for code without an event loop."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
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


def _method(plan: Callable[P, Plan[T]]) -> Callable[Concatenate["Client", P], T]:
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._carry_out(plan(*args, **kwargs))

    return described_by(plan, method)


def _stream(cursor: Callable[P, Cursor]) -> Callable[Concatenate["Client", P], Generator[Event, None, None]]:
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[Event, None, None]:
        return self._follow(cursor(*args, **kwargs))

    return described_by(cursor, method)


def _subscription(
    plan: Callable[P, Plan[Position[T]]],
) -> Callable[Concatenate["Client", P], Generator[T, None, None]]:
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        return self._follow(self._carry_out(plan(*args, **kwargs)))

    return described_by(plan, method)


def _listing(pages: Callable[P, Pages[T]]) -> Callable[Concatenate["Client", P], Generator[T, None, None]]:
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        return self._turn(pages(*args, **kwargs))

    return described_by(pages, method)


def _session_method(
    plan: Callable[Concatenate[BoundSession, P], Plan[T]],
) -> Callable[Concatenate["SessionHandle", P], T]:
    def method(self: "SessionHandle", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._client._carry_out(plan(self._bound, *args, **kwargs))

    return described_by(plan, method)


def _session_stream(
    cursor: Callable[Concatenate[BoundSession, P], Cursor],
) -> Callable[Concatenate["SessionHandle", P], Generator[Event, None, None]]:
    def method(self: "SessionHandle", /, *args: P.args, **kwargs: P.kwargs) -> Generator[Event, None, None]:
        return self._client._follow(cursor(self._bound, *args, **kwargs))

    return described_by(cursor, method)


def _outcome(step: Call, answer: Any) -> Any:
    if isinstance(step, Peek):
        try:
            return next(answer)
        finally:
            answer.cancel()
    return list(answer) if isinstance(step, Collect) else answer


class Client:
    """A connection to Retinue, which threads may share.

    `address` is `HOST:PORT` or an http or https URL. `api_key` defaults to `RETINUE_API_KEY`. Calls wait out an
    outage for `retry_for` seconds: less than a restart takes makes them fail, and more hides a wrong address.
    A call that does not wait for a run fails after `call_timeout` seconds, which must be enough to move your files.
    """

    def __init__(
        self,
        address: str = connection.DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        retry_for: float = connection.DEFAULT_RETRY_FOR,
        call_timeout: float | None = connection.DEFAULT_CALL_TIMEOUT,
    ) -> None:
        self._call_timeout = checked_timeout("call_timeout", call_timeout)
        target, secure = connection.endpoint(address)
        if secure:
            self._channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(), connection.CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(target, connection.CHANNEL_OPTIONS)
        self._rpcs = connection.rpcs(self._channel)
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

    def session(self, session_id: str, agent: str, **defaults: Unpack[SessionOptions]) -> "SessionHandle":
        """A handle whose runs share this session, agent and options. The first run creates the session."""
        return SessionHandle(self, BoundSession(session_id, agent, defaults))

    def close(self) -> None:
        """Ends the connection. Runs go on."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _carry_out(self, plan: Plan[T]) -> T:
        outcome = None
        while True:
            try:
                step = plan.send(outcome)
            except StopIteration as end:
                result: T = end.value
                return result
            outcome = self._call(step) if isinstance(step, Call) else self._await(step)

    def _call(self, step: Call) -> Any:
        retry = Retry(self._retry_for, None if step.lasts_a_run else self._call_timeout, step.deadline)
        while True:
            try:
                answer = self._rpcs[step.rpc](step.request, metadata=self._metadata, timeout=retry.timeout())
                return _outcome(step, answer)
            except grpc.RpcError as error:
                if retry.finds_done(error, step.repeat_code):
                    return None
                time.sleep(retry.pause_after(error))

    def _turn(self, pages: Pages[T]) -> Generator[T, None, None]:
        while pages.has_more:
            yield from self._carry_out(pages.next())

    def _await(self, step: Await) -> Event | None:
        with closing(self._follow(step.cursor)) as events:
            return next((event for event in events if event.WhichOneof("kind") in step.kinds), None)

    def _follow(self, position: Position[T]) -> Generator[T, None, None]:
        retry = Retry(self._retry_for, None, position.deadline)
        while True:
            rpc, request = position.opening()
            call = self._rpcs[rpc](request, metadata=self._metadata, timeout=retry.timeout())
            try:
                for response in call:
                    retry.reset()
                    if (news := position.news(response)) is not None:
                        yield news
                return
            except grpc.RpcError as error:
                time.sleep(retry.pause_after(error))
            finally:
                call.cancel()


class SessionHandle:
    """One session of a `Client`, as its `session` returns it."""

    def __init__(self, client: Client, bound: BoundSession) -> None:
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

    def fork(self, new_session_id: str = "", *, before_run_id: str = "") -> "SessionHandle":
        """Copies the session, whole or up to the run of one of its messages, and returns a handle for the copy."""
        copy = self._client.fork_session(self.id, new_session_id, before_run_id=before_run_id)
        return SessionHandle(self._client, replace(self._bound, id=copy.id))
