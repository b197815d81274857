"""The official A2A SDK as a client of Retinue, over each binding."""

import grpc
import pytest
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_artifact_text, get_message_text, new_data_message, new_text_message
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    Role,
    SendMessageRequest,
    SubscribeToTaskRequest,
    TaskNotFoundError,
    TaskState,
)

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["JSONRPC", "HTTP+JSON", "GRPC"])
async def connect(request, retinue):
    url, clients = retinue.start(), []

    async def connect(agent, **options):
        bindings, channel = [request.param], grpc.aio.insecure_channel
        config = ClientConfig(supported_protocol_bindings=bindings, grpc_channel_factory=channel, **options)
        clients.append(await create_client(f"{url}/agents/{agent}", config))
        return clients[-1]

    yield connect
    for client in clients:
        await client.close()


def say(text, **ids):
    return SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER, **ids))


async def task_of(responses):
    return [response async for response in responses][-1].task


async def test_send_get_and_list(connect):
    client = await connect("echo", streaming=False)
    first = await task_of(client.send_message(say("one")))
    second = await task_of(client.send_message(say("two", context_id=first.context_id)))
    assert (second.status.state, get_artifact_text(second.artifacts[0])) == (
        TaskState.TASK_STATE_COMPLETED,
        "You said two",
    )
    assert await client.get_task(GetTaskRequest(id=first.id)) == first
    with_history = await client.get_task(GetTaskRequest(id=second.id, history_length=5))
    assert [get_message_text(message) for message in with_history.history] == ["two", "You said two"]
    page = await client.list_tasks(ListTasksRequest(context_id=first.context_id, page_size=1))
    rest = await client.list_tasks(ListTasksRequest(context_id=first.context_id, page_token=page.next_page_token))
    assert ([task.id for task in [*page.tasks, *rest.tasks]], page.total_size) == ([second.id, first.id], 2)
    with pytest.raises(TaskNotFoundError):
        await client.get_task(GetTaskRequest(id="run_0"))


async def test_a_stream_builds_the_answer(connect):
    responses = [response async for response in (await connect("echo")).send_message(say("a few more words"))]
    chunks = [response.artifact_update for response in responses if response.HasField("artifact_update")]
    assert responses[0].HasField("task")
    assert "".join(get_artifact_text(chunk.artifact) for chunk in chunks[:-1]) == "You said a few more words"
    assert (chunks[-1].append, chunks[-1].last_chunk) == (False, True)
    assert responses[-1].status_update.status.state == TaskState.TASK_STATE_COMPLETED


async def test_a_subscriber_sees_a_cancellation(connect):
    task = await task_of((await connect("slow", streaming=False, polling=True)).send_message(say("go")))
    client = await connect("slow")
    updates = client.subscribe(SubscribeToTaskRequest(id=task.id))
    assert (await anext(updates)).task.status.state == TaskState.TASK_STATE_WORKING
    assert (await client.cancel_task(CancelTaskRequest(id=task.id))).status.state == TaskState.TASK_STATE_CANCELED
    assert [update async for update in updates][-1].status_update.status.state == TaskState.TASK_STATE_CANCELED


async def test_a_question_is_answered_with_text(connect):
    client = await connect("asker", streaming=False)
    asked = await task_of(client.send_message(say("go")))
    assert asked.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
    assert "Which colour?" in get_message_text(asked.status.message)
    done = await task_of(client.send_message(say("blue", task_id=asked.id)))
    assert get_artifact_text(done.artifacts[0]) == '{"answer":"blue"}'


async def test_only_data_approves_a_call(connect):
    client = await connect("payer", streaming=False)
    paused = await task_of(client.send_message(say("go")))
    still = await task_of(client.send_message(say("yes, approved", task_id=paused.id)))
    assert (paused.status.state, still.status) == (TaskState.TASK_STATE_AUTH_REQUIRED, paused.status)
    decision = {"approvalId": paused.status.message.message_id, "approved": True}
    approval = new_data_message(decision, role=Role.ROLE_USER, task_id=paused.id)
    done = await task_of(client.send_message(SendMessageRequest(message=approval)))
    assert get_artifact_text(done.artifacts[0]) == '{"amount":5}'


async def test_a_stream_stays_open_for_a_reviewer(connect, retinue):
    states = []
    async for response in (await connect("payer")).send_message(say("go")):
        states.append(response.status_update.status.state)
        if states[-1] == TaskState.TASK_STATE_AUTH_REQUIRED:
            approval_id = response.status_update.status.message.message_id
            await retinue.rpc("ApprovalService/DecideApproval", approvalId=approval_id, approved=True)
    assert (states.count(TaskState.TASK_STATE_AUTH_REQUIRED), states[-1]) == (1, TaskState.TASK_STATE_COMPLETED)
