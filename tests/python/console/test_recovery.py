from playwright.sync_api import expect

from steps import button, say


def test_a_chat_resumes_after_its_last_event_when_the_gateway_restarts(page, mesh):
    mesh.serve_clerk()
    page.goto(mesh.at("chat/clerk"))
    say(page, "Refund me")
    expect(button(page, "Approve")).to_be_visible()
    mesh.kill()
    expect(page.get_by_text("Reconnecting")).to_be_visible()
    with page.expect_request("**/WatchRun") as resumed:
        mesh.start()
    assert resumed.value.post_data_json["afterEvent"] > 0
    expect(page.get_by_text("Reconnecting")).to_be_hidden()
    button(page, "Approve").click()
    expect(page.locator(".speech")).to_contain_text("Outcome")
    expect(page.locator(".call")).to_have_count(1)


def test_a_reply_cut_off_by_a_restart_is_not_shown_twice(page, mesh, model):
    mesh.serve({}, {"writer": {"model": "slow/model"}}, **model.config)
    page.goto(mesh.at("chat/writer"))
    say(page, "السجل")
    expect(page.locator(".speech .prose")).to_have_text("Looking at السجل")
    mesh.kill()
    model.may_finish.set()
    mesh.start()
    expect(page.locator(".turn footer")).to_contain_text("Done")
    expect(page.locator(".speech .prose:visible")).to_have_text(["Looking at السجل, all fine."])


def test_the_inbox_catches_up_on_what_happened_while_it_was_cut_off(page, mesh):
    mesh.serve_clerk()
    first = mesh.run("clerk")
    page.goto(mesh.at("approvals"))
    link = page.locator(".approval").get_by_role("link")
    expect(link).to_have_attribute("href", f"#/runs/{first['id']}")
    page.route("**/WatchApprovals", lambda route: route.abort())
    mesh.kill()
    mesh.start()
    mesh.call("RunService/CancelRun", runId=first["id"])
    second = mesh.run("clerk")
    page.unroute("**/WatchApprovals")
    expect(link).to_have_attribute("href", f"#/runs/{second['id']}")


def test_a_start_whose_reply_is_lost_makes_one_run(page, mesh):
    def lose_reply(route):
        mesh.call("RunService/StartRun", **route.request.post_data_json)
        route.abort()

    mesh.serve({"echo": [{"text": "You said: {input}"}]})
    page.route("**/StreamRun", lose_reply, times=1)
    page.goto(mesh.at("chat/echo"))
    say(page, "once")
    expect(page.locator(".speech .prose")).to_have_text("You said: once")
    assert len(mesh.call("RunService/ListRuns")["runs"]) == 1


def test_a_hidden_tab_lets_go_of_its_stream_and_catches_up(page, mesh):
    # A headless browser hides no tab, so this says what a browser would.
    set_hidden = """(value) => {
        Object.defineProperty(document, 'hidden', { value, configurable: true });
        document.dispatchEvent(new Event('visibilitychange'));
    }"""
    mesh.serve_clerk()
    run = mesh.run("clerk")
    page.goto(mesh.at(f"runs/{run['id']}"))
    expect(button(page, "Approve")).to_be_visible()
    with page.expect_event("requestfailed", lambda request: request.url.endswith("WatchRun")):
        page.evaluate(set_hidden, True)
    mesh.call("RunService/CancelRun", runId=run["id"])
    page.evaluate(set_hidden, False)
    expect(page.get_by_role("heading", level=1)).to_contain_text("Cancelled")


def test_leaving_a_run_frees_its_connection(page, mesh):
    mesh.serve_clerk()
    # More paused runs than a browser has connections.
    for amount in range(8):
        page.goto(mesh.at(f"runs/{mesh.run('clerk', f'Refund {amount}')['id']}"))
        expect(page.get_by_text(f"Refund {amount}")).to_be_visible()
