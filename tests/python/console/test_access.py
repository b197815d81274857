import json

import pytest
from playwright.sync_api import expect

from mesh import REFUND, calls, key_of
from steps import button, enter, say, sign_in

KEYS = {
    "both": {"scopes": ["run", "approve"]},
    "runner": {"scopes": ["run"]},
    "reviewer": {"scopes": ["approve"]},
    "treasurer": {"scopes": ["approve"], "roles": ["finance"]},
    "auditor": {"scopes": ["inspect"]},
    "support": {"scopes": ["run", "inspect"]},
    "keeper": {"scopes": ["admin"]},
}
ECHO = {"text": "Outcome: {results}"}


@pytest.fixture(autouse=True)
def _guarded(mesh, model):
    tools = {
        "refund": REFUND,
        "wire": REFUND | {"approval_roles": ["finance"]},
        "promote": REFUND | {"self_approval": False},
        "locate": {"description": "Finds the user", "caller": True},
    }
    script = {
        "clerk": [calls("refund", amount=49), ECHO],
        "banker": [calls("wire", amount=49), ECHO],
        "manager": [calls("promote", amount=1), ECHO],
        "guide": [calls("ask_question", question="Where to?", options=["Cairo", "Oslo"]), calls("locate"), ECHO],
        "editor": [calls("refund", amount=49), calls("task", agent="writer", prompt="it", description="Write"), ECHO],
    }
    agents = {name: {"tools": list(tools), "ask_question": True} for name in script}
    agents["editor"]["subagents"] = ["writer"]
    agents["writer"] = {"model": "slow/model"}
    mesh.serve(script, agents, tools=tools, auth=mesh.auth(KEYS), **model.config)
    mesh.acting_as("runner")


def test_a_key_is_asked_for_and_kept_until_signing_out(page, mesh):
    mesh.run("clerk")
    page.goto(mesh.at("approvals"))
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("does not accept")
    sign_in(page, key_of("both"))
    expect(button(page, "Approve")).to_be_visible()
    page.reload()
    button(page, "Approve").click()
    expect(page.get_by_text("Settled by both")).to_be_visible()
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_token_that_expires_under_the_inbox_is_asked_for_again(page, mesh):
    expired = {"message": "the token has expired", "details": [{"reason": "UNAUTHENTICATED"}]}
    body = f"event: error\ndata: {json.dumps(expired)}\n\n"
    page.route("**/WatchApprovals", lambda route: route.fulfill(body=body), times=1)
    enter(page, mesh, "approvals", "both")
    expect(page.get_by_role("alert")).to_contain_text("no longer accepts")
    sign_in(page, key_of("reviewer"))
    expect(page.get_by_text("Signed in as reviewer")).to_be_visible()
    expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()


@pytest.mark.parametrize(
    ("principal", "sections"),
    [
        ("runner", ["Runs", "Approvals", "Chat", "Agents", "Memory", "Usage"]),
        ("reviewer", ["Approvals"]),
        ("auditor", ["Runs", "Approvals", "Agents", "Memory", "Usage"]),
        ("keeper", ["Agents"]),
    ],
)
def test_a_key_is_offered_the_views_that_it_can_use(page, mesh, principal, sections):
    enter(page, mesh, "", principal)
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(sections)
    expect(page.get_by_role("heading", level=1)).to_contain_text(sections[0], ignore_case=True)
    page.get_by_text(f"Signed in as {principal}").click()
    expect(page.get_by_text(f"Scopes: {KEYS[principal]['scopes'][0]}")).to_be_visible()


def test_a_page_that_a_key_cannot_open_leads_to_one_that_it_can(page, mesh):
    enter(page, mesh, "runs", "reviewer")
    page.get_by_role("link", name="Go to the start page").click()
    expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()


def test_the_run_scope_leaves_a_tool_call_to_a_reviewer(page, mesh):
    mesh.acting_as("both").run("clerk")
    enter(page, mesh, "chat/clerk", "runner")
    say(page, "Refund me")
    expect(page.locator(".approval")).to_contain_text("A reviewer must decide")
    expect(page.locator(".approval button")).to_have_count(0)
    page.get_by_role("link", name="Approvals").click()
    expect(page.locator(".narrow .approval")).to_contain_text(["Requested by runner"])
    expect(page.locator(".badge")).to_have_text("1")


def test_the_run_scope_answers_its_own_questions_and_caller_tools(page, mesh):
    enter(page, mesh, "chat/guide", "runner")
    say(page, "Take me somewhere")
    button(page, "Cairo").click()
    page.get_by_label("Result").fill("At home")
    button(page, "Send result").click()
    expect(page.locator(".speech")).to_contain_text("At home")


@pytest.mark.parametrize(
    ("agent", "reason"),
    [("banker", "Somebody with the role finance must decide"), ("manager", "You started this run")],
)
def test_a_card_says_why_its_requester_cannot_decide(page, mesh, agent, reason):
    mesh.acting_as("both").run(agent)
    enter(page, mesh, "approvals", "both")
    expect(page.locator(".approval")).to_contain_text(reason)
    expect(page.locator(".approval button")).to_have_count(0)
    button(page, "Sign out").click()
    sign_in(page, key_of("treasurer"))
    button(page, "Approve").click()
    expect(page.get_by_text("Settled by treasurer")).to_be_visible()


def test_a_reviewer_without_the_role_gets_no_link_to_the_run(page, mesh):
    mesh.run("banker")
    enter(page, mesh, "approvals", "reviewer")
    expect(page.locator(".approval")).to_contain_text("Somebody with the role finance must decide")
    expect(page.locator(".approval :is(a, button)")).to_have_count(0)


def test_the_inspect_scope_reads_and_cancels_but_neither_decides_nor_chats(page, mesh):
    mesh.run("guide", sessionId="trip")
    enter(page, mesh, "runs", "auditor")
    page.locator("a.run-row", has_text="for runner").click()
    expect(page.locator(".page-header")).to_contain_text("by runner")
    expect(page.locator(".approval")).to_contain_text("A reviewer must decide")
    expect(page.get_by_role("link", name="Open chat")).to_have_count(0)
    button(page, "Cancel run").click()
    button(page, "Stop every task").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Cancelled")
    page.goto(mesh.at("chat/guide/trip"))
    expect(page.get_by_text("This key cannot chat")).to_be_visible()


def test_a_chat_holds_no_turns_of_another_principals_session(page, mesh):
    mesh.run("clerk", "Theirs", sessionId="same")
    mesh.run("clerk", "Theirs", sessionId="other")
    mesh.acting_as("support").run("clerk", "Mine", sessionId="same")
    enter(page, mesh, "chat", "support")
    expect(page.locator(".list-row code")).to_have_text(["same"])
    page.locator(".list-row").click()
    expect(page.locator(".bubble")).to_have_text(["Mine"])


def test_only_entries_are_marked_and_offered_for_chat(page, mesh):
    enter(page, mesh, "agents", "runner")
    expect(page.get_by_role("article", name="editor")).to_contain_text("Entry")
    writer = page.get_by_role("article", name="writer")
    expect(writer).not_to_contain_text("Entry")
    expect(writer.get_by_role("link")).to_have_text(["Runs"])
    page.get_by_role("navigation").get_by_role("link", name="Chat").click()
    expect(page.locator(".partner strong")).to_have_text(["clerk", "banker", "manager", "guide", "editor"])
    page.goto(mesh.at("chat/writer"))
    expect(page.get_by_text("No such agent to talk to")).to_be_visible()
    page.goto(mesh.at("chat/writer/old"))
    expect(page.get_by_text("the chat is read-only")).to_be_visible()


def test_a_reviewer_sees_the_run_as_it_stands_and_follows_it_after_deciding(page, mesh, model):
    mesh.run("editor", "Refund and write", sessionId="s")
    watches = []
    page.on("request", lambda request: request.url.endswith("WatchRun") and watches.append(request))
    enter(page, mesh, "approvals", "reviewer")
    page.get_by_role("link", name="Open run").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Paused")
    expect(page.get_by_text("Refund and write")).to_be_visible()
    expect(page.get_by_text("as it stands")).to_be_visible()
    expect(page.locator(".page-header :is(a, button):visible")).to_have_count(0)
    with page.expect_request_finished(lambda request: len(watches) > 1 and request == watches[-1]):
        pass
    assert watches[1].timing["startTime"] - watches[0].timing["startTime"] > 4000
    expect(page.get_by_text("Reconnecting")).to_be_hidden()

    button(page, "Approve").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Running")
    expect(page.get_by_text("as it stands")).to_be_hidden()
    opened = len(watches)
    model.may_finish.set()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Done")
    assert len(watches) == opened


def test_a_reviewers_run_outlasts_a_restart(page, mesh):
    enter(page, mesh, f"runs/{mesh.run('clerk')['id']}", "reviewer")
    expect(button(page, "Approve")).to_be_visible()
    mesh.kill()
    expect(page.get_by_text("Reconnecting")).to_be_visible()
    mesh.start()
    expect(page.get_by_text("Reconnecting")).to_be_hidden()
    button(page, "Approve").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Done")


def test_a_reviewer_is_told_when_somebody_else_has_decided(page, mesh):
    run = mesh.run("clerk")
    enter(page, mesh, f"runs/{run['id']}", "reviewer")
    expect(button(page, "Approve")).to_be_visible()
    mesh.acting_as("both").call(
        "ApprovalService/DecideApproval", approvalId=run["pendingApprovals"][0]["id"], approved=True
    )
    page.get_by_role("link", name="Go to approvals").click()
    expect(page.locator("div.settled")).to_contain_text("Settled by both")
