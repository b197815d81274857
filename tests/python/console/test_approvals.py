import json

import pytest
from playwright.sync_api import expect

from mesh import REFUND, calls, eventually
from steps import button

ECHO = {"text": "Outcome: {results}"}


def answer_of(mesh, run):
    return eventually(lambda: mesh.call("RunService/GetRun", runId=run["id"])["run"].get("text"))


def test_the_inbox_fills_live_and_rejects_with_a_note(page, mesh):
    mesh.serve_clerk()
    page.goto(mesh.at("approvals"))
    expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()
    run = mesh.run("clerk")
    button(page, "Reject…").click()
    page.get_by_label("Note for the agent").fill("Too much")
    mesh.run("clerk")
    expect(page.locator(".badge")).to_have_text("2")
    button(page, "Reject").click()
    assert "Too much" in answer_of(mesh, run)
    expect(page.locator(".badge")).to_have_text("1")
    expect(page.locator(".list-row")).to_contain_text("Rejected")


def test_the_history_keeps_a_decision_whose_session_was_deleted(page, mesh):
    mesh.serve_clerk()
    for session in ("gone", "kept"):
        run = mesh.run("clerk", sessionId=session)
        mesh.call("ApprovalService/DecideApproval", approvalId=run["pendingApprovals"][0]["id"], approved=True)
        answer_of(mesh, run)
    mesh.call("SessionService/DeleteSession", sessionId="gone")
    mesh.run("clerk")
    page.goto(mesh.at("approvals"))
    page.get_by_role("link", name="History").click()
    expect(page.locator(".settled .pill")).to_have_text(["Approved", "Approved"])
    erased = page.locator(".settled", has_text="deleted with its run")
    for fact in ("refund", "Requested by local", "Settled by local"):
        expect(erased).to_contain_text(fact)
    expect(page.locator("a.settled")).to_have_attribute("href", f"#/runs/{run['id']}")


def test_an_approval_whose_record_is_gone_is_shown_as_withdrawn(page, mesh):
    mesh.serve_clerk()
    gone = {"id": mesh.run("clerk")["pendingApprovals"][0]["id"], "state": "APPROVAL_STATE_WITHDRAWN"}
    body = f"data: {json.dumps({'approval': gone})}\n\n"
    page.route("**/WatchApprovals", lambda route: route.fulfill(body=body), times=1)
    page.goto(mesh.at("approvals"))
    for fact in ("refund", "Withdrawn", "deleted with its run"):
        expect(page.locator("div.settled")).to_contain_text(fact)


def test_a_double_click_does_not_approve_the_next_card(page, mesh):
    mesh.serve_clerk()
    mesh.run("clerk")
    mesh.run("clerk")
    page.goto(mesh.at("approvals"))
    button(page, "Approve").first.click()
    expect(page.locator(".approval")).to_have_count(1)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    button(page, "Reject…").click()
    button(page, "Reject").click()
    expect(page.locator(".list-row .pill")).to_have_text(["Rejected", "Approved"])


@pytest.mark.parametrize("answer", ["Blue", "Something else"])
def test_a_question_takes_an_option_or_free_text(page, mesh, answer):
    question = calls("ask_question", question="Which colour?", options=["Red", "Blue"], allowFreeText=True)
    mesh.serve({"painter": [question, ECHO]}, {"painter": {"ask_question": True}})
    run = mesh.run("painter")
    page.goto(mesh.at("approvals"))
    if answer == "Blue":
        button(page, answer).click()
    else:
        page.get_by_label("Your answer").fill(answer)
        button(page, "Answer").click()
    assert answer in answer_of(mesh, run)


def test_a_caller_tool_takes_its_result(page, mesh):
    tools = {"locate": {"description": "Finds the user", "caller": True}}
    mesh.serve({"guide": [calls("locate"), ECHO]}, {"guide": {"tools": ["locate"]}}, tools=tools)
    run = mesh.run("guide")
    page.goto(mesh.at("approvals"))
    page.get_by_label("Result").fill("Cairo")
    button(page, "Send result").click()
    assert answer_of(mesh, run) == "Outcome: Cairo"


def test_an_unknown_outcome_takes_the_result_that_it_had(page, mesh):
    # The command lasts as long as the server that started it.
    command = ["sh", "-c", "touch began; while kill -0 $PPID; do sleep 0.1; done"]
    tools = {"ship": {"description": "Ships an order", "command": command}}
    mesh.serve({"packer": [calls("ship"), ECHO]}, {"packer": {"tools": ["ship"]}}, tools=tools)
    run = mesh.start_run("packer")
    eventually((mesh.folder / "began").exists)
    mesh.kill()
    mesh.start()
    page.goto(mesh.at("approvals"))
    expect(button(page, "Call again")).to_be_visible()
    page.get_by_label("Result").fill("Shipped")
    button(page, "Send result").click()
    assert "Shipped" in answer_of(mesh, run)


def test_arguments_are_shown_as_they_will_run(page, mesh):
    script = {"clerk": [calls("refund", amount=9007199254740993, file="safe\u202etxt.exe", to={"ids": [1, "a,b"]})]}
    mesh.serve(script, {"clerk": {"tools": ["refund"]}}, tools={"refund": REFUND})
    mesh.run("clerk")
    page.goto(mesh.at("approvals"))
    shown = ["9007199254740993", "safe\\u202etxt.exe", '{ "ids": [ 1, "a,b" ] }']
    expect(page.get_by_role("definition")).to_have_text(shown)
