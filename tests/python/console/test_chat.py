import json

from playwright.sync_api import expect

from mesh import calls
from steps import button, say, tab_to


def test_a_chat_keeps_its_turns_handoffs_and_draft_across_a_reload(page, mesh):
    script = {"triage": [calls("transfer_to_billing")], "billing": [{"text": "You said: {input}"}]}
    mesh.serve(script, {"triage": {"handoffs": ["billing"]}})
    page.goto(mesh.url)
    page.get_by_role("link", name="Start a chat").click()
    page.get_by_role("link", name="triage").click()
    say(page, "one")
    say(page, "two")
    expect(page.locator(".speech .prose")).to_have_text(["You said: one", "You said: two"])
    page.get_by_label("Message").fill("unsent")

    page.reload()
    expect(page.locator(".bubble")).to_have_text(["one", "two"])
    expect(page.locator(".speech .prose")).to_have_text(["You said: one", "You said: two"])
    expect(page.get_by_text("triage → billing")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("unsent")


def test_a_long_chat_shows_earlier_turns_on_request(page, mesh):
    mesh.serve({"echo": [{"text": "{input}"}]})
    messages = [f"Message {number}" for number in range(12)]
    for message in messages:
        mesh.run("echo", message, sessionId="long")
    page.goto(mesh.at("chat/echo/long"))
    expect(page.locator(".bubble")).to_have_text(messages[2:])
    button(page, "Show earlier turns").click()
    expect(page.locator(".bubble")).to_have_text(messages)


def test_an_inline_approval_runs_with_edited_arguments(page, mesh):
    mesh.serve_clerk()
    page.goto(mesh.at("chat/clerk"))
    say(page, "Refund me")
    button(page, "Edit arguments").click()
    for wrong, complaint in (("{", "must be a JSON object"), ('{"amount": "all"}', "number")):
        page.get_by_label("Arguments").fill(wrong)
        button(page, "Approve with changes").click()
        expect(page.locator(".approval").get_by_role("alert")).to_contain_text(complaint)
    page.get_by_label("Arguments").fill('{"amount": 25}')
    button(page, "Approve with changes").click()

    expect(page.locator(".speech")).to_contain_text('"amount":25')
    expect(page.locator(".approval")).to_have_count(0)
    assert json.loads(mesh.decisions()[0]["argumentsJson"]) == {"amount": 25}


def test_stop_cancels_a_streaming_reply_and_the_queued_message_follows(page, mesh, model):
    mesh.serve({}, {"writer": {"model": "slow/model"}}, **model.config)
    page.goto(mesh.at("chat/writer"))
    say(page, "this")
    expect(page.locator(".speech .prose")).to_have_text("Looking at this")
    say(page, "that")
    expect(page.locator(".turn footer").last).to_contain_text("Waiting for its turn")
    button(page, "Stop").click()
    expect(page.locator(".turn footer").first).to_contain_text("Cancelled")
    model.may_finish.set()
    expect(page.locator(".speech").last).to_contain_text("that, all fine.")
    expect(button(page, "Stop")).to_be_hidden()


def test_the_keyboard_alone_chats_and_approves(page, mesh):
    mesh.serve_clerk()
    page.goto(mesh.url)
    for name in ("Start a chat", "clerk"):
        tab_to(page, page.get_by_role("link", name=name))
        page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("Refund me\n")
    tab_to(page, button(page, "Edit arguments"))
    page.keyboard.press("Enter")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type('{"amount": 7}')
    page.keyboard.press("Control+Enter")
    expect(page.locator(".speech")).to_contain_text('"amount":7')
    expect(page.get_by_label("Message")).to_be_focused()
