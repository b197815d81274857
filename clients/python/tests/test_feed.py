from itertools import islice

import pytest

from relay import Relay
from retinue import Client, RetinueError, RunChangeKind
from retinue.client.feed import FeedCursor
from retinue.v1.run_service_pb2 import WatchRunsRequest, WatchRunsResponse
from support import ECHO

STARTED, DONE = RunChangeKind.RUN_CHANGE_KIND_STARTED, RunChangeKind.RUN_CHANGE_KIND_DONE


def changes(feed, count):
    return [(update.change.run.id, update.change.kind) for update in islice(feed, count)]


def lives(*runs):
    return [(run.id, kind) for run in runs for kind in (STARTED, DONE)]


def test_a_feed_begins_at_the_call_or_at_a_stored_cursor(mesh, connect):
    client = connect(mesh.serve({"lead": [ECHO], "other": [ECHO]}))
    client.run("lead", "too early", user="u")
    feed = client.watch_runs(agent="lead", user="u")
    client.run("other", "hi", user="u")
    client.run("lead", "hi")
    run = client.run("lead", "hi", user="u")

    assert not next(feed).HasField("change")
    started = next(feed)
    assert changes([started, next(feed)], 2) == lives(run)

    resumed = client.watch_runs(cursor=started.cursor)
    assert next(resumed) == WatchRunsResponse(cursor=started.cursor)
    assert changes(resumed, 1) == [(run.id, DONE)]
    with pytest.raises(RetinueError, match="CURSOR_EXPIRED"):
        client.watch_runs(cursor="1000000")


def test_a_broken_connection_loses_and_repeats_nothing(mesh, connect):
    with Relay(mesh.serve({"lead": [ECHO]})) as relay, Client(mesh.url) as direct:
        feed = connect(relay.url).watch_runs()
        next(feed)
        before = direct.run("lead", "hi")
        seen = changes(feed, 1)
        relay.lose_answers()
        lost = direct.run("lead", "hi")
        relay.cut()
        after = direct.run("lead", "hi")
        assert seen + changes(feed, 5) == lives(before, lost, after)


def test_a_quiet_feed_yields_each_new_cursor_and_resumes_from_it():
    cursor = FeedCursor(WatchRunsRequest(cursor="1", agent="lead"))
    updates = [cursor.news(WatchRunsResponse(cursor=each)) for each in ("1", "1", "7")]
    assert [update.cursor for update in updates if update is not None] == ["1", "7"]
    assert cursor.opening() == ("WatchRuns", WatchRunsRequest(cursor="7", agent="lead"))
