"""What the methods for runs, approvals, memory and users do, written once for both clients. See `steps`."""

from collections.abc import Mapping
from typing import Literal, TypeAlias, Unpack

from retinue.client.cursor import Cursor
from retinue.client.deadline import Deadline
from retinue.client.filters import Filters, filter_fields
from retinue.client.options import RunOptions, enum_name, start_fields
from retinue.client.steps import Await, Call, Pages, Plan
from retinue.v1.approval_pb2 import Approval, DecideApprovalRequest, ListApprovalsRequest
from retinue.v1.identity_pb2 import GetIdentityRequest, GetIdentityResponse
from retinue.v1.memory_pb2 import DeleteMemoriesRequest, ListMemoriesRequest, Memory, MemoryScope
from retinue.v1.run_pb2 import Run, RunState
from retinue.v1.run_service_pb2 import (
    CancelRunRequest,
    GetRunRequest,
    ListRunsRequest,
    RetryRunRequest,
    RunRequest,
    StartRunRequest,
    StreamRunRequest,
)
from retinue.v1.user_pb2 import DeleteUserRequest, DeleteUserResponse
from retinue.values import to_json, to_text

ScopeWord: TypeAlias = Literal["session", "user", "principal", "tenant"]
StateWord: TypeAlias = Literal["queued", "running", "paused", "done"]


def run(
    agent: str,
    input: str = "",
    *,
    include_messages: bool = False,
    timeout: float | None = None,
    **options: Unpack[RunOptions],
) -> Plan[Run]:
    """Starts a run and returns it once it is done or paused. A run that failed has its `error` set.

    After `timeout` seconds it raises `WaitTimeoutError`, and the run goes on.
    """
    fields = start_fields(agent, input, options)
    if timeout is None:
        request = RunRequest(**fields, include_messages=include_messages)
        return (yield from _run_from(Call("Run", request, lasts_a_run=True)))
    # `Run` names its run only at the end, which is too late for the error.
    deadline = Deadline(timeout, request_id=fields["request_id"])
    started = yield from _run_from(Call("StartRun", StartRunRequest(**fields), deadline))
    deadline.run_id = started.id
    return (yield from _wait(started.id, deadline, include_messages=include_messages))


def start(agent: str, input: str = "", **options: Unpack[RunOptions]) -> Plan[Run]:
    """Starts a run and returns it as soon as it is stored."""
    return _run_from(Call("StartRun", StartRunRequest(**start_fields(agent, input, options))))


def get(run_id: str, *, include_messages: bool = False) -> Plan[Run]:
    """Reads a run as it stands."""
    return _run_from(Call("GetRun", GetRunRequest(run_id=run_id, include_messages=include_messages)))


def runs(
    *,
    agent: str = "",
    session_id: str = "",
    request_id: str = "",
    state: StateWord | RunState.ValueType | None = None,
    page_size: int = 100,
    **filters: Unpack[Filters],
) -> Pages[Run]:
    """Yields the runs that match every filter, newest first, and reads each page when iteration reaches it.

    They come without their answers and pending approvals, which `get` has.
    """
    request = ListRunsRequest(
        agent=agent,
        session_id=session_id,
        request_id=request_id,
        state=RunState.Value(enum_name("RUN_STATE", state))
        if isinstance(state, str)
        else state or RunState.RUN_STATE_UNSPECIFIED,
        page_size=page_size,
        **filter_fields(filters),
    )
    return Pages("ListRuns", request, "runs")


def cancel(run_id: str) -> Plan[Run]:
    """Stops a run's whole tree and withdraws its approvals."""
    return _run_from(Call("CancelRun", CancelRunRequest(run_id=run_id)))


def retry(run_id: str) -> Plan[Run]:
    """Goes on with a run that failed, was cancelled or reached its budget, from its last stored step.

    Returns a new run as soon as it is stored, for `wait` or `watch`. A run has one retry, so asking again gives the
    same. Raises `RUN_NOT_RETRYABLE` for any other run, and for one that is not the latest of its session.
    """
    return _run_from(Call("RetryRun", RetryRunRequest(run_id=run_id)))


def wait(run_id: str, *, include_messages: bool = False, timeout: float | None = None) -> Plan[Run]:
    """Returns a run once it is done or paused, such as after `start`, `retry` or a decision.

    After `timeout` seconds it raises `WaitTimeoutError`, and the run goes on. A reviewer who has yet to decide one of
    its approvals cannot follow it, and gets it as it stands.
    """
    return _wait(run_id, Deadline(timeout, run_id=run_id), include_messages=include_messages)


def stream(agent: str, input: str = "", *, timeout: float | None = None, **options: Unpack[RunOptions]) -> Cursor:
    """Starts a run when iteration begins, and yields its events, through pauses and outages, until it is done.

    `timeout` seconds after that beginning it raises `WaitTimeoutError`, and the run goes on.
    """
    request = StreamRunRequest(**start_fields(agent, input, options))
    return Cursor(start=request, deadline=Deadline(timeout, request_id=request.request_id))


def watch(run_id: str, *, after_event: int = 0, timeout: float | None = None) -> Cursor:
    """Yields a run's events after the given number, through pauses and outages, until it is done or `timeout` passes.

    For a reviewer who has yet to decide one of its approvals, it ends after the events so far, without `run_done`.
    """
    return Cursor(run_id, after_event, deadline=Deadline(timeout, run_id=run_id))


def pending_approvals(run_id: str = "", *, requested_by: str = "", page_size: int = 100) -> Plan[list[Approval]]:
    """Lists the waiting approvals that the caller may see, or one run's or principal's, `page_size` at a time."""
    request = ListApprovalsRequest(run_id=run_id, requested_by=requested_by, page_size=page_size)
    return Pages[Approval]("ListApprovals", request, "approvals").all()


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
    return Pages[Memory]("ListMemories", request, "memories").all()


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


def _wait(run_id: str, deadline: Deadline, *, include_messages: bool) -> Plan[Run]:
    read = Call("GetRun", GetRunRequest(run_id=run_id, include_messages=include_messages), deadline)
    # A decision and the end of its pause are stored together, so a pause read here is never one already decided.
    while True:
        current = yield from _run_from(read)
        if current.state in (RunState.RUN_STATE_PAUSED, RunState.RUN_STATE_DONE):
            return current
        if (yield Await(Cursor(run_id, current.last_event, deadline=deadline), ("run_paused", "run_done"))) is None:
            return (yield from _run_from(read))


def _run_from(call: Call) -> Plan[Run]:
    found: Run = (yield call).run
    return found


def _decide(request: DecideApprovalRequest) -> Plan[Approval]:
    settled: Approval = (yield Call("DecideApproval", request)).approval
    return settled
