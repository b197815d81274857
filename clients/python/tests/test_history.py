"""What a start can bring besides its message: earlier messages, and the caller's tools."""

import base64
from datetime import UTC, datetime

import pytest

from retinue import ApprovalKind, CallerTool, Client, Message, RetinueError, Role, ToolCall
from support import ECHO, RESULTS, call

THEN = datetime(2020, 1, 2, 3, 4, tzinfo=UTC)


def test_a_history_is_messages_or_dicts(mesh, connect, tmp_path):
    client = connect(mesh.serve({"lead": [ECHO]}))
    (tmp_path / "a.txt").write_text("a")
    files = [tmp_path / "a.txt", ("b.txt", b"b"), {"name": "c.txt", "data": base64.b64encode(b"c").decode()}]
    history = [
        {"role": "user", "content": "Where is it?", "created_at": THEN, "files": files},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "name": "find", "arguments": {"n": 1}}]},
        {"role": "ROLE_TOOL", "toolCallId": "c", "content": "Shipped."},
        Message(role=Role.ROLE_ASSISTANT, content="On its way."),
    ]
    run = client.run("lead", "Thanks.", session_id="s", history=history)
    stored = client.messages("s", page_size=4)
    assert [message.content for message in stored] == ["Where is it?", "", "Shipped.", "On its way."] + ["Thanks."] * 2
    assert [message.run_id for message in stored] == [""] * 4 + [run.id] * 2
    assert stored[0].created_at.ToDatetime(UTC) == THEN
    assert [client.download(file).data for file in stored[0].files] == [b"a", b"b", b"c"]
    assert list(stored[1].tool_calls) == [ToolCall(id="c", name="find", arguments_json='{"n":1}')]
    assert history[0]["files"] is files

    copied = client.run("lead", "Again.", history=stored, include_messages=True)
    assert [message.content for message in copied.messages[:6]] == [message.content for message in stored]


def test_a_bad_history_is_refused_with_its_place(mesh, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    refusals = [
        ("Hello.", ValueError, "or a dict"),
        ({"role": "system", "content": "Be brief."}, ValueError, "user, assistant, tool, note"),
        ({"role": "user", "text": "Hello."}, ValueError, '"text"'),
        ({"role": "user", "content": [{"type": "text"}]}, ValueError, "must be text"),
        ({"role": "user", "files": [str(tmp_path / "private.txt")]}, ValueError, "must be a `Path`"),
        ({"role": "tool", "tool_call_id": "c", "content": "Shipped."}, RetinueError, "unanswered call"),
    ]
    with Client(mesh.serve({"lead": [ECHO]})) as client:
        for message, error, text in refusals:
            with pytest.raises(error, match=rf"history\[1\].*{text}"):
                client.run("lead", "Go.", history=[{"role": "user", "content": "Hello."}, message])


def test_the_callers_tools_pause_for_their_results(mesh, connect):
    script = {"lead": [call("locate", near=1), call("locate", near="home"), call("beep"), RESULTS], "plain": [ECHO]}
    client = connect(mesh.serve(script, {"lead": {"caller_tools": True}}))
    schema = {"type": "object", "properties": {"near": {"type": "string"}}}
    tools = [{"name": "locate", "description": "Finds a shop.", "input_schema": schema}, CallerTool(name="beep")]
    run, asked = client.run("lead", "Go.", caller_tools=tools), []
    while run.pending_approvals:
        (approval,) = run.pending_approvals
        asked.append((approval.kind, approval.arguments_json))
        client.supply_result(approval.id, f"{approval.tool_name} done")
        run = client.wait(run.id)
    assert asked == [(ApprovalKind.APPROVAL_KIND_CALLER, arguments) for arguments in ('{"near":"home"}', "{}")]
    assert run.text == "beep done"

    with pytest.raises(RetinueError, match="caller_tools"):
        client.run("plain", "Go.", caller_tools=tools)
    with pytest.raises(ValueError, match="parameters"):
        client.run("lead", "Go.", caller_tools=[{"name": "locate", "parameters": schema}])
