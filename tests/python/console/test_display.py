from playwright.sync_api import expect

from mesh import HOSTILE, REFUND, calls, tasks
from steps import button, row, say

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)


def test_hostile_text_stays_text_in_every_view(page, mesh):
    def expect_inert(*places):
        for place in places:
            expect(page.locator(place).first).to_contain_text(HOSTILE)
        assert page.locator("main :is(img, script, [href^=javascript])").count() == 0
        assert page.evaluate("window.hit") is None

    script = {
        "lead": [tasks("clerk", [HOSTILE]), calls("ask_question", question=HOSTILE, options=[HOSTILE, "No"])],
        "clerk": [calls("refund", amount=1, **{HOSTILE: HOSTILE}), {"text": "{results}"}],
    }
    script["lead"].append({"text": HOSTILE})
    agents = {"lead": {"subagents": ["clerk"], "ask_question": True, "description": HOSTILE}}
    mesh.serve(script, agents | {"clerk": {"tools": ["refund"]}}, tools={"refund": REFUND})
    assert page.goto(mesh.at("chat/lead")).headers["content-security-policy"] == POLICY
    expect_inert(".empty")
    say(page, HOSTILE)
    expect_inert(".bubble", ".call", ".approval .arguments")
    button(page, "Approve").click()
    expect_inert(".question", ".option")
    page.get_by_role("link", name="Approvals").click()
    expect_inert(".narrow .question")
    button(page, HOSTILE).click()
    page.locator("a.list-row").first.click()
    expect_inert(".run-input", ".panel .speech")
    row(page, "refund").click()
    expect_inert(".tree", ".panel .output")
    page.get_by_role("link", name="Agents").click()
    expect_inert(".agent[aria-label=lead]")


def test_each_message_takes_the_direction_of_its_language(page, mesh):
    mesh.serve({"echo": [{"text": "{input}"}]})
    page.goto(mesh.at("chat/echo"))
    say(page, "لماذا الدفع بطيء؟")
    say(page, "Why?")
    expect(page.locator(".prose:dir(rtl)")).to_have_text(["لماذا الدفع بطيء؟"] * 2)
    expect(page.locator(".prose:dir(ltr)")).to_have_text(["Why?"] * 2)


def test_the_agents_are_drawn_apart_with_every_edge_of_their_cycles(page, mesh):
    agents = {
        "triage": {"handoffs": ["billing"]},
        "billing": {"handoffs": ["triage"], "subagents": ["auditor"]},
        "auditor": {"subagents": ["auditor", "triage"]},
        "loner": {},
    }
    mesh.serve({name: [{"text": "Hello"}] for name in agents}, agents)
    page.goto(mesh.at("agents"))
    expect(page.locator(".edge")).to_have_count(5)
    assert set(page.locator(".edge").all_text_contents()) == {
        "triage hands off to billing",
        "billing hands off to triage",
        "billing delegates to auditor",
        "auditor delegates to auditor",
        "auditor delegates to triage",
    }
    assert len({button(page, name).get_attribute("transform") for name in agents}) == len(agents)
    button(page, "billing").press("Enter")
    expect(page.get_by_role("article", name="billing")).to_be_focused()


def test_every_view_fits_a_phone(page, mesh):
    mesh.serve_clerk()
    mesh.call("RunService/CancelRun", runId=mesh.run("clerk")["id"])
    run = mesh.run("clerk", "unbroken" * 40, sessionId="phone")
    page.set_viewport_size({"width": 360, "height": 740})
    views = {
        "runs": "a.run-row:last-child",
        f"runs/{run['id']}": ".run-input .prose",
        "approvals": ".narrow .approval",
        "chat/clerk/phone": ".bubble .prose",
        "agents": ".node",
        "approvals/settled": ".settled",
        "usage?span=90d": ".usage-table",
    }
    for route, content in views.items():
        page.goto(mesh.at(route))
        expect(page.locator(content)).to_be_visible()
        too_wide = "(elements) => elements.filter((element) => element.scrollWidth > element.clientWidth).length"
        assert page.locator("html, main, .chat-scroller").evaluate_all(too_wide) == 0, route
