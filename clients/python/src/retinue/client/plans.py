"""What each client method does, written once and without I/O.

A plan yields steps, and a client sends it each one's outcome. Every request here is safe to repeat.
"""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, Unpack

from google.protobuf.message import Message

from retinue.client.cursor import Cursor
from retinue.client.options import RunOptions, start_fields
from retinue.v1.approval_pb2 import Approval, DecideApprovalRequest, ListApprovalsRequest
from retinue.v1.run_pb2 import Run, RunState
from retinue.v1.run_service_pb2 import (
    CancelRunRequest,
    GetRunRequest,
    RunRequest,
    StartRunRequest,
    StreamRunRequest,
)
from retinue.values import to_json, to_text


@dataclass(frozen=True)
class Call:
    """Make a unary call. The outcome is its response."""

    rpc: str
    request: Message


@dataclass(frozen=True)
class Await:
    """Read events until one is of these kinds, or the run ends."""

    cursor: Cursor
    kinds: tuple[str, ...]


T = TypeVar("T")
Plan: TypeAlias = Generator[Call | Await, Any, T]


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


def wait(run_id: str, *, include_messages: bool = False) -> Plan[Run]:
    """Returns a run once it is done or paused, such as after `start` or a decision."""
    # A decision and the end of its pause are stored together, so a pause read here is never one already decided.
    while True:
        current = yield from get(run_id, include_messages=include_messages)
        if current.state in (RunState.RUN_STATE_PAUSED, RunState.RUN_STATE_DONE):
            return current
        yield Await(Cursor(run_id, current.last_event), ("run_paused", "run_done"))


def stream(agent: str, input: str, **options: Unpack[RunOptions]) -> Cursor:
    """Starts a run when iteration begins, and yields its events, through pauses and outages, until it is done."""
    return Cursor(start=StreamRunRequest(**start_fields(agent, input, options)))


def watch(run_id: str, *, after_event: int = 0) -> Cursor:
    """Yields a run's events after the given number, through pauses and outages, until it is done."""
    return Cursor(run_id, after_event)


def pending_approvals(run_id: str = "", *, page_size: int = 100) -> Plan[list[Approval]]:
    """Lists every approval that waits for a decision, or those of one run, reading `page_size` at a time."""
    approvals: list[Approval] = []
    token = ""
    while True:
        page = yield Call("ListApprovals", ListApprovalsRequest(run_id=run_id, page_size=page_size, page_token=token))
        approvals += page.approvals
        if not (token := page.next_page_token):
            return approvals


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


def _run_from(rpc: str, request: Message) -> Plan[Run]:
    found: Run = (yield Call(rpc, request)).run
    return found


def _decide(request: DecideApprovalRequest) -> Plan[Approval]:
    settled: Approval = (yield Call("DecideApproval", request)).approval
    return settled
