import asyncio
import json
import re
import threading
from dataclasses import dataclass
from datetime import date

import pytest

from retinue import Context, RunState
from support import PATIENCE, RESULTS, call

EVERY_TOOL = {"lead": {"tools": ["ops/*"]}}


@dataclass
class Stay:
    start: date
    nights: int


def test_arguments_arrive_as_their_types_and_results_leave_as_json(ext, launch):
    @ext.tool
    def extend(stay: Stay, by: int = 2):
        return Stay(stay.start.replace(day=9), stay.nights + by)

    @ext.tool
    async def greet(name: str):
        return f"Hello, {name}"

    calls = call("extend", stay={"start": "2030-01-02", "nights": 1})["calls"] + call("greet", name="wörld")["calls"]
    run = launch({"lead": [{"calls": calls}, RESULTS]}, EVERY_TOOL).run("lead", "Go.")
    assert run.text == '{"start":"2030-01-09","nights":3}\n\nHello, wörld'


def test_an_exception_is_an_error_result(ext, launch):
    @ext.tool
    def fail():
        raise LookupError("no such order")

    run = launch({"lead": [call("fail"), RESULTS]}, EVERY_TOOL).run("lead", "Go.", include_messages=True)
    assert run.messages[2].is_error
    assert "LookupError: no such order" in run.text


def test_plan_mode_runs_only_tools_that_are_marked_read_only(ext, launch):
    ran = []

    @ext.tool(read_only=True)
    def look():
        ran.append("look")

    @ext.tool(idempotent=True)
    def touch():
        ran.append("touch")

    client = launch({"lead": [call("look"), call("touch"), RESULTS]}, EVERY_TOOL)
    assert (client.run("lead", "Go.", permission_mode="plan").state, ran) == (RunState.RUN_STATE_DONE, ["look"])


def test_the_context_says_who_calls_and_from_where(mesh, ext, launch, monkeypatch):
    seen = []

    @ext.tool
    def note(where: Context):
        seen.append((where, where.time_remaining()))

    mesh.env["KEY"] = "key"
    monkeypatch.setenv("RETINUE_API_KEY", "key")
    client = launch(
        {
            "lead": [call("note"), call("task", agent="aide", description="d", prompt="p"), RESULTS],
            "aide": [call("note"), RESULTS],
        },
        {"lead": {"tools": ["ops/note"], "subagents": ["aide"]}, "aide": {"tools": ["ops/note"]}},
        auth={"api_keys": {"app": {"key_env": "KEY", "tenant": "shop", "roles": ["sre"]}}},
    )
    run = client.run("lead", "Go.", session_id="s", metadata={"plan": "pro"})
    (lead, remaining), (aide, _) = seen
    assert (aide.run_id, aide.session_id, aide.metadata) == (run.id, "s", {"plan": "pro"})
    assert (aide.principal, aide.tenant, aide.roles) == ("app", "shop", ("sre",))
    assert (lead.agent, lead.subagent, aide.agent, aide.subagent.depth) == ("lead", None, "aide", 1)
    assert "" != lead.idempotency_key != aide.idempotency_key
    assert re.fullmatch(rf"00-{run.trace_id}-[0-9a-f]{{16}}-0[01]", aide.traceparent)
    assert remaining is not None
    assert not lead.cancelled.is_set()


@pytest.mark.parametrize("tool", ["in_a_thread", "on_the_loop"])
def test_cancelling_the_run_reaches_the_function(ext, launch, tool):
    began, stopped = threading.Event(), threading.Event()

    @ext.tool
    def in_a_thread(context):
        began.set()
        if context.cancelled.wait(PATIENCE):
            stopped.set()

    @ext.tool
    async def on_the_loop():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    client = launch({"lead": [call(tool), RESULTS]}, EVERY_TOOL, ops={"timeout": "10m"})
    run = client.start("lead", "Go.")
    assert began.wait(PATIENCE)
    client.cancel(run.id)
    assert stopped.wait(PATIENCE)


def test_an_idempotent_call_comes_again_under_its_key_after_a_crash(mesh, ext, launch):
    keys, began = [], threading.Event()

    @ext.tool(idempotent=True)
    def charge(context):
        keys.append(context.idempotency_key)
        if len(keys) == 1:
            began.set()
            context.cancelled.wait(PATIENCE)
        return {"attempts": len(keys)}

    client = launch({"lead": [call("charge"), RESULTS]}, EVERY_TOOL)
    run = client.start("lead", "Go.")
    assert began.wait(PATIENCE)
    mesh.restart()
    assert json.loads(client.wait(run.id).text) == {"attempts": 2}
    assert keys[0] == keys[1]


def test_the_mesh_bears_the_token(mesh, ext, launch):
    @ext.tool
    def ping():
        return "pong"

    mesh.env["OPS_TOKEN"] = "secret"
    client = launch({"lead": [call("ping"), RESULTS]}, EVERY_TOOL, ops={"token_env": "OPS_TOKEN"}, token="secret")
    assert client.run("lead", "Go.").text == "pong"
