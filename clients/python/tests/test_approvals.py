import json

import pytest

from retinue import ApprovalState, RetinueError, RunState
from support import RESULTS, call

TOOLS = {
    "refund": {"command": ["cat"], "needs_approval": "always", "input": {"type": "object"}},
    "locate": {"caller": True},
}


@pytest.fixture
def paused(mesh, connect):
    def paused(step):
        agents = {"lead": {"tools": list(TOOLS), "ask_question": True}}
        client = connect(mesh.serve({"lead": [step, RESULTS]}, agents, tools=TOOLS))
        run = client.run("lead", "Go.")
        assert run.state == RunState.RUN_STATE_PAUSED
        return client, run

    return paused


def test_an_approved_call_runs_with_the_edited_arguments(paused):
    client, run = paused(call("refund", amount=49))
    settled = client.approve(run.pending_approvals[0].id, arguments={"amount": 20}, note="capped")
    assert (settled.state, settled.decision.note) == (ApprovalState.APPROVAL_STATE_APPROVED, "capped")
    assert client.wait(run.id).text == '{"amount":20}\n[A reviewer changed the arguments to: {"amount":20}]'


def test_the_agent_reads_why_it_was_rejected_and_the_decision_stands(paused):
    client, run = paused(call("refund", amount=49))
    client.reject(run.pending_approvals[0].id, note="too much")
    assert "too much" in client.wait(run.id).text
    with pytest.raises(RetinueError, match="APPROVAL_ALREADY_DECIDED"):
        client.approve(run.pending_approvals[0].id)


def test_a_question_is_answered(paused):
    client, run = paused(call("ask_question", question="Which colour?"))
    assert run.pending_approvals[0].question.text == "Which colour?"
    client.answer(run.pending_approvals[0].id, "blue")
    assert "blue" in client.wait(run.id).text


def test_a_supplied_result_becomes_json(paused):
    client, run = paused(call("locate"))
    client.supply_result(run.pending_approvals[0].id, {"floor": 3})
    assert json.loads(client.wait(run.id).text) == {"floor": 3}


def test_waiting_after_each_decision_gives_the_approvals_that_are_left(paused):
    client, run = paused({"calls": [{"tool": "refund", "args": {"amount": amount}} for amount in range(3)]})
    left = []
    while run.pending_approvals:
        left.append(len(run.pending_approvals))
        client.approve(run.pending_approvals[0].id)
        run = client.wait(run.id)
    assert (left, run.state) == ([3, 2, 1], RunState.RUN_STATE_DONE)


def test_the_inbox_is_read_to_its_last_page(paused):
    client, first = paused({"calls": [{"tool": "refund", "args": {"amount": amount}} for amount in range(3)]})
    second = client.run("lead", "Again.")
    expected = [approval.id for run in (first, second) for approval in run.pending_approvals]
    assert sorted(approval.id for approval in client.pending_approvals(page_size=2)) == sorted(expected)
    assert [approval.id for approval in client.pending_approvals(second.id, page_size=2)] == expected[3:]
