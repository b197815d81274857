import math
import pickle
import time

import grpc
import pytest

from relay import Relay
from retinue import Client, RetinueError, RunState, WaitTimeoutError
from support import ECHO, kind, refuse, stand_in

SLOW = {"when": "slow", "text": "late", "delay": "10m"}


def test_a_timeout_names_the_run_which_goes_on(mesh, connect):
    client = connect(mesh.serve({"lead": [SLOW, ECHO]}))
    run_id = client.start("lead", "slow", request_id="r").id
    for wait in (
        lambda: client.run("lead", "slow", request_id="r", timeout=0.5),
        lambda: list(client.stream("lead", "slow", request_id="r", timeout=0.5)),
        lambda: client.wait(run_id, timeout=0.05),
        lambda: list(client.watch(run_id, timeout=0.05)),
    ):
        with pytest.raises(WaitTimeoutError, match=f"^DEADLINE_EXCEEDED: .*run {run_id} goes on") as raised:
            wait()
        assert pickle.loads(pickle.dumps(raised.value)).run_id == run_id
    assert client.get(run_id).state == RunState.RUN_STATE_RUNNING
    assert client.run("lead", "hi", timeout=math.inf, include_messages=True).messages[-1].content == "hi"


def test_a_timeout_ends_the_wait_for_an_outage(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO]}), retry_for=600)
    mesh.process.kill()
    with pytest.raises(WaitTimeoutError, match="request_id='r'") as raised:
        client.run("lead", "hi", request_id="r", timeout=0.1)
    assert raised.value.run_id == ""


def test_a_stream_that_has_ended_does_not_time_out(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO]}))
    events = client.watch(client.run("lead", "hi").id, timeout=0.5)
    next(event for event in events if kind(event) == "run_done")
    time.sleep(0.55)
    assert list(events) == []


def test_the_call_timeout_ends_a_silent_call_but_not_a_long_run(mesh, connect):
    with Relay(mesh.serve({"lead": [ECHO | {"delay": "300ms"}]})) as relay:
        client = connect(relay.url, call_timeout=0.1)
        run = client.run("lead", "hi")
        assert list(client.stream("lead", "hi"))[-1].run_done.text == run.text == "hi"
        relay.lose_answers()
        for silent in (
            lambda: client.get(run.id),
            lambda: client.wait(run.id, timeout=60),
            lambda: client.download("f"),
        ):
            with pytest.raises(RetinueError, match=r"^DEADLINE_EXCEEDED: .*`call_timeout` of 0\.1 s"):
                silent()


def test_a_timeout_that_the_server_notices_first_is_the_same_error(connect):
    def get_run(_request, context):
        time.sleep(max(context.time_remaining() - 0.03, 0))
        refuse(context, "DEADLINE_EXCEEDED", grpc.StatusCode.DEADLINE_EXCEEDED)

    with stand_in(GetRun=grpc.unary_unary_rpc_method_handler(get_run)) as address:
        with pytest.raises(WaitTimeoutError, match="run r goes on"):
            connect(address).wait("r", timeout=0.1)
        with pytest.raises(RetinueError, match=r"^DEADLINE_EXCEEDED: .*`call_timeout` of 0\.1 s"):
            connect(address, call_timeout=0.1).get("r")


@pytest.mark.parametrize("seconds", [0, -1, math.nan])
def test_a_timeout_must_be_positive(mesh, seconds):
    with pytest.raises(ValueError, match="`call_timeout`"):
        Client(mesh.url, call_timeout=seconds)
    with Client(mesh.url, retry_for=0) as client, pytest.raises(ValueError, match="`timeout`"):
        client.run("lead", "hi", timeout=seconds)
