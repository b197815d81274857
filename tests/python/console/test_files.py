import base64
import hashlib
from pathlib import Path

from playwright.sync_api import expect

from mesh import HOSTILE, REFUND, calls
from steps import button, enter, row, say

PDF = b"%PDF-1.4\n\xff\x00 an invoice"
PAGE = b"<!doctype html><script>opener.hit = window.hit = 1</script>"
MIB = 2**20
# Notes the type of each blob that gets an address.
NOTE_BLOBS = """
    const create = URL.createObjectURL;
    URL.createObjectURL = (blob) => ((window.blobTypes ??= []).push(blob.type), create(blob));
"""


def attach(page, files):
    """The browser is told that each is a PNG, which the gateway would refuse if the console passed that on."""
    chosen = [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    page.get_by_label("Attach files").set_input_files(chosen)


def download(page, scope, name):
    with page.expect_download() as started:
        button(scope, f"Download {name}").click()
    return started.value.suggested_filename, Path(started.value.path()).read_bytes()


def test_a_message_keeps_its_files_and_a_page_among_them_is_only_saved(page, mesh):
    mesh.serve({"reader": [{"text": "Read"}]}, auth=mesh.auth({"runner": {"scopes": ["run"]}}))
    page.add_init_script(NOTE_BLOBS)
    enter(page, mesh, "chat/reader", "runner")
    attach(page, {HOSTILE: PDF, "mistake.txt": b"No", "page.html": PAGE, "a\u202efdp.bat": b"rem"})
    button(page, "Remove mistake.txt").click()
    button(page, "Send").click()
    names = [HOSTILE, "page.html", "a\ufffdfdp.bat"]
    expect(page.locator(".turn button.chip .file-name")).to_have_text(names)
    expect(page.locator(".composer .chip")).to_have_count(0)

    page.reload()
    expect(page.locator(".turn .file-name")).to_have_text(names)
    assert download(page, page, HOSTILE)[1] == PDF
    assert download(page, page, "page.html") == ("page.html", PAGE)
    assert page.evaluate("window.blobTypes") == ["application/octet-stream"] * 2
    assert page.evaluate("window.hit") is None
    assert page.context.pages == [page]


def test_files_past_the_limits_are_left_out_and_a_refused_message_is_kept(page, mesh, tmp_path):
    mesh.serve({"reader": [{"text": "Read"}]})
    page.goto(mesh.at("chat/reader"))
    problem = page.locator(".composer").get_by_role("alert")
    chips = page.locator(".composer .chip")
    sizes = {"empty": 0, "huge": 32 * MIB + 1, "full": 32 * MIB, "extra": 1}
    for name, size in sizes.items():
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)
    page.get_by_label("Attach files").set_input_files([tmp_path / name for name in sizes])
    expect(problem).to_contain_text("“empty” was not attached: a file may not be empty")
    expect(problem).to_contain_text("“huge” was not attached: a file may have 32 MiB at most")
    expect(problem).to_contain_text("files may have 32 MiB together")
    button(page, "Remove full").click()
    attach(page, {"old.zip": b"PK\x03\x04\x00\xff"} | {f"{number}.txt": b"Text" for number in range(21)})
    expect(problem).to_have_text("“19.txt” and 1 more were not attached: a message may have 20 files at most.")

    page.get_by_label("Message").fill("Read these")
    button(page, "Send").click()
    expect(problem).to_contain_text('"old.zip" is of no kind')
    expect(page.get_by_label("Message")).to_have_value("Read these")
    expect(chips).to_have_count(20)
    button(page, "Remove old.zip").click()
    button(page, "Send").click()
    expect(page.locator(".turn button.chip")).to_have_count(19)


def test_a_result_and_the_answer_that_names_it_show_their_file(page, mesh):
    (mesh.folder / "scan.pdf").write_bytes(PDF)
    scan = {"description": "Scans", "command": ["cat", str(mesh.folder / "scan.pdf")]}
    name = f"file-{hashlib.sha256(PDF).hexdigest()[:8]}.pdf"
    script = {"clerk": [calls("scan"), {"text": f"Here is {name}"}]}
    mesh.serve(script, {"clerk": {"tools": ["scan"]}}, tools={"scan": scan})
    page.goto(mesh.at("chat/clerk"))
    say(page, "Scan it")
    of_result, of_answer = page.locator(".calls .chips"), page.locator(".transcript + .chips")
    expect(of_answer).to_contain_text(name)

    page.reload()
    assert download(page, of_result, name) == download(page, of_answer, name) == (name, PDF)
    page.get_by_role("link", name="Open run").click()
    row(page, "scan").click()
    expect(page.get_by_role("heading", name="Result", exact=True)).to_be_visible()
    assert download(page, page.get_by_role("region", name="Details"), name) == (name, PDF)


def test_a_run_lists_its_workspace_in_pages_as_it_changes(page, mesh):
    odd = "a #1/<b>%2e?.html"
    writes = [{"tool": "write_file", "args": {"path": f"notes/{number:02}", "content": "Note"}} for number in range(50)]
    script = [calls("refund", amount=1), {"calls": writes}, calls("refund", amount=2)]
    script += [calls("write_file", path=odd, content=PAGE.decode()), {"text": "Written"}]
    mesh.serve({"clerk": script}, {"clerk": {"tools": ["refund"], "workspace": True}}, tools={"refund": REFUND})
    files = page.get_by_role("region", name="Files")
    paths = files.get_by_role("group", name="Workspace").locator(".file-name")
    run = mesh.run("clerk")
    with page.expect_request_finished(lambda request: request.url.endswith("ListFiles")):
        page.goto(mesh.at(f"runs/{run['id']}"))
    expect(files).to_be_hidden()

    button(page, "Approve").click()
    expect(paths).to_have_count(50)
    button(page, "Approve").click()
    button(page, "Show more files").click()
    expect(paths).to_have_text([odd, *(write["args"]["path"] for write in writes)])
    expect(button(page, "Show more files")).to_be_hidden()
    assert download(page, files, odd)[1] == PAGE


def test_a_reviewer_gets_the_attachments_but_not_the_workspace(page, mesh):
    keys = {"runner": {"scopes": ["run"]}, "reviewer": {"scopes": ["approve"]}}
    script = {"clerk": [calls("write_file", path="plan.txt", content="Plan"), calls("refund", amount=49)]}
    agents = {"clerk": {"tools": ["refund"], "workspace": True}}
    mesh.serve(script, agents, tools={"refund": REFUND}, auth=mesh.auth(keys))
    mesh.acting_as("runner").run("clerk", files=[{"name": "invoice.pdf", "data": base64.b64encode(PDF).decode()}])
    enter(page, mesh, "approvals", "reviewer")
    page.get_by_role("link", name="Open run").click()
    files = page.get_by_role("region", name="Files")
    expect(files.locator(".file-name")).to_have_text(["invoice.pdf"])
    for scope in (page.locator(".run-input"), files):
        assert download(page, scope, "invoice.pdf") == ("invoice.pdf", PDF)
