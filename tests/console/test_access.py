import pytest
from playwright.sync_api import expect

from steps import button, say

SCOPES = {"both": ["run", "approve"], "runner": ["run"], "reviewer": ["approve"]}


def key_of(principal):
    return f"{principal}-0123456789abcdef0123456789abcdef"


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


@pytest.fixture(autouse=True)
def _guarded(mesh):
    for principal in SCOPES:
        (mesh.folder / principal).write_text(key_of(principal))
    mesh.serve_clerk(auth={"api_keys": {name: {"key_file": name, "scopes": SCOPES[name]} for name in SCOPES}})
    mesh.key = key_of("both")


def test_a_key_is_asked_for_and_kept_until_signing_out(page, mesh):
    mesh.run("clerk")
    page.goto(mesh.at("approvals"))
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("does not accept")
    sign_in(page, key_of("both"))
    expect(button(page, "Approve")).to_be_visible()
    page.reload()
    button(page, "Approve").click()
    expect(page.get_by_text("by both")).to_be_visible()
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_key_without_the_approve_scope_chats_but_does_not_decide(page, mesh):
    page.goto(mesh.at("chat/clerk"))
    sign_in(page, key_of("runner"))
    say(page, "Refund me")
    expect(page.locator(".approval")).to_contain_text("takes a key with the approve scope")
    expect(button(page, "Approve")).to_have_count(0)
    page.get_by_role("link", name="Approvals").click()
    expect(page.get_by_text("This key cannot see approvals")).to_be_visible()


def test_a_key_without_the_run_scope_is_led_to_the_inbox(page, mesh):
    mesh.run("clerk")
    page.goto(mesh.url)
    sign_in(page, key_of("reviewer"))
    page.get_by_role("link", name="Go to approvals").click()
    button(page, "Approve").click()
    expect(page.get_by_text("by reviewer")).to_be_visible()
