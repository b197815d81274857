import pytest

from retinue import Client, File, RetinueError, ToolResult
from support import ECHO, RESULTS, call, kind

PDF = b"%PDF-1.7\n%%EOF\n"
MIB = 1 << 20
EVERY_TOOL = {"lead": {"tools": ["ops/*"]}}


def pdf_of(size):
    """Its pieces differ, so a download that mixes them up is not equal to it."""
    return (PDF + bytes(range(251)) * (size // 251 + 1))[:size]


def described(files):
    return [(file.name, file.media_type) for file in files]


def test_files_go_with_a_message_and_come_back(mesh, connect, tmp_path):
    client = connect(mesh.serve({"lead": [ECHO]}))
    (tmp_path / "März.pdf").write_bytes(PDF)
    (tmp_path / "notes.txt").write_text("notes")
    given = [tmp_path / "März.pdf", str(tmp_path / "notes.txt"), ("a.txt", b"same"), File(name="b.txt", data=b"same")]
    run = client.run("lead", files=given, include_messages=True)
    files = run.messages[0].files
    assert described(files) == [("März.pdf", "application/pdf")] + [
        (name, "text/plain") for name in ("notes.txt", "a.txt", "b.txt")
    ]
    downloads = [client.download(file) for file in files]
    assert described(downloads) == described(files)
    assert [file.data for file in downloads] == [PDF, b"notes", b"same", b"same"]
    assert client.download(files[0].id, run_id=run.id).data == PDF

    again = list(client.stream("lead", "Again.", files=downloads[:1]))
    assert [file.id for file in client.files(again[0].run_id)] == [files[0].id]


def test_an_upload_can_be_used_or_given_up(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO]}))
    used, unused = client.upload(("a.pdf", PDF)), client.upload(("b.txt", b"b"), user="u")
    assert described(client.files(client.run("lead", files=[used]).id)) == [("a.pdf", "application/pdf")]
    client.delete_upload(used.id)
    client.delete_upload(unused, user="u")
    assert client.download(used).data == PDF
    with pytest.raises(RetinueError, match="FILE_NOT_FOUND"):
        client.download(unused)
    with pytest.raises(RetinueError, match="FILE_NOT_FOUND"):
        client.start("lead", files=[unused])


def test_the_largest_file_goes_both_ways(mesh, connect, tmp_path):
    client = connect(mesh.serve({"lead": [ECHO]}))
    data = pdf_of(32 * MIB)
    (tmp_path / "large.pdf").write_bytes(data)
    (file,) = client.files(client.run("lead", files=[tmp_path / "large.pdf"]).id)
    is_whole = client.download(file).data == data
    assert is_whole


def test_a_workspace_is_listed_and_read_by_path(mesh, connect):
    writes = [call("write_file", path="out/a.txt", content="á"), call("write_file", path="out/empty", content="")]
    client = connect(mesh.serve({"lead": [*writes, RESULTS]}, {"lead": {"workspace": True}}))
    run = client.run("lead", "Go.")
    files = client.files(run.id, page_size=1)
    assert {file.path: client.download(file, run_id=run.id).data for file in files} == {
        "out/a.txt": "á".encode(),
        "out/empty": b"",
    }
    assert client.download(run_id=run.id, path="out/a.txt").name == "a.txt"
    # As a message has it, once another version has taken its path.
    files[0].path = "out/empty"
    assert client.download(files[0], run_id=run.id).data == "á".encode()
    with pytest.raises(RetinueError, match="FILE_NOT_FOUND"):
        client.download(run_id=run.id, path="out/missing")
    with pytest.raises(RetinueError, match="INVALID_ARGUMENT"):
        client.download(path="out/a.txt")


def test_what_is_not_a_usable_file_is_refused(mesh, tmp_path):
    with (tmp_path / "video.mp4").open("wb") as video:
        video.truncate(1 << 30)
    refusals = [
        ("a.pdf", TypeError, "must be a list"),
        (("a.pdf", PDF), TypeError, "must be a list"),
        ([PDF], TypeError, "name and bytes, not this bytes"),
        ([("a.txt", "text")], TypeError, "name and bytes"),
        ([tmp_path / "missing.pdf"], FileNotFoundError, "missing.pdf"),
        ([tmp_path / "video.mp4"], RetinueError, "REQUEST_TOO_LARGE.*video.mp4"),
        ([("a.pdf", PDF.ljust(32 * MIB + 1))], RetinueError, "REQUEST_TOO_LARGE"),
        ([("empty.txt", b"")], RetinueError, "INVALID_ARGUMENT"),
        ([("a.zip", b"PK\3\4\0\0\xff")], RetinueError, "INVALID_ARGUMENT"),
        ([File(name="a.png", media_type="image/png", data=PDF)], RetinueError, "INVALID_ARGUMENT"),
    ]
    with Client(mesh.serve({"lead": [ECHO]})) as client:
        for files, error, text in refusals:
            with pytest.raises(error, match=text):
                client.run("lead", "Look.", files=files)
        assert list(client.runs()) == []


def test_a_tool_gives_files(ext, launch, tmp_path):
    (tmp_path / "invoice.pdf").write_bytes(PDF)

    @ext.tool
    def give(what: str):
        return {
            "one": File(name="one.txt", data=b"1"),
            "list": [File(name="two.txt", data=b"2"), File(name="three.txt", data=b"3")],
            "result": ToolResult({"total": 49}, [tmp_path / "invoice.pdf", ("four.txt", b"4")]),
            "path": tmp_path / "invoice.pdf",
            "missing": ToolResult("Here.", [tmp_path / "missing.pdf"]),
            "mixed": [File(name="one.txt", data=b"1"), str(tmp_path / "invoice.pdf")],
        }[what]

    calls = [call("give", what=what) for what in ("one", "list", "result", "path", "missing", "mixed")]
    client = launch({"lead": [*calls, {"text": "See invoice.pdf."}]}, EVERY_TOOL)
    run = client.run("lead", "Go.", include_messages=True)
    results = [message for message in run.messages if message.tool_call_id]
    names = [[file.name for file in message.files] for message in results]
    assert names == [["one.txt"], ["two.txt", "three.txt"], ["invoice.pdf", "four.txt"], [], [], []]
    assert [message.is_error for message in results] == [False, False, False, False, True, True]
    assert results[2].content == '{"total":49}'
    assert [client.download(file).data for file in run.files] == [PDF]


def test_a_tool_gives_the_largest_file(ext, launch):
    @ext.tool
    def scan():
        return File(name="scan.pdf", data=pdf_of(32 * MIB))

    events = launch({"lead": [call("scan"), RESULTS]}, EVERY_TOOL).stream("lead", "Go.")
    assert [file.size for event in events if kind(event) == "tool_done" for file in event.tool_done.files] == [32 * MIB]
