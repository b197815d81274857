import pytest

from relay import Relay
from retinue import MemoryScope, RetinueError, RunState
from support import ECHO, RESULTS, call, eventually, kind

KEYS = {
    "alice": {},
    "bob": {},
    "reviewer": {"scopes": ["approve"], "roles": ["finance"]},
    "operator": {"scopes": ["inspect", "admin"]},
}
TOOLS = {"refund": {"command": ["cat"], "needs_approval": "always", "input": {"type": "object"}}}
SCOPES = ["session", "principal", "tenant"]


@pytest.fixture
def serve(mesh, connect):
    """Serves a mesh with `KEYS`, and returns a client for each."""

    def serve(script, lead):
        mesh.env |= {name.upper(): f"key-of-{name}" for name in KEYS}
        auth = {"api_keys": {name: {"key_env": name.upper()} | keys for name, keys in KEYS.items()}}
        url = mesh.serve(script, {"lead": lead}, tools=TOOLS, auth=auth)
        return [connect(url, api_key=f"key-of-{name}") for name in KEYS]

    return serve


def test_a_client_reads_who_it_is(serve):
    _, _, reviewer, _ = serve({"lead": [ECHO]}, {})
    me = reviewer.identity()
    assert (me.tenant, me.principal, me.scopes, me.roles) == ("default", "reviewer", ["approve"], ["finance"])


def test_runs_and_approvals_belong_to_whoever_asked(serve):
    alice, bob, reviewer, operator = serve({"lead": [call("refund"), RESULTS]}, {"tools": ["refund"]})
    hers, his = alice.run("lead", "Go."), bob.run("lead", "Go.")
    assert operator.get(hers.id).principal == "alice"
    assert [approval.requested_by for approval in alice.pending_approvals()] == ["alice"]
    assert len(reviewer.pending_approvals()) == 2
    assert [approval.run_id for approval in reviewer.pending_approvals(requested_by="bob")] == [his.id]
    with pytest.raises(RetinueError, match="RUN_NOT_FOUND"):
        bob.get(hers.id)
    with pytest.raises(RetinueError, match="PERMISSION_DENIED"):
        bob.pending_approvals(requested_by="alice")
    with pytest.raises(RetinueError, match="PERMISSION_DENIED"):
        alice.approve(hers.pending_approvals[0].id)


def test_a_reviewer_watches_what_has_happened_and_the_rest_after_deciding(serve, mesh, connect):
    alice, *_ = serve({"lead": [call("refund"), {"text": "Paid back.", "delay": "1s"}]}, {"tools": ["refund"]})
    run = alice.run("lead", "Go.")
    with Relay(mesh.url) as relay:
        reviewer = connect(relay.url, api_key="key-of-reviewer")
        events = list(reviewer.watch(run.id))
        assert (events[0].run_start.principal, kind(events[-1])) == ("alice", "run_paused")

        reviewer.approve(run.pending_approvals[0].id)
        rest = reviewer.watch(run.id, after_event=events[-1].number)
        events.append(next(rest))
        relay.cut()
        events += rest
    assert [event.number for event in events if event.number] == list(range(1, events[-1].number + 1))
    assert events[-1].run_done.text == "Paid back."


def test_a_reviewer_who_waits_for_a_busy_run_gets_it_as_it_stands(serve):
    both = call("refund")["calls"] + call("task", agent="slow", prompt="Go.", description="Slow")["calls"]
    script = {"lead": [{"calls": both}], "slow": [ECHO | {"delay": "10m"}]}
    alice, _, reviewer, _ = serve(script, {"tools": ["refund"], "subagents": ["slow"]})
    run_id = alice.start("lead", "Go.").id
    eventually(reviewer.pending_approvals)
    run = reviewer.wait(run_id)
    assert (run.state, len(run.pending_approvals)) == (RunState.RUN_STATE_RUNNING, 1)


@pytest.fixture
def remembered(serve):
    """Alice and Bob have each left a note in a slot of every scope. The tenant's two say the same, so one stays."""
    notes = {"calls": [{"tool": f"remember_{scope}", "args": {"text": f"A {scope} note"}} for scope in SCOPES]}
    memory = {scope: {"scope": scope} for scope in SCOPES}
    alice, bob, _, operator = serve({"lead": [notes, ECHO]}, {"memory": memory})
    for client in (alice, bob):
        client.run("lead", "Go.", session_id="s")
    return alice, operator


def test_notes_are_listed_to_the_last_page_and_filtered(remembered):
    alice, operator = remembered
    assert sorted(note.text for note in alice.memories(page_size=1)) == ["A principal note", "A session note"]
    assert [note.scope for note in alice.memories(session_id="s")] == [MemoryScope.MEMORY_SCOPE_SESSION]
    assert len(operator.memories(page_size=4)) == 5
    assert [note.slot for note in operator.memories(scope="tenant")] == ["tenant"]
    assert [note.principal for note in operator.memories(principal="bob", slot="principal")] == ["bob"]
    with pytest.raises(RetinueError, match="PERMISSION_DENIED"):
        alice.memories(principal="bob")


def test_only_the_notes_that_are_named_are_deleted(remembered):
    alice, operator = remembered
    with pytest.raises(RetinueError, match="INVALID_ARGUMENT"):
        alice.delete_memories()
    with pytest.raises(ValueError, match="SESSIONS"):
        alice.delete_memories(scope="sessions", all=True)
    assert alice.delete_memories(id=alice.memories(slot="principal")[0].id) == 1
    assert alice.delete_memories(slot="principal") == 0
    assert alice.delete_memories(session_id="s") == 1
    assert operator.delete_memories(principal="bob", all=True) == 2
    assert operator.delete_memories(scope="tenant") == 1
    assert operator.memories() == []
