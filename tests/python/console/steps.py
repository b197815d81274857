"""What several tests do in the browser."""

from playwright.sync_api import expect

from mesh import key_of


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def enter(page, mesh, route, principal):
    page.goto(mesh.at(route))
    sign_in(page, key_of(principal))


def say(page, text):
    box = page.get_by_label("Message", exact=True)
    box.fill(text)
    box.press("Enter")
    expect(box).to_have_value("")


def row(page, text):
    return page.get_by_role("treeitem").filter(has=page.locator(".title", has_text=text))


def total(page, name):
    return page.locator(".totals div", has_text=name).get_by_role("definition")


def tab_to(page, target):
    for _ in range(30):
        page.keyboard.press("Tab")
        if target.evaluate("(element) => element === document.activeElement"):
            return
    raise AssertionError(f"Tab never reaches {target}")
