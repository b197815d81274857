import re

from playwright.sync_api import expect

from mesh import REFUND, calls, tasks
from steps import button, row, say, tab_to, total


def serve_fan_out(mesh, model, prompts):
    script = {"lead": [tasks("scout", prompts), {"text": "Nothing is wrong."}]}
    mesh.serve(script, {"lead": {"subagents": ["scout"]}, "scout": {"model": "slow/model"}}, **model.config)


def test_a_fan_out_streams_in_parallel_and_adds_up_its_usage(page, mesh, model):
    serve_fan_out(mesh, model, ["web", "payments"])
    page.goto(mesh.at(f"runs/{mesh.start_run('lead', 'Why so slow?')['id']}"))
    expect(row(page, "lead")).to_contain_text("Waiting for 2 sub-agents")
    expect(page.get_by_text("Why so slow?")).to_be_visible()
    row(page, "payments").click()

    model.may_finish.set()
    expect(page.get_by_role("region", name="Details")).to_contain_text("Looking at payments, all fine.")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Done")
    expect(row(page, "web").locator(".spend span")).to_have_text(["1,200", "$0.0120"])
    expect(total(page, "Tokens")).to_have_text("2,400")
    expect(total(page, "Cost")).to_have_text("$0.0240")
    bars = [row(page, name).locator(".bar").first.bounding_box() for name in ("web", "payments")]
    assert max(bar["x"] for bar in bars) < min(bar["x"] + bar["width"] for bar in bars)


def test_a_branch_streams_its_text_into_its_row(page, mesh, model):
    script = {"lead": [calls("refund", amount=1), tasks("scout", ["web", "payments"])]}
    agents = {"lead": {"subagents": ["scout"], "tools": ["refund"]}, "scout": {"model": "slow/model"}}
    mesh.serve(script, agents, tools={"refund": REFUND}, **model.config)
    page.goto(mesh.at(f"runs/{mesh.run('lead')['id']}"))
    # Deltas are not replayed, so the approval holds the tasks back until the page is watching.
    button(page, "Approve").click()
    for name in ("web", "payments"):
        expect(row(page, name).locator(".activity")).to_have_text(f"Looking at {name}")


def test_the_total_includes_a_step_that_still_waits_for_its_calls(page, mesh, model):
    model.may_finish.set()
    mesh.serve({}, {"clerk": {"model": "slow/model", "tools": ["refund"]}}, tools={"refund": REFUND}, **model.config)
    page.goto(mesh.at(f"runs/{mesh.run('clerk', 'a refund')['id']}"))
    expect(row(page, "refund")).to_contain_text("Waiting for approval")
    expect(total(page, "Tokens")).to_have_text("1,200")
    expect(total(page, "Cost")).to_have_text("$0.0120")


def test_unreported_usage_is_unknown_and_not_zero(page, mesh, model):
    serve_fan_out(mesh, model, ["web", "unmetered"])
    model.may_finish.set()
    page.goto(mesh.at(f"runs/{mesh.run('lead')['id']}"))
    expect(row(page, "unmetered").locator(".spend span")).to_have_text(["unknown", "unknown"])
    expect(row(page, "web").locator(".spend span")).to_have_text(["1,200", "$0.0120"])
    expect(total(page, "Tokens")).to_have_text("unknown")
    page.get_by_role("link", name="Runs").click()
    expect(page.locator("a.run-row .figure").last).to_have_text("unknown")


def test_figures_that_include_an_estimate_are_marked(page, mesh, model):
    # With a budget, a call is stored before it is sent, so no cancel is too early to charge it.
    mesh.serve({}, {"writer": {"model": "slow/model", "limits": {"max_tokens": 100_000}}}, **model.config)
    page.goto(mesh.at("chat/writer"))
    say(page, "this")
    expect(page.locator(".speech .prose")).to_have_text("Looking at this")
    button(page, "Stop").click()
    expect(page.locator(".turn footer")).to_contain_text(re.compile(r"≈\d+ tokens · ≈"))

    page.get_by_role("link", name="Open run").click()
    expect(page.get_by_text("Includes an estimate for 1 model call")).to_be_visible()
    for figure in (total(page, "Tokens"), total(page, "Cost"), row(page, "writer").locator(".spend")):
        expect(figure).to_contain_text("≈")
    page.get_by_role("link", name="Runs").click()
    expect(page.locator("a.run-row").get_by_title("Includes an estimate")).to_contain_text(["≈", "≈"])


def test_each_branch_says_why_it_waits_until_the_run_is_cancelled(page, mesh):
    script = {
        "lead": [tasks("clerk", ["first", "second"], background=True), {"text": "Under way."}],
        "clerk": [calls("refund", amount=49)],
    }
    lead = {"subagents": ["clerk"], "subagent_options": {"max_concurrent": 1, "await_background_on_finish": True}}
    mesh.serve(script, {"lead": lead, "clerk": {"tools": ["refund"]}}, tools={"refund": REFUND})
    page.goto(mesh.at(f"runs/{mesh.run('lead')['id']}"))
    expect(row(page, "lead")).to_contain_text("Waiting for 2 sub-agents; 1 approval pending")
    expect(row(page, "first")).to_contain_text("Waiting for a person")
    expect(row(page, "refund")).to_contain_text("Waiting for approval")
    expect(row(page, "second")).to_contain_text("Waiting for a background slot")

    button(page, "Cancel run").click()
    button(page, "Stop every task").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Cancelled")
    expect(row(page, "second")).to_contain_text("Cancelled")
    expect(page.locator(".approval")).to_have_count(0)


def test_a_thousand_tasks_draw_only_the_rows_on_screen(page, mesh):
    script = {
        "lead": [calls("refund", amount=1), tasks("scout", [f"Part {n}." for n in range(1000)]), {"text": "Over."}],
        "scout": [calls("missing"), {"text": "Checked {input}"}],
    }
    mesh.serve(script, {"lead": {"subagents": ["scout"], "tools": ["refund"]}}, tools={"refund": REFUND})
    page.goto(mesh.at(f"runs/{mesh.run('lead')['id']}"))
    button(page, "Approve").click()
    expect(total(page, "Tasks")).to_have_text("1,000 of 1,000")
    assert page.locator("*").count() < 1000

    selected = page.get_by_role("treeitem", selected=True)
    tab_to(page, page.get_by_role("tree"))
    for key, shown in [
        ("End", "missing"),
        ("ArrowLeft", "Part 999."),
        ("PageUp", "Part 994."),
        ("ArrowLeft", "Part 994."),
        ("ArrowDown", "Part 995."),
        ("Home", "lead"),
    ]:
        page.keyboard.press(key)
        expect(selected.locator(".title")).to_contain_text(shown)
        expect(selected).to_be_in_viewport()
    page.keyboard.press("ArrowLeft")
    expect(page.get_by_role("treeitem")).to_have_count(1)


def test_runs_are_filtered_and_paged(page, mesh):
    script = {"echo": [{"text": "{input}"}], "clerk": [calls("refund", amount=49)]}
    mesh.serve(script, {"clerk": {"tools": ["refund"]}}, tools={"refund": REFUND})
    oldest, *_ = [mesh.run("echo") for _ in range(26)]
    paused = mesh.run("clerk")
    rows = page.locator("a.run-row")
    page.goto(mesh.at("runs"))
    page.get_by_label("State").select_option("Paused")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text(paused["id"])
    page.get_by_label("Agent").select_option("echo")
    expect(page.get_by_text("No runs match")).to_be_visible()
    page.get_by_label("State").select_option("All states")
    expect(rows).to_have_count(25)
    page.get_by_role("link", name="Older").click()
    page.reload()
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text(oldest["id"])


def test_an_unknown_run_says_so(page, mesh):
    mesh.serve_clerk()
    page.goto(mesh.at("runs/run_0"))
    expect(page.get_by_text("No such run")).to_be_visible()
