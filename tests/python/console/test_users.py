from playwright.sync_api import expect

from mesh import HOSTILE
from steps import say


def test_a_chat_names_its_user_and_a_reviewer_sees_them(page, mesh):
    mesh.serve_clerk()
    page.goto(mesh.at("chat/clerk"))
    page.get_by_text("Run options").click()
    page.get_by_label("User").fill(HOSTILE)
    page.get_by_label("Request id").fill("first")
    page.get_by_label("Metadata").fill("plan")
    page.get_by_label("Message").fill("Refund me")
    page.get_by_label("Message").press("Enter")
    expect(page.get_by_text("as KEY=VALUE")).to_be_visible()

    page.get_by_label("Metadata").fill("plan = gold\nlink=a=b")
    page.reload()
    say(page, "Refund me")
    expect(page.get_by_text(f"For {HOSTILE}")).to_be_visible()
    expect(page.get_by_label("Request id")).to_have_value("")
    (run,) = mesh.call("RunService/ListRuns", requestId="first")["runs"]
    assert (run["user"], run["metadata"]) == (HOSTILE, {"plan": "gold", "link": "a=b"})
    assert page.evaluate("window.hit") is None


def test_a_run_leads_to_the_other_runs_of_its_user(page, mesh):
    mesh.serve({"echo": [{"text": "{input}"}]})
    runs = [mesh.run("echo", user=user, metadata={"plan": "gold"}) for user in ("a&b?c", "bob", "a&b?c")]
    page.goto(mesh.at(f"runs/{runs[0]['id']}"))
    expect(page.get_by_text("plan=gold")).to_be_visible()
    page.get_by_role("link", name="a&b?c").click()
    expect(page.locator("a.run-row")).to_have_count(2)
    page.get_by_label("User").fill("bob")
    page.keyboard.press("Enter")
    expect(page.locator("a.run-row")).to_have_count(1)
