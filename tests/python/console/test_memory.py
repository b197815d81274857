import pytest
from playwright.sync_api import expect

from mesh import calls, key_of
from steps import button, enter, sign_in

KEYS = {"alice": {}, "bob": {}, "auditor": {"scopes": ["inspect"]}, "operator": {"scopes": ["inspect", "admin"]}}
SCOPES = ["session", "principal", "tenant"]
MARKUP = "<img src=x onerror=window.hit=1>" + "unbroken" * 20


@pytest.fixture(autouse=True)
def _served(mesh):
    script = {
        "scribe": [calls(f"remember_{scope}", text=f"{MARKUP} {scope}") for scope in SCOPES] + [{"text": "Noted"}],
        "hoarder": [
            {"calls": [{"tool": "remember_principal", "args": {"text": f"Note {n}"}} for n in range(101)]},
            {"text": "Noted"},
        ],
    }
    memory = {scope: {"scope": scope} for scope in SCOPES}
    mesh.serve(script, {name: {"memory": memory} for name in script}, auth=mesh.auth(KEYS))


def delete(note):
    button(note, "Delete").click()
    button(note, "Delete the note").click()


def test_a_principal_reads_and_deletes_its_own_notes_on_a_phone(page, mesh):
    for principal in ("bob", "alice"):
        mesh.acting_as(principal).run("scribe", sessionId="s")
    page.set_viewport_size({"width": 360, "height": 740})
    enter(page, mesh, "memory", "alice")
    notes = page.locator(".note")
    expect(notes.locator(".prose")).to_have_text([f"{MARKUP} session", f"{MARKUP} principal"])
    expect(notes.first).to_contain_text("For alice in session s")
    assert page.locator("main img").count() == 0
    assert page.locator("main").evaluate("(main) => main.scrollWidth <= main.clientWidth")

    button(notes.first, "Delete").click()
    button(page, "Keep it").click()
    delete(notes.last)
    expect(notes).to_have_count(1)
    assert [note["slot"] for note in mesh.call("MemoryService/ListMemories")["memories"]] == ["session"]
    delete(notes)
    expect(page.get_by_text("No notes")).to_be_visible()


def test_inspect_reads_every_note_and_admin_deletes_them(page, mesh):
    mesh.acting_as("alice").run("scribe", sessionId="s")
    enter(page, mesh, "memory", "auditor")
    expect(page.locator(".note")).to_have_count(3)
    expect(button(page, "Delete")).to_have_count(0)
    button(page, "Sign out").click()
    sign_in(page, key_of("operator"))
    for audience, left in (("For the whole tenant", 2), ("For alice in session", 1)):
        delete(page.locator(".note", has_text=audience))
        expect(page.locator(".note")).to_have_count(left)
    page.reload()
    expect(page.locator(".note")).to_have_count(1)


def test_more_notes_are_read_on_request(page, mesh):
    mesh.acting_as("alice").run("hoarder")
    enter(page, mesh, "memory", "alice")
    expect(page.locator(".note")).to_have_count(100)
    button(page, "Show more").click()
    expect(page.locator(".note")).to_have_count(101)
    expect(button(page, "Show more")).to_have_count(0)
