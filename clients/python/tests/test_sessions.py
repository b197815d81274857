import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime

import pytest

from relay import Relay
from retinue import Client, FinishReason, RetinueError, Role, TaskStatus
from retinue.values import to_timestamp
from support import ECHO, RESULTS, call, eventually


def said(messages):
    return [message.content for message in messages if message.role == Role.ROLE_USER]


def test_runs_and_sessions_are_listed_by_filters_across_pages(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO | {"when": "hi"}], "other": [ECHO]}))
    client.run("lead", "hi", session_id="a", user="u", metadata={"plan": "pro"}, request_id="r")
    time.sleep(0.002)
    failed = client.run("lead", "unscripted", session_id="b", user="u")
    client.run("other", "hi", session_id="c", metadata={"plan": "pro"})
    then = failed.created_at.ToDatetime(UTC)
    for filters, expected in [
        ({}, "abc"),
        ({"user": "u"}, "ab"),
        ({"metadata": {"plan": "pro"}}, "ac"),
        ({"since": then}, "bc"),
        ({"until": then}, "a"),
        ({"finish_reason": "error"}, "b"),
        ({"finish_reason": FinishReason.FINISH_REASON_STOP, "user": "u", "since": None}, "a"),
    ]:
        assert sorted(session.id for session in client.sessions(page_size=1, **filters)) == list(expected)
        assert [run.session_id for run in client.runs(page_size=1, **filters)] == list(reversed(expected))
    for filters, expected in [
        ({"agent": "other"}, "c"),
        ({"session_id": "b", "state": "done"}, "b"),
        ({"request_id": "r"}, "a"),
        ({"state": "paused"}, ""),
    ]:
        assert [run.session_id for run in client.runs(**filters)] == list(expected)

    sessions = client.sessions(page_size=1)
    assert next(sessions).id == "a"
    client.delete_session("b")
    assert [session.id for session in sessions] == ["c"]


def test_a_wrong_filter_or_handle_is_refused_before_anything_is_sent(mesh):
    with Client(mesh.url, retry_for=0) as client:
        with pytest.raises(TypeError, match="unknown filters: users"):
            client.sessions(users="u")
        with pytest.raises(TypeError, match="must be a datetime"):
            client.runs(since=date(2030, 1, 2))
        with pytest.raises(ValueError, match="FAILED"):
            client.runs(finish_reason="failed")
        with pytest.raises(ValueError, match="needs an id"):
            client.session("", "lead")
        with pytest.raises(TypeError, match="request_id"):
            client.session("s", "lead", request_id="r")
        with pytest.raises(TypeError, match="session_id"):
            client.session("s", "lead").run("hi", session_id="t")


def test_a_time_without_a_zone_is_local(monkeypatch):
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "EST5")
            time.tzset()
            assert to_timestamp(datetime(2030, 1, 2, 7)).ToJsonString() == "2030-01-02T12:00:00Z"
    finally:
        time.tzset()


def test_a_handle_runs_forks_and_deletes(mesh, connect):
    delegate = call("task", agent="aide", description="d", prompt="Help.") | {"when": "one"}
    script = {"lead": [delegate, RESULTS], "aide": [ECHO]}
    client = connect(mesh.serve(script, {"lead": {"subagents": ["aide"]}}))
    chat = client.session("s", "lead", user="u", metadata={"plan": "pro"})
    chat.run("one")
    second = client.wait(chat.start("two", metadata={"plan": "free"}).id)
    session = chat.get()
    assert (session.runs, session.user, session.metadata["plan"]) == (2, "u", "free")
    (task,) = chat.tasks()
    assert (task.status, said(chat.messages(task_id=task.task_id))) == (TaskStatus.TASK_STATUS_DONE, ["Help."])

    edited, whole = chat.fork(before_run_id=second.id), chat.fork("whole")
    list(edited.stream("deux"))
    with pytest.raises(RetinueError, match="SESSION_EXISTS"):
        chat.fork(edited.id)
    with pytest.raises(RetinueError, match="RUN_NOT_FOUND"):
        chat.fork(before_run_id="missing")
    chat.delete()
    assert (said(edited.messages()), said(whole.messages()), whole.id) == (["one", "deux"], ["one", "two"], "whole")
    for gone in (chat.get, chat.messages, chat.tasks, chat.fork, chat.delete):
        with pytest.raises(RetinueError, match="SESSION_NOT_FOUND"):
            gone()


def test_a_fork_or_a_deletion_whose_answer_is_lost_happens_once(mesh, connect):
    url = mesh.serve({"lead": [ECHO]})
    with Relay(url) as relay, Client(url) as observer, ThreadPoolExecutor() as pool:

        def ids():
            return {session.id for session in observer.sessions()}

        def lose_answers_until(look):
            relay.lose_answers()
            return pool.submit(lambda: eventually(look) and relay.cut())

        client = connect(relay.url)
        client.run("lead", "hi", session_id="s")
        cut = lose_answers_until(lambda: len(ids()) > 1)
        copy = client.fork_session("s")
        cut.result()
        assert ids() == {"s", copy.id}

        lose_answers_until(lambda: "s" not in ids())
        client.delete_session("s")
        assert ids() == {copy.id}
