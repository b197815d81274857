import pytest

from retinue import FinishReason, RetinueError
from support import ECHO, RESULTS, call, kind


def test_a_retry_goes_on_from_the_step_that_failed(mesh, ext, launch, connect):
    refunds, faults = [], [OSError("the audit log is full")]

    @ext.tool
    def refund():
        refunds.append(49)
        return "refunded"

    @ext.before_model
    def audit(request):
        if refunds and faults:
            raise faults.pop()

    agents = {"lead": {"tools": ["ops/refund"], "hooks": {"before_model": "ops/audit"}}}
    failed = launch({"lead": [call("refund"), RESULTS]}, agents).run("lead", "Go.")
    assert failed.finish_reason == FinishReason.FINISH_REASON_ERROR

    client = connect(mesh.url)
    retry = client.retry(failed.id)
    assert retry.retry_of == failed.id != retry.id
    assert (client.wait(retry.id).text, refunds) == ("refunded", [49])
    assert client.retry(failed.id).id == retry.id
    assert client.get(failed.id).finish_reason == FinishReason.FINISH_REASON_ERROR


def test_the_retry_of_a_cancelled_run_can_be_watched(mesh, connect):
    text = "word " * 40
    client = connect(mesh.serve({"lead": [ECHO | {"delay": "3s"}]}))
    run_id = next(event.run_id for event in client.stream("lead", text) if kind(event) == "text_delta")
    assert client.cancel(run_id).finish_reason == FinishReason.FINISH_REASON_ABORTED

    events = list(client.watch(client.retry(run_id).id))
    assert "".join(event.text_delta.text for event in events) == events[-1].run_done.text == text


def test_only_the_latest_run_that_was_cut_short_can_be_retried(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO | {"when": "hi"}]}))
    failed = client.run("lead", "unscripted", session_id="s")
    finished = client.run("lead", "hi", session_id="s")
    for run_id, code in [(failed.id, "RUN_NOT_RETRYABLE"), (finished.id, "RUN_NOT_RETRYABLE"), ("x", "RUN_NOT_FOUND")]:
        with pytest.raises(RetinueError) as raised:
            client.retry(run_id)
        assert raised.value.code == code
