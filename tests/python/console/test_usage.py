import re
from datetime import UTC, datetime

from playwright.sync_api import expect

from mesh import HOSTILE
from steps import enter, say, tab_to, total


def expect_table(page, *rows):
    expect(page.locator("tbody :is(th, td)")).to_have_text([cell for row in rows for cell in row])


def test_usage_is_split_and_what_is_unknown_is_never_zero(page, mesh, model):
    model.may_finish.set()
    agents = {"priced": {"model": "slow/model"}, "unpriced": {"model": "slow/other"}}
    mesh.serve({}, agents, auth=mesh.auth({"alice": {}}), **model.config)
    enter(page, mesh, "usage", "alice")
    expect(page.get_by_text("No usage")).to_be_visible()
    expect(page.get_by_role("combobox", name="By").get_by_role("option", name="Tenant")).to_have_count(0)

    mesh.acting_as("alice").run("unpriced")
    page.reload()
    expect(page.get_by_role("listbox", name="Tokens by day")).to_be_visible()
    expect(total(page, "Cost")).to_have_text("unknown")

    for message in ("Go", "unmetered"):
        mesh.run("priced", message, user=HOSTILE)
    page.get_by_role("combobox", name="By").select_option("User")
    page.reload()
    expect_table(page, [HOSTILE, "≥$0.0120", "≥1,200", "2"], ["(no user)", "unknown", "1,200", "1"])
    expect(page.get_by_text("The cost of 2 of 3 model calls is unknown")).to_be_visible()
    assert page.locator("main :is(img, script)").count() == 0

    days = page.get_by_role("listbox", name="Cost by day").get_by_role("option")
    expect(days).to_have_count(30)
    tab_to(page, days.and_(page.get_by_role("option", selected=True)))
    expect(page.locator(":focus")).to_have_accessible_name(re.compile(r"≥\$0\.0120|unknown"))
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    expect(days.nth(1)).to_be_focused()
    expect(page.locator(".readout")).to_contain_text("no usage")


def test_endless_users_are_cut_short_and_still_add_up(page, mesh):
    surveys = []

    def answer(route):
        request = route.request.post_data_json
        if request["groupBy"] == ["USAGE_DIMENSION_USER"]:
            surveys.append((request["order"], request.get("pageToken")))
            rows = [{"user": f"u1-{n}", "totals": {"inputTokens": str(n)}} for n in range(5, -1, -1)]
            whole = {"inputTokens": "5000000000", "modelCalls": "900"}
            route.fulfill(json={"rows": rows, "total": whole, "nextPageToken": "more"})
        else:
            user = request.get("user")
            totals = {"inputTokens": user[-1] if user else "5000000000", "modelCalls": "1" if user else "900"}
            route.fulfill(json={"rows": [{"user": user, "day": request["lastDay"], "totals": totals}]})

    mesh.serve({"echo": [{"text": "Hello"}]})
    page.clock.set_fixed_time(datetime(2027, 3, 4, tzinfo=UTC))
    page.route("**/GetUsage", answer)
    failure = {"message": "the sums failed", "details": [{"reason": "INTERNAL"}]}
    page.route("**/GetUsage", lambda route: route.fulfill(status=500, json=failure), times=1)
    page.goto(mesh.at("usage?by=user"))
    expect(page.get_by_role("alert")).to_contain_text("the sums failed")

    page.get_by_role("combobox", name="Span").select_option("This month")
    largest = [[f"u1-{n}", "$0.00", str(n), "1"] for n in range(5, 0, -1)]
    expect_table(page, *largest, ["Other users", "$0.00", "4,999,999,985", "895"])
    expect(total(page, "Tokens")).to_have_text("5,000,000,000")
    assert surveys == [("USAGE_ORDER_COST", None)]
    expect(page.get_by_role("listbox").get_by_role("option")).to_have_count(4)


def test_a_chat_says_which_spending_cap_refused_a_message(page, mesh, model):
    model.may_finish.set()
    caps = {"trial": {"for": "tenant", "per": "month", "max_tokens": 1000}}
    mesh.serve({}, {"writer": {"model": "slow/model"}}, spending_caps=caps, **model.config)
    page.goto(mesh.at("chat/writer"))
    say(page, "this")
    expect(page.locator(".turn footer")).to_contain_text("1,200 tokens")
    box = page.get_by_label("Message", exact=True)
    box.fill("that")
    box.press("Enter")
    expect(page.locator(".composer .problem")).to_have_text(re.compile("^The message was not sent: .* cap `trial`"))
    expect(box).to_have_value("that")
