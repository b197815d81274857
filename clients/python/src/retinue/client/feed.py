"""Following the feed of all runs."""

from google.protobuf.message import Message

from retinue.client.deadline import Deadline
from retinue.client.steps import Peek, Plan
from retinue.v1.run_service_pb2 import WatchRunsRequest, WatchRunsResponse


class FeedCursor:
    """A position in the feed that outlasts connections."""

    def __init__(self, request: WatchRunsRequest) -> None:
        self.deadline = Deadline(None)
        self._request = request
        self._has_begun = False

    def opening(self) -> tuple[str, Message]:
        return "WatchRuns", self._request

    def news(self, response: WatchRunsResponse) -> WatchRunsResponse | None:
        # Each connection begins with the cursor that it was given, which the program needs only once.
        if self._has_begun and response.cursor == self._request.cursor and not response.HasField("change"):
            return None
        self._has_begun = True
        self._request.cursor = response.cursor
        return response


def watch_runs(*, cursor: str = "", principal: str = "", agent: str = "", user: str = "") -> Plan[FeedCursor]:
    """Returns an endless iterator of the starts, pauses and ends of the runs that match every filter.

    It has each change after `cursor` once, through outages. Without one, it has those after this call, however late
    iteration begins. Store each response's `cursor` once you have dealt with it. The first has no `change`, nor have
    those that only renew a quiet feed's cursor. Raises `CURSOR_EXPIRED` if the changes are no longer kept.
    """
    request = WatchRunsRequest(cursor=cursor, principal=principal, agent=agent, user=user)
    # This fixes where the feed begins, without holding a stream open for an iterator that may never be read.
    request.cursor = (yield Peek("WatchRuns", request)).cursor
    return FeedCursor(request)
