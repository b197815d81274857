import json
import threading
from datetime import date, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from retinue import RetinueError
from support import ECHO


class MeteredModel(BaseHTTPRequestHandler):
    """Reports tokens, which a script does not."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        choice = {"index": 0, "delta": {"content": "hi"}, "finish_reason": "stop"}
        chunk = {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())


@pytest.fixture
def metered():
    with HTTPServer(("127.0.0.1", 0), MeteredModel) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield {"api": "openai-chat", "base_url": f"http://127.0.0.1:{server.server_port}/v1"}
        server.shutdown()


def test_usage_has_the_rows_of_every_page_and_their_total(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO], "other": [ECHO]}))
    for agent, user in [("lead", "a"), ("lead", "b"), ("other", "a")]:
        client.run(agent, "hi", user=user)

    usage = client.usage(group_by=["user", "agent"], page_size=1)
    assert [(row.user, row.agent) for row in usage.rows] == [("a", "lead"), ("a", "other"), ("b", "lead")]
    assert (usage.total.model_calls, usage.next_page_token) == (3, "")

    (row,) = client.usage(group_by="day", user="a", agent="lead").rows
    day, one = date.fromisoformat(row.day), timedelta(days=1)
    assert client.usage(first_day=day, last_day=day, user="a", agent="lead").total.model_calls == 1
    assert client.usage(last_day=day - one).total.model_calls == 0
    assert client.usage(first_day=day + 2 * one).total.model_calls == 0
    with pytest.raises(TypeError, match="not this datetime"):
        client.usage(first_day=datetime.now())
    with pytest.raises(ValueError, match="WEEK"):
        client.usage(group_by="week")


def test_a_spending_cap_is_raised_at_once(mesh, connect, metered, caplog):
    caps = {"tiny": {"for": "tenant", "per": "month", "max_tokens": 1}}
    agents = {"lead": {"model": "metered/any"}}
    client = connect(mesh.serve({"lead": [ECHO]}, agents, providers={"metered": metered}, spending_caps=caps))
    client.run("lead", "hi")
    assert client.usage().total.input_tokens == 7
    with pytest.raises(RetinueError, match=r"^SPENDING_CAP_REACHED"):
        client.run("lead", "hi")
    assert "trying again" not in caplog.text


def test_usage_can_put_the_largest_group_first(mesh, connect, metered):
    agents = {"lead": {"model": "metered/any"}}
    client = connect(mesh.serve({"lead": [ECHO]}, agents, providers={"metered": metered}))
    for user in ["a", "b", "b"]:
        client.run("lead", "hi", user=user)
    assert [row.user for row in client.usage(group_by="user").rows] == ["a", "b"]
    assert [row.user for row in client.usage(group_by="user", order="tokens").rows] == ["b", "a"]
