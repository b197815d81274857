from datetime import datetime, timedelta

from playwright.sync_api import expect

from mesh import REFUND, calls
from steps import button, enter


def test_runs_are_filtered_by_finish_reason_metadata_and_time(page, mesh):
    script = {"echo": [{"text": "{input}"}], "clerk": [calls("refund", amount=49)]}
    mesh.serve(script, {"clerk": {"tools": ["refund"]}}, tools={"refund": REFUND})
    gold = mesh.run("echo", metadata={"plan": "a=b"})
    cancelled = mesh.run("clerk", metadata={"plan": "free"})
    mesh.call("RunService/CancelRun", runId=cancelled["id"])
    # Far from UTC, so that a time which is not converted selects other runs.
    page.context.new_cdp_session(page).send("Emulation.setTimezoneOverride", {"timezoneId": "Asia/Tokyo"})
    in_tokyo = datetime.fromisoformat(gold["createdAt"]) + timedelta(hours=9)
    earlier, later = (f"{in_tokyo + timedelta(hours=hours):%Y-%m-%dT%H:%M}" for hours in (-1, 1))
    page.goto(mesh.at("runs"))
    ids = page.locator("a.run-row code")

    page.get_by_label("Finish reason").select_option("Cancelled")
    expect(ids).to_have_text([cancelled["id"]])
    page.get_by_label("Finish reason").select_option("All reasons")
    page.get_by_label("Metadata").fill("plan")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("as KEY=VALUE")
    page.get_by_label("Metadata").fill("plan=a=b")
    page.keyboard.press("Enter")
    expect(ids).to_have_text([gold["id"]])
    for field, excluding, including in (("Since", later, earlier), ("Until", earlier, later)):
        page.get_by_label(field).fill(excluding)
        expect(ids).to_have_count(0)
        page.get_by_label(field).fill(including)
        expect(ids).to_have_text([gold["id"]])

    page.reload()
    expect(ids).to_have_text([gold["id"]])
    expect(page.get_by_label("Until")).to_have_value(later)


def test_a_fork_leads_to_the_session_that_it_copied(page, mesh):
    keys = {"runner": {"scopes": ["run"]}, "auditor": {"scopes": ["inspect"]}}
    mesh.serve({"echo": [{"text": "{input}"}]}, auth=mesh.auth(keys))
    original = mesh.acting_as("runner").run("echo", "Hello", sessionId="first")
    mesh.call("SessionService/ForkSession", sessionId="first", newSessionId="copy")
    (fork,) = mesh.call("RunService/ListRuns", sessionId="copy")["runs"]
    enter(page, mesh, "chat/echo/copy", "runner")
    expect(page.locator(".turn footer")).to_contain_text("Done")
    page.get_by_role("link", name="first").click()
    expect(page.locator(".bubble")).to_have_text(["Hello"])

    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    enter(page, mesh, f"runs/{fork['id']}", "auditor")
    expect(page.locator(".page-header")).to_contain_text("Fork of session first")
    page.get_by_role("link", name="first").click()
    expect(page.locator("a.run-row code")).to_have_text([original["id"]])
