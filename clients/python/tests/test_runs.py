import base64
import pickle

import pytest

from retinue import FinishReason, Image, RetinueError, Role, RunState
from retinue.client.connection import endpoint
from support import ECHO, RESULTS, call

SLOW = {"when": "slow", "text": "late", "delay": "10m"}
PIXEL = base64.b64decode("R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw==")


def test_a_run_returns_its_answer_and_keeps_its_labels(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO]}))
    run = client.run("lead", "héllo", metadata={"plan": "pro"})
    assert (run.state, run.text, dict(run.metadata)) == (RunState.RUN_STATE_DONE, "héllo", {"plan": "pro"})
    assert client.get(run.id).text == "héllo"


def test_a_session_carries_the_conversation(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO]}))
    client.run("lead", "one", session_id="s")
    run = client.run("lead", "two", session_id="s", include_messages=True)
    assert [message.content for message in run.messages if message.role == Role.ROLE_USER] == ["one", "two"]


def test_only_the_same_request_id_gives_the_same_run(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO]}))
    assert client.run("lead", "hi", request_id="r").id == client.start("lead", "hi", request_id="r").id
    assert client.run("lead", "hi").id != client.run("lead", "hi").id


def test_a_request_id_is_refused_for_another_request(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO]}))
    client.run("lead", "hi", request_id="r")
    with pytest.raises(RetinueError, match="REQUEST_ID_REUSED"):
        client.run("lead", "bye", request_id="r")


def test_a_started_run_can_be_awaited(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO | {"delay": "300ms"}]}))
    assert client.wait(client.start("lead", "hi").id).text == "hi"


def test_a_busy_session_refuses_queues_or_is_interrupted(mesh, connect):
    client = connect(mesh.serve({"lead": [SLOW, ECHO]}))
    first = client.start("lead", "slow", session_id="s")
    with pytest.raises(RetinueError, match=r"^SESSION_BUSY: "):
        client.run("lead", "hi", session_id="s")
    assert client.start("lead", "hi", session_id="s", if_busy="queue").state == RunState.RUN_STATE_QUEUED
    assert client.run("lead", "now", session_id="s", if_busy="interrupt").text == "now"
    assert client.get(first.id).finish_reason == FinishReason.FINISH_REASON_ABORTED


def test_cancelling_ends_a_run(mesh, connect):
    client = connect(mesh.serve({"lead": [SLOW]}))
    run = client.cancel(client.start("lead", "slow").id)
    assert client.wait(run.id).finish_reason == FinishReason.FINISH_REASON_ABORTED


def test_a_failed_run_is_returned_and_a_failed_call_is_raised(mesh, connect):
    client = connect(mesh.serve({"lead": [SLOW]}))
    assert client.run("lead", "unscripted").error.code == "PROVIDER_FAILED"
    with pytest.raises(RetinueError) as raised:
        client.run("nobody", "hi")
    assert pickle.loads(pickle.dumps(raised.value)).code == "AGENT_NOT_FOUND"
    assert "nobody" in raised.value.message


def test_an_answer_may_pass_the_usual_limit_of_grpc(mesh, connect):
    client = connect(mesh.serve({"lead": [{"text": "{input}" * 5}]}))
    assert len(client.run("lead", "x" * 1_000_000).text) == 5_000_000


def test_images_go_with_the_message(mesh, connect, tmp_path):
    client = connect(mesh.serve({"lead": [ECHO]}))
    (tmp_path / "pixel.GIF").write_bytes(PIXEL)
    inline, url = Image(data=PIXEL, media_type="image/gif"), "https://example.invalid/a.png"
    run = client.run("lead", "Look.", images=[tmp_path / "pixel.GIF", inline, url], include_messages=True)
    assert list(run.messages[0].images) == [inline, inline, Image(url=url)]


@pytest.mark.parametrize("mode", ["plan", "dont_ask"])
def test_a_permission_mode_refuses_a_call_without_pausing(mesh, connect, mode):
    tools = {"deploy": {"command": ["echo", "deployed"], "needs_approval": "always"}}
    client = connect(mesh.serve({"lead": [call("deploy"), RESULTS]}, {"lead": {"tools": ["deploy"]}}, tools=tools))
    run = client.run("lead", "Go.", permission_mode=mode, include_messages=True)
    assert run.state == RunState.RUN_STATE_DONE
    assert [message.is_error for message in run.messages if message.role == Role.ROLE_TOOL] == [True]


def test_the_key_is_the_argument_or_else_the_variable(mesh, connect, monkeypatch):
    mesh.env["KEY"] = "right"
    url = mesh.serve({"lead": [ECHO]}, auth={"api_keys": {"app": {"key_env": "KEY"}}})
    with pytest.raises(RetinueError, match="UNAUTHENTICATED"):
        connect(url).run("lead", "hi")
    monkeypatch.setenv("RETINUE_API_KEY", "right")
    assert list(connect(url).stream("lead", "hi"))[-1].run_done.text == "hi"
    with pytest.raises(RetinueError, match="UNAUTHENTICATED"):
        connect(url, api_key="wrong").run("lead", "hi")


def test_an_https_address_never_falls_back_to_plain_text(mesh, connect):
    url = mesh.serve({"lead": [ECHO]})
    with pytest.raises(RetinueError, match="UNAVAILABLE"):
        connect(url.replace("http:", "https:"), retry_for=0).run("lead", "hi")


def test_a_wrong_option_is_refused_before_anything_is_sent(mesh, connect, tmp_path):
    client = connect(mesh.serve({"lead": [ECHO]}))
    with pytest.raises(TypeError, match="session"):
        client.run("lead", "hi", session="s")
    with pytest.raises(ValueError, match="PLANNING"):
        client.run("lead", "hi", permission_mode="planning")
    with pytest.raises(ValueError, match=r"notes\.txt"):
        client.run("lead", "hi", images=[tmp_path / "notes.txt"])


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("mesh:1", ("mesh:1", False)),
        ("mesh", ("mesh:7700", False)),
        ("http://[::1]:2/", ("[::1]:2", False)),
        ("http://mesh", ("mesh:80", False)),
        ("https://mesh", ("mesh:443", True)),
    ],
)
def test_an_address_is_a_host_or_a_url(address, expected):
    assert endpoint(address) == expected


@pytest.mark.parametrize("address", ["", "ftp://mesh", "http://mesh/v1", "http://user:secret@mesh"])
def test_other_addresses_are_refused(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        endpoint(address)
