"""The official MCP client runs agents, over HTTP and over stdio."""

import asyncio
import re

import pytest
from mcp import Client, StdioServerParameters

from conftest import BINARY

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[("http", "auto"), ("http", "legacy"), ("stdio", "auto"), ("stdio", "legacy")], ids=str)
def connect(request, retinue):
    (transport, mode), url = request.param, retinue.start()
    stdio = StdioServerParameters(command=BINARY, args=["mcp", "--server", url])
    return lambda: Client(stdio if transport == "stdio" else f"{url}/mcp", mode=mode)


def run_id(result):
    return re.search(r"run_\w{32}", result.content[0].text)[0]


def approval_id(result):
    return re.search(r"apr_\w+", result.content[0].text)[0]


async def test_an_agent_is_a_tool_with_progress(connect):
    reports = []

    async def progress(number, total, message):
        reports.append(message)

    async with connect() as client:
        tools = {tool.name: tool.description for tool in (await client.list_tools()).tools}
        assert tools["echo"] == "About echo"
        assert (await client.call_tool("echo", {"prompt": "hello"})).content[0].text == "You said hello"
        assert (await client.call_tool("echo", {"promt": "hello"})).is_error
        paused = await client.call_tool("asker", {"prompt": "go"}, progress_callback=progress)
        answer = {"run_id": run_id(paused), "question_id": approval_id(paused), "answer": "blue"}
        done = await client.call_tool("retinue_continue", answer)
        assert done.content[0].text == '{"answer":"blue"}'
    assert any("calls ask_question" in report for report in reports)


async def test_the_caller_cannot_approve_its_own_call(connect, retinue):
    async with connect() as client:
        paused = await client.call_tool("payer", {"prompt": "go"})
        run = run_id(paused)
        for attempt in [{"question_id": approval_id(paused), "answer": "yes"}, {"approved": True}]:
            assert (await client.call_tool("retinue_continue", {"run_id": run, **attempt})).is_error
        (approval,) = (await retinue.rpc("ApprovalService/ListApprovals"))["approvals"]
        await retinue.rpc("ApprovalService/DecideApproval", approvalId=approval["id"], approved=True)
        assert (await client.call_tool("retinue_continue", {"run_id": run})).content[0].text == '{"amount":5}'


@pytest.mark.parametrize("tool", ["slow", "retinue_continue"])
async def test_a_cancelled_call_cancels_its_run(connect, retinue, tool):
    async def until_listed(state):
        while not (runs := (await retinue.rpc("RunService/ListRuns", state=state)).get("runs")):
            await asyncio.sleep(0.02)
        return runs[0]

    async with connect() as client:
        arguments, at_work = {"prompt": "go"}, asyncio.Event()
        if tool == "retinue_continue":
            paused = await client.call_tool("slow_after_asking", arguments)
            arguments = {"run_id": run_id(paused), "question_id": approval_id(paused), "answer": "blue"}

        async def progress(number, total, message):
            at_work.set()

        call = asyncio.create_task(client.call_tool(tool, arguments, progress_callback=progress))
        await asyncio.wait_for(at_work.wait(), 20)
        call.cancel()
        assert (await asyncio.wait_for(until_listed("RUN_STATE_DONE"), 20))["finishReason"] == "FINISH_REASON_ABORTED"


async def test_stdio_needs_no_server(retinue):
    retinue.write()
    async with Client(StdioServerParameters(command=BINARY, args=["mcp"], cwd=retinue.folder)) as client:
        assert (await client.call_tool("echo", {"prompt": "hello", "session": "s"})).content[0].text == "You said hello"
