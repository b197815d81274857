"""What each client method does, written once and without I/O.

A plan yields steps, and a client sends it each one's outcome. Every request here is safe to repeat.
"""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar, Unpack

from google.protobuf.message import Message

from retinue.client.cursor import Cursor
from retinue.client.options import RunOptions, enum_name, start_fields
from retinue.v1.approval_pb2 import Approval, DecideApprovalRequest, ListApprovalsRequest
from retinue.v1.identity_pb2 import GetIdentityRequest, GetIdentityResponse
from retinue.v1.memory_pb2 import DeleteMemoriesRequest, ListMemoriesRequest, Memory, MemoryScope
from retinue.v1.run_pb2 import Run, RunState
from retinue.v1.run_service_pb2 import (
    CancelRunRequest,
    GetRunRequest,
    RetryRunRequest,
    RunRequest,
    StartRunRequest,
    StreamRunRequest,
)
from retinue.v1.user_pb2 import DeleteUserRequest, DeleteUserResponse
from retinue.values import to_json, to_text


@dataclass(frozen=True)
class Call:
    """Make a unary call. The outcome is its response."""

    rpc: str
    request: Message


@dataclass(frozen=True)
class Await:
    """Read events until one is of these kinds, which is the outcome. It is `None` if the stream ends first."""

    cursor: Cursor
    kinds: tuple[str, ...]


T = TypeVar("T")
Plan: TypeAlias = Generator[Call | Await, Any, T]
ScopeWord: TypeAlias = Literal["session", "user", "principal", "tenant"]


def run(agent: str, input: str, *, include_messages: bool = False, **options: Unpack[RunOptions]) -> Plan[Run]:
    """Starts a run and returns it once it is done or paused. A run that failed has its `error` set."""
    request = RunRequest(**start_fields(agent, input, options), include_messages=include_messages)
    return (yield from _run_from("Run", request))


def start(agent: str, input: str, **options: Unpack[RunOptions]) -> Plan[Run]:
    """Starts a run and returns it as soon as it is stored."""
    return (yield from _run_from("StartRun", StartRunRequest(**start_fields(agent, input, options))))


def get(run_id: str, *, include_messages: bool = False) -> Plan[Run]:
    """Reads a run as it stands."""
    return (yield from _run_from("GetRun", GetRunRequest(run_id=run_id, include_messages=include_messages)))


def cancel(run_id: str) -> Plan[Run]:
    """Stops a run's whole tree and withdraws its approvals."""
    return (yield from _run_from("CancelRun", CancelRunRequest(run_id=run_id)))


def retry(run_id: str) -> Plan[Run]:
    """Goes on with a run that failed, was cancelled or reached its budget, from its last stored step.

    Returns a new run as soon as it is stored, for `wait` or `watch`. A run has one retry, so asking again gives the
    same. Raises `RUN_NOT_RETRYABLE` for any other run, and for one that is not the latest of its session.
    """
    return (yield from _run_from("RetryRun", RetryRunRequest(run_id=run_id)))


def wait(run_id: str, *, include_messages: bool = False) -> Plan[Run]:
    """Returns a run once it is done or paused, such as after `start`, `retry` or a decision.

    A reviewer who has yet to decide one of its approvals cannot follow it, and gets it as it stands.
    """
    # A decision and the end of its pause are stored together, so a pause read here is never one already decided.
    while True:
        current = yield from get(run_id, include_messages=include_messages)
        if current.state in (RunState.RUN_STATE_PAUSED, RunState.RUN_STATE_DONE):
            return current
        if (yield Await(Cursor(run_id, current.last_event), ("run_paused", "run_done"))) is None:
            return (yield from get(run_id, include_messages=include_messages))


def stream(agent: str, input: str, **options: Unpack[RunOptions]) -> Cursor:
    """Starts a run when iteration begins, and yields its events, through pauses and outages, until it is done."""
    return Cursor(start=StreamRunRequest(**start_fields(agent, input, options)))


def watch(run_id: str, *, after_event: int = 0) -> Cursor:
    """Yields a run's events after the given number, through pauses and outages, until it is done.

    For a reviewer who has yet to decide one of its approvals, it ends after the events so far, without `run_done`.
    """
    return Cursor(run_id, after_event)


def pending_approvals(run_id: str = "", *, requested_by: str = "", page_size: int = 100) -> Plan[list[Approval]]:
    """Lists the waiting approvals that the caller may see, or one run's or principal's, `page_size` at a time."""
    request = ListApprovalsRequest(run_id=run_id, requested_by=requested_by, page_size=page_size)
    return [approval for page in (yield from _pages("ListApprovals", request)) for approval in page.approvals]


def approve(approval_id: str, *, arguments: Mapping[str, object] | None = None, note: str = "") -> Plan[Approval]:
    """Lets a call run, with `arguments` in place of the model's if they are given."""
    edited = None if arguments is None else to_json(dict(arguments))
    return _decide(DecideApprovalRequest(approval_id=approval_id, approved=True, arguments_json=edited, note=note))


def reject(approval_id: str, *, note: str = "") -> Plan[Approval]:
    """Refuses a call. The agent reads the note."""
    return _decide(DecideApprovalRequest(approval_id=approval_id, approved=False, note=note))


def answer(approval_id: str, text: str) -> Plan[Approval]:
    """Answers an agent's question."""
    return _decide(DecideApprovalRequest(approval_id=approval_id, answer=text))


def supply_result(approval_id: str, result: object) -> Plan[Approval]:
    """Gives the result of a `caller` tool, or of a call whose outcome is unknown. Anything but text becomes JSON."""
    return _decide(DecideApprovalRequest(approval_id=approval_id, result=to_text(result)))


def memories(
    *,
    slot: str = "",
    scope: ScopeWord | None = None,
    principal: str = "",
    session_id: str = "",
    user: str = "",
    page_size: int = 100,
) -> Plan[list[Memory]]:
    """Lists the notes that match every argument given: the caller's own or, with the `inspect` scope, anybody's."""
    request = ListMemoriesRequest(
        slot=slot, scope=_scope(scope), principal=principal, session_id=session_id, user=user, page_size=page_size
    )
    return [memory for page in (yield from _pages("ListMemories", request)) for memory in page.memories]


def delete_memories(
    *,
    id: str = "",
    slot: str = "",
    scope: ScopeWord | None = None,
    principal: str = "",
    session_id: str = "",
    user: str = "",
    all: bool = False,
) -> Plan[int]:
    """Deletes the notes that match every argument given, and returns how many the last attempt found.

    It needs `all`, or one of `id`, `slot`, `scope`, `session_id` and `user`. Another principal's take `admin`.
    """
    request = DeleteMemoriesRequest(
        id=id, slot=slot, scope=_scope(scope), principal=principal, session_id=session_id, user=user, all=all
    )
    deleted: int = (yield Call("DeleteMemories", request)).deleted
    return deleted


def delete_user(user: str, *, principal: str = "") -> Plan[DeleteUserResponse]:
    """Cancels a user's runs, and deletes their runs, sessions and memory. Another principal's user takes `admin`.

    Returns how many runs and notes the last attempt found.
    """
    deleted: DeleteUserResponse = yield Call("DeleteUser", DeleteUserRequest(user=user, principal=principal))
    return deleted


def identity() -> Plan[GetIdentityResponse]:
    """Reads the tenant, principal, scopes and roles that the client's credential gives it."""
    found: GetIdentityResponse = yield Call("GetIdentity", GetIdentityRequest())
    return found


def _scope(word: ScopeWord | None) -> MemoryScope.ValueType:
    return MemoryScope.Value(enum_name("MEMORY_SCOPE", word))


def _pages(rpc: str, request: ListApprovalsRequest | ListMemoriesRequest) -> Plan[list[Any]]:
    pages = []
    while True:
        pages.append((yield Call(rpc, request)))
        request.page_token = pages[-1].next_page_token
        if not request.page_token:
            return pages


def _run_from(rpc: str, request: Message) -> Plan[Run]:
    found: Run = (yield Call(rpc, request)).run
    return found


def _decide(request: DecideApprovalRequest) -> Plan[Approval]:
    settled: Approval = (yield Call("DecideApproval", request)).approval
    return settled
