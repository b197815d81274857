import re

import pytest
from playwright.sync_api import expect

from mesh import REFUND, calls, tasks
from steps import button, enter, row, say, total

REFUSED = (400, "The model is unwell")


def heading(page):
    return page.get_by_role("heading", level=1)


def serve_writer(mesh, model, **config):
    model.refusal = REFUSED
    model.may_finish.set()
    mesh.serve({}, {"writer": {"model": "slow/model"}}, **model.config, **config)


def test_a_failed_run_is_retried_and_the_retry_links_to_it(page, mesh, model):
    serve_writer(mesh, model)
    failed = mesh.run("writer", "the logs")["id"]
    model.refusal = None
    page.goto(mesh.at(f"runs/{failed}"))
    button(page, "Retry").click()
    expect(heading(page)).to_contain_text("Done")
    retry = page.url
    expect(page.locator(".speech")).to_contain_text("Looking at the logs, all fine.")
    expect(page.locator(".run-input")).to_contain_text("the logs")
    expect(button(page, "Retry")).to_be_hidden()

    page.get_by_role("link", name=failed).click()
    expect(heading(page)).to_contain_text("Failed")
    button(page, "Retry").click()
    expect(page).to_have_url(retry)


def test_a_run_that_reached_its_budget_is_retried(page, mesh, model):
    writer = {"model": "slow/model", "limits": {"max_duration": "1s"}}
    mesh.serve({}, {"writer": writer}, **model.config)
    spent = mesh.run("writer")["id"]
    page.goto(mesh.at(f"runs/{spent}"))
    expect(heading(page)).to_contain_text("Over budget")
    button(page, "Retry").click()
    expect(page.get_by_text(f"Retry of {spent}")).to_be_visible()


def test_a_refusal_is_shown(page, mesh, model):
    serve_writer(mesh, model)
    failed = mesh.run("writer", sessionId="talk")["id"]
    mesh.run("writer", sessionId="talk")
    page.goto(mesh.at(f"runs/{failed}"))
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("no longer the last")
    expect(page).to_have_url(re.compile(failed))


@pytest.mark.parametrize(
    ("principal", "scopes", "is_offered"),
    [("owner", ["run"], True), ("support", ["run", "inspect"], False), ("keeper", ["inspect", "admin"], True)],
)
def test_only_the_owner_and_an_administrator_are_offered_a_retry(page, mesh, model, principal, scopes, is_offered):
    serve_writer(mesh, model, auth=mesh.auth({"owner": {"scopes": ["run"]}, principal: {"scopes": scopes}}))
    failed = mesh.acting_as("owner").run("writer")["id"]
    enter(page, mesh, f"runs/{failed}", principal)
    expect(heading(page)).to_contain_text("Failed")
    expect(button(page, "Retry")).to_be_visible(visible=is_offered)
    if is_offered:
        button(page, "Retry").click()
        expect(page.locator(".page-header")).to_contain_text(f"by ownerRetry of {failed}")


def test_a_chat_retries_its_last_turn_without_repeating_the_message(page, mesh, model):
    serve_writer(mesh, model)
    page.goto(mesh.at("chat/writer"))
    for message in ("one", "two"):
        say(page, message)
        expect(page.locator(".turn", has=page.get_by_text(message, exact=True))).to_contain_text("Failed")
    model.refusal = None
    button(page.locator(".turn").last, "Retry").click()
    expect(page.get_by_label("Message")).to_be_focused()
    for _ in ("live", "reloaded"):
        expect(page.locator(".turn footer")).to_contain_text(["Failed", "Failed", "Done"])
        expect(page.locator(".turn").last).to_contain_text(re.compile("Retry of run_.*all fine"))
        expect(page.locator(".bubble")).to_have_text(["one", "two"])
        expect(button(page, "Retry")).to_have_count(0)
        page.reload()


def test_a_retry_draws_the_step_and_the_tasks_that_it_takes_over(page, mesh, model):
    script = {
        "lead": [
            tasks("scout", ["behind"], background=True),
            tasks("clerk", ["ahead"]),
            calls("refund", amount=2),
            {"text": "Over."},
        ],
        "clerk": [calls("refund", amount=1), {"text": "Refunded."}],
    }
    agents = {
        "lead": {
            "subagents": ["scout", "clerk"],
            "tools": ["refund"],
            "subagent_options": {"await_background_on_finish": True},
        },
        "clerk": {"tools": ["refund"]},
        "scout": {"model": "slow/model"},
    }
    mesh.serve(script, agents, tools={"refund": REFUND}, **model.config)
    page.goto(mesh.at(f"runs/{mesh.run('lead')['id']}"))
    expect(row(page, "ahead")).to_contain_text("Waiting for a person")
    expect(button(page, "Retry")).to_be_hidden()
    button(page, "Cancel run").click()
    button(page, "Stop every task").click()
    button(page, "Retry").click()

    expect(page.get_by_text("Retry of")).to_be_visible()
    expect(row(page, "lead")).to_contain_text("Waiting for 2 sub-agents")
    button(page, "Approve").click()
    expect(row(page, "ahead")).to_contain_text("Refunded.")
    expect(row(page, "amount: 2")).to_contain_text("Waiting for approval")
    # The earlier run has reported the reopened steps, which leaves nothing unknown.
    expect(total(page, "Tokens")).to_have_text(re.compile(r"\d"))
    row(page, "behind").click()
    expect(page.get_by_role("region", name="Details")).to_contain_text("An earlier run started this task")

    model.may_finish.set()
    expect(row(page, "behind")).to_contain_text("all fine.")
    button(page, "Approve").click()
    expect(heading(page)).to_contain_text("Done")
    expect(total(page, "Tasks")).to_have_text("2 of 2")
    expect(total(page, "Tokens")).to_have_text("1,200")
    expect(page.get_by_role("treeitem")).to_have_count(5)
