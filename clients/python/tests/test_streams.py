import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from relay import Relay
from retinue import Client, Event, RetinueError
from retinue.client.cursor import Cursor
from retinue.v1.run_service_pb2 import GetRunResponse
from support import ECHO, RESULTS, call, eventually, kind, refuse, stand_in

TEXT = " ".join(f"wörd{number}" for number in range(40))


def assert_whole(events, text):
    """Every stored event came once and in order, and the deltas add up to the answer."""
    assert [event.number for event in events if event.number] == list(range(1, events[-1].number + 1))
    shown = ""
    for event in events:
        if kind(event) in ("step_start", "provider_retry"):
            shown = ""
        elif kind(event) == "text_delta":
            assert event.text_delta.offset == len(shown.encode())
            shown += event.text_delta.text
    assert shown == events[-1].run_done.text == text


def test_a_stream_has_every_event_and_all_the_text(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO | {"delay": "200ms"}]}))
    assert_whole(list(client.stream("lead", TEXT)), TEXT)


def test_events_carry_the_message_and_what_a_pause_waits_for(mesh, connect):
    script = {"lead": [call("ask_question", question="Which?"), RESULTS]}
    client = connect(mesh.serve(script, {"lead": {"ask_question": True}}))
    inputs, pauses = [], []
    for event in client.stream("lead", TEXT):
        if kind(event) == "step_start":
            inputs.append(event.step_start.input)
        elif kind(event) == "run_paused":
            (approval,) = event.run_paused.pending_approvals
            pauses.append((approval.question.text, event.run_paused.more_pending))
            client.answer(approval.id, "blue")
    assert (inputs, pauses) == ([TEXT, ""], [("Which?", 0)])


def test_an_event_over_4_mib_comes_whole(mesh, connect):
    text = "x" * (5 << 20)
    client = connect(mesh.serve({"lead": [{"text": "{input}" * 10}]}))
    done = list(client.stream("lead", text[: len(text) // 10]))[-1]
    assert (done.cut, len(done.run_done.text)) == (False, len(text))


def test_watching_begins_after_the_given_event(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO]}))
    run = client.run("lead", "hi")
    numbers = [event.number for event in client.watch(run.id, after_event=2) if event.number]
    assert numbers == list(range(3, run.last_event + 1))
    assert list(client.watch(run.id, after_event=run.last_event)) == []
    with pytest.raises(RetinueError, match="RUN_NOT_FOUND"):
        list(client.watch("missing"))


def test_a_stream_outlasts_a_server_that_is_killed_during_the_text(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO | {"delay": "3s"}]}))
    events, stream = [], client.stream("lead", TEXT)
    while not events or kind(events[-1]) != "text_delta":
        events.append(next(stream))
    mesh.restart()
    events += stream
    assert "provider_retry" in map(kind, events)
    assert_whole(events, TEXT)


def test_no_text_comes_twice_when_only_the_connection_breaks(mesh, connect):
    with Relay(mesh.serve({"lead": [ECHO | {"delay": "2s"}]})) as relay:
        events, stream = [], connect(relay.url).stream("lead", TEXT)
        while not events or kind(events[-1]) != "text_delta":
            events.append(next(stream))
        relay.cut()
        events += stream
    assert "provider_retry" not in map(kind, events)
    assert_whole(events, TEXT)


def test_a_stream_outlasts_a_pause_and_a_restart_during_it(mesh, connect):
    script = {"lead": [call("ask_question", question="Which?"), RESULTS]}
    client = connect(mesh.serve(script, {"lead": {"ask_question": True}}))
    events = []
    for event in client.stream("lead", "Go."):
        events.append(event)
        if kind(event) == "run_paused":
            mesh.restart()
            client.answer(client.pending_approvals()[0].id, "blue")
    assert "blue" in events[-1].run_done.text
    assert_whole(events, events[-1].run_done.text)


def test_a_stream_may_begin_while_the_server_is_down(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO]}))
    mesh.process.kill()
    comeback = threading.Timer(0.3, mesh.start)
    comeback.start()
    try:
        assert_whole(list(client.stream("lead", "hi")), "hi")
    finally:
        comeback.join()


def test_a_run_that_is_asked_for_again_after_a_crash_is_the_same_run(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO | {"delay": "2s"}]}))

    def run_ids():
        with Client(mesh.url) as observer:
            return [run.id for run in observer.runs()]

    with ThreadPoolExecutor() as pool:
        crash = pool.submit(lambda: eventually(run_ids) and mesh.restart())
        run = client.run("lead", "hi")
        crash.result()
    assert (run.text, run_ids()) == ("hi", [run.id])


def test_leaving_a_stream_cancels_nothing(mesh):
    with Client(mesh.serve({"lead": [ECHO | {"delay": "300ms"}]})) as client:
        stream = client.stream("lead", "hi")
        run_id = next(stream).run_id
        stream.close()
        assert client.wait(run_id).text == "hi"


def test_an_outage_that_lasts_is_raised(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO]}), retry_for=0.1)
    mesh.process.kill()
    with pytest.raises(RetinueError, match="UNAVAILABLE"):
        client.run("lead", "hi")
    with pytest.raises(RetinueError, match="UNAVAILABLE"):
        list(client.stream("lead", "hi"))


def test_a_store_that_awaits_its_upgrade_is_asked_again_but_damage_is_raised(connect):
    refusals = [("NEWER_FORMAT", grpc.StatusCode.UNAVAILABLE), ("DATA_DAMAGED", grpc.StatusCode.DATA_LOSS)]

    def get_run(_request, context):
        if not refusals:
            return GetRunResponse().SerializeToString()
        return refuse(context, *refusals.pop(0))

    with (
        stand_in(GetRun=grpc.unary_unary_rpc_method_handler(get_run)) as address,
        pytest.raises(RetinueError, match="DATA_DAMAGED"),
    ):
        connect(address).get("run")


def delta(text, offset=0, author="", of="text_delta"):
    return Event(subagent={"tool_call_id": author}, **{of: {"text": text, "offset": offset}})


def admitted(*events):
    cursor = Cursor("run")
    return [getattr(event, kind(event)).text for event in events if cursor.admit(event) and not event.number]


def test_text_that_is_sent_again_is_cut_by_bytes():
    assert admitted(delta("né "), delta("né"), delta("né ici"), delta("!", 7)) == ["né ", "ici", "!"]


def test_each_agent_and_kind_of_delta_has_its_own_offset():
    assert admitted(delta("a"), delta("b", author="call"), delta("c", of="reasoning_delta")) == ["a", "b", "c"]


def test_a_retry_resets_the_text_of_its_own_agent_once():
    retry = Event(number=1, provider_retry={})
    events = [delta("a"), delta("x", author="call"), retry, delta("b"), delta("x", author="call"), retry, delta("b")]
    assert admitted(*events) == ["a", "x", "b"]
