import re

from playwright.sync_api import expect

from mesh import HOSTILE, calls, tasks
from steps import button, row, say, total

TIME = r"\d+:\d\d"


def serve(mesh, model, script, agents, patience="30m", **config):
    model.refusal = (503, HOSTILE)
    model.may_finish.set()
    model.config["providers"]["slow"] |= {"max_retries": 0, "patience": patience}
    mesh.serve(script, agents, **model.config, **config)


def test_many_waits_share_one_notice_and_leave_a_trace(page, mesh, model):
    # More than `Run.waits` lists.
    script = {"lead": [tasks("scout", [f"Part {n}." for n in range(120)]), {"text": "Over."}]}
    serve(mesh, model, script, {"lead": {"subagents": ["scout"]}, "scout": {"model": "slow/model"}})
    page.goto(mesh.at(f"runs/{mesh.start_run('lead')['id']}"))
    notice = page.locator(".outage")
    expect(notice).to_contain_text(["120 agents are waiting for the model slow/model"])
    expect(notice).to_contain_text(re.compile(f"Away since .*{TIME}.*The first gives up at .*{TIME}.*in 29 min"))
    expect(notice).to_contain_text(HOSTILE)
    scout = row(page, "Part 0.")
    expect(scout).to_contain_text(re.compile(f"Waiting for the model slow/model since .*{TIME}.*gives up at"))
    scout.click()
    details = page.get_by_role("region", name="Details")
    expect(details.locator(".outage")).to_contain_text("scout is waiting for the model slow/model")
    expect(details.locator(".outage")).to_contain_text(HOSTILE)
    assert page.locator("main :is(img, script, [href^=javascript])").count() == 0

    model.refusal = None
    expect(total(page, "Tasks")).to_have_text("120 of 120")
    expect(notice).to_have_count(0)
    expect(scout.get_by_title("for the model slow/model")).to_be_visible()
    expect(details.locator(".notice", has_text="until it answered")).to_contain_text(HOSTILE)
    assert page.locator("main :is(img, script, [href^=javascript])").count() == 0


def test_a_chat_shows_a_wait_until_it_is_stopped(page, mesh, model):
    serve(mesh, model, {}, {"writer": {"model": "slow/model"}})
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(mesh.at("chat/writer"))
    say(page, "this")
    expect(page.locator(".outage")).to_contain_text("writer is waiting for the model slow/model")
    # Its clock goes on with no event.
    expect(page.locator(".outage")).to_contain_text(re.compile(r"\(([2-9]|\d\d) s\)"))
    assert page.locator(".chat-scroller").evaluate("(element) => element.scrollWidth <= element.clientWidth")
    button(page, "Stop").click()
    expect(page.get_by_text("without an answer")).to_be_visible()
    expect(page.locator(".outage")).to_have_count(0)


def test_a_wait_that_outlasts_its_patience_fails_the_run(page, mesh, model):
    serve(mesh, model, {}, {"writer": {"model": "slow/model"}}, patience="2s")
    page.goto(mesh.at(f"runs/{mesh.start_run('writer')['id']}"))
    expect(page.get_by_role("heading", level=1)).to_contain_text("Failed")
    expect(page.get_by_text("for the model slow/model, without an answer")).to_be_visible()
    expect(page.locator(".outage")).to_have_count(0)


def test_each_tool_that_is_away_has_a_notice_and_marks_its_calls(page, mesh, model):
    names = ["stock", "price", "weight", "colour"]
    tool = {"description": "Looks it up", "http": {"url": model.url}, "read_only": True}
    script = {"clerk": [{"calls": [call for name in names for call in calls(name)["calls"]]}]}
    serve(mesh, model, script, {"clerk": {"tools": names}}, tools=dict.fromkeys(names, tool))
    page.goto(mesh.at(f"runs/{mesh.start_run('clerk')['id']}"))
    for name in names:
        expect(row(page, name)).to_contain_text(f"Waiting for the tool {name} since")
        expect(page.locator(".call", has_text=name)).to_contain_text(f"Waiting for the tool {name} since")
    notices = page.locator(".page > .outages")
    expect(notices.locator(".outage")).to_have_count(3)
    button(notices, "Show more (1 away)").click()
    expect(notices.locator(".outage")).to_have_count(4)
