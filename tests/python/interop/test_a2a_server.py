"""The official A2A SDK as a server that Retinue calls, over each binding."""

import asyncio
import socket

import grpc
import pytest
import uvicorn
from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler, GrpcHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, a2a_pb2_grpc
from starlette.applications import Starlette

pytestmark = pytest.mark.anyio


class Partner(AgentExecutor):
    def __init__(self):
        self.heard, self.contexts = [], set()
        self.working, self.release, self.cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def execute(self, context, event_queue):
        said = context.get_user_input()
        self.heard.append(said)
        self.contexts.add(context.context_id)
        if said == "quick":
            return await event_queue.enqueue_event(new_text_message("At once.", context_id=context.context_id))
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        ends = {"ask": task.requires_input, "authorize": task.requires_auth, "fail": task.failed}
        if said in ends:
            return await ends[said](task.new_agent_message([new_text_part(f"About to {said}.")]))
        await task.start_work()
        if said == "hold":
            self.working.set()
            await self.release.wait()
        await task.add_artifact([new_text_part("Heard ")], artifact_id="a")
        await task.add_artifact([new_text_part(said)], artifact_id="a", append=True, last_chunk=True)
        return await task.complete()

    async def cancel(self, context, event_queue):
        self.cancelled.set()
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


@pytest.fixture(params=[("JSONRPC", True), ("JSONRPC", False), ("HTTP+JSON", True), ("GRPC", True)], ids=str)
async def partner(request, retinue):
    (binding, streaming), partner = request.param, Partner()
    listener, grpc_server = socket.create_server(("127.0.0.1", 0)), grpc.aio.server()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    urls = {
        "JSONRPC": f"{url}/rpc",
        "HTTP+JSON": url,
        "GRPC": f"127.0.0.1:{grpc_server.add_insecure_port('127.0.0.1:0')}",
    }
    interface = AgentInterface(url=urls[binding], protocol_binding=binding, protocol_version="1.0")
    card = AgentCard(
        name="partner", supported_interfaces=[interface], capabilities=AgentCapabilities(streaming=streaming)
    )
    handler = DefaultRequestHandler(partner, InMemoryTaskStore(), card)
    routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc"), *create_rest_routes(handler)]
    a2a_pb2_grpc.add_A2AServiceServicer_to_server(GrpcHandler(handler), grpc_server)
    await grpc_server.start()
    http = uvicorn.Server(uvicorn.Config(Starlette(routes=routes), log_level="critical", timeout_graceful_shutdown=1))
    serving = asyncio.create_task(http.serve([listener]))
    retinue.agents["far"] = {"description": "Far", "remote": {"protocol": "a2a", "url": url}}
    yield partner
    retinue.kill()
    http.should_exit = True
    await asyncio.gather(serving, grpc_server.stop(0))


def lead(retinue, *prompts):
    """A lead that gives one task these prompts in turn, and answers with the last result."""
    arguments = [{"agent": "far", "description": "d", "prompt": prompt, "taskId": "task_1"} for prompt in prompts]
    del arguments[0]["taskId"]
    steps = [{"calls": [{"tool": "task", "args": args}]} for args in arguments]
    retinue.agent("lead", [*steps, {"text": "{results}"}], subagents=["far"])
    retinue.start()


async def run(retinue):
    """With the same request id, this waits for the same run."""
    return (await retinue.rpc("RunService/Run", agent="lead", input="go", requestId="r"))["run"]


async def test_a_resumed_task_keeps_its_context(retinue, partner):
    lead(retinue, "quick", "fail", "more")
    text = (await run(retinue))["text"]
    (context,) = partner.contexts
    assert text == f"Heard more\n\n[remote sub-agent 'far': session '{context}', finish reason 'stop', taskId 'task_1']"


async def test_a_failed_task_is_a_coded_error(retinue, partner):
    lead(retinue, "fail")
    text = (await run(retinue))["text"]
    assert "REMOTE_REQUEST_FAILED" in text
    assert "About to fail." in text


@pytest.mark.parametrize(
    ("prompt", "kind", "decision", "heard"),
    [("ask", "QUESTION", {"answer": "blue"}, "blue"), ("authorize", "TOOL", {"approved": True}, "Approved.")],
)
async def test_an_interruption_is_a_local_approval(retinue, partner, prompt, kind, decision, heard):
    lead(retinue, prompt)
    (approval,) = (await run(retinue))["pendingApprovals"]
    assert (approval["kind"], approval["subagentPath"]) == (f"APPROVAL_KIND_{kind}", ["far"])
    assert f"About to {prompt}." in approval["argumentsJson"]
    await retinue.rpc("ApprovalService/DecideApproval", approvalId=approval["id"], **decision)
    assert (await run(retinue))["text"].startswith(f"Heard {heard}\n")


async def held_run(retinue, partner):
    lead(retinue, "hold")
    started = await retinue.rpc("RunService/StartRun", agent="lead", input="go", requestId="r")
    await asyncio.wait_for(partner.working.wait(), 60)
    # The remote task's id is stored once its context's is in the database.
    while not any(
        next(iter(partner.contexts)).encode() in file.read_bytes() for file in retinue.folder.glob(".retinue/*")
    ):
        await asyncio.sleep(0.02)
    return started["run"]["id"]


async def test_after_a_crash_the_task_is_found_and_not_sent_again(retinue, partner):
    await held_run(retinue, partner)
    retinue.kill()
    retinue.start()
    partner.release.set()
    assert ((await run(retinue))["text"].splitlines()[0], partner.heard) == ("Heard hold", ["hold"])


async def test_a_cancellation_reaches_the_task(retinue, partner):
    await retinue.rpc("RunService/CancelRun", runId=await held_run(retinue, partner))
    assert await asyncio.wait_for(partner.cancelled.wait(), 60)
