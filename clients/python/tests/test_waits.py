"""Runs whose extension goes away."""

import asyncio
import threading

import pytest

from retinue import FinishReason, RunState, WaitKind
from support import ECHO, PATIENCE, in_background, kind

HOOKED = {"lead": {"hooks": {"after_model": "ops/audit"}}}


@pytest.fixture
def stranded(mesh, ext, connect):
    """Starts a run, and stops the extension during its hook. Returns a client, the run's id and the free address."""
    began = threading.Event()

    @ext.after_model
    async def audit(request):
        if not began.is_set():
            began.set()
            await asyncio.Event().wait()

    def stranded(**ops):
        with in_background(ext) as url:
            client = connect(mesh.serve({"lead": [ECHO]}, HOOKED, extensions={"ops": {"url": url, **ops}}))
            run = client.start("lead", "hi")
            assert began.wait(PATIENCE)
        return client, run.id, url.removeprefix("http://")

    return stranded


def test_a_run_waits_for_an_extension_that_restarts(ext, stranded):
    client, run_id, address = stranded()
    events = client.watch(run_id)
    start = next(event.wait_start for event in events if kind(event) == "wait_start")
    run = client.get(run_id)
    assert (run.state, start.kind) == (RunState.RUN_STATE_RUNNING, WaitKind.WAIT_KIND_EXTENSION)
    assert [(wait.kind, wait.name) for wait in run.waits] == [(start.kind, "ops")]

    with in_background(ext, address):
        assert [event.wait_done.answered for event in events if kind(event) == "wait_done"] == [True]
    run = client.wait(run_id)
    assert (run.text, list(run.waits)) == ("hi", [])


def test_without_patience_the_run_fails(stranded):
    client, run_id, _ = stranded(patience="0s")
    assert client.wait(run_id).finish_reason == FinishReason.FINISH_REASON_ERROR
    assert "wait_start" not in map(kind, client.watch(run_id))
