"""A position in a run's events that outlasts connections."""

from collections import defaultdict

from google.protobuf.message import Message

from retinue.client.deadline import Deadline
from retinue.v1.event_pb2 import Delta, Event
from retinue.v1.run_service_pb2 import StreamRunRequest, StreamRunResponse, WatchRunRequest, WatchRunResponse


class Cursor:
    """Says how to open the stream again, and drops what a new connection repeats."""

    def __init__(
        self,
        run_id: str = "",
        after_event: int = 0,
        *,
        start: StreamRunRequest | None = None,
        deadline: Deadline | None = None,
    ) -> None:
        self.deadline = deadline or Deadline(None)
        self._start = start
        self._run_id = run_id
        self._after_event = after_event
        # Bytes yielded of each model call under way: by the call that started its agent, then by kind of delta.
        self._yielded: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def opening(self) -> tuple[str, Message]:
        """The RPC and request that go on from here."""
        if self._start is not None and not self._run_id:
            return "StreamRun", self._start
        return "WatchRun", WatchRunRequest(run_id=self._run_id, after_event=self._after_event)

    def news(self, response: StreamRunResponse | WatchRunResponse) -> Event | None:
        return response.event if self.admit(response.event) else None

    def admit(self, event: Event) -> bool:
        """Moves past an event and says whether it is news. A delta is cut down to its new part."""
        self._run_id = self.deadline.run_id = event.run_id
        kind, author = event.WhichOneof("kind"), event.subagent.tool_call_id
        if kind in ("text_delta", "reasoning_delta"):
            return _cut(getattr(event, kind), kind, self._yielded[author])
        if event.number == 0:
            return True
        if event.number <= self._after_event:
            return False
        self._after_event = event.number
        if kind in ("step_start", "provider_retry", "step_done"):
            self._yielded.pop(author, None)
        return True


def _cut(delta: Delta, kind: str, yielded: dict[str, int]) -> bool:
    text, known = delta.text.encode(), yielded.get(kind, 0)
    end = delta.offset + len(text)
    if end <= known:
        return False
    if delta.offset < known:
        delta.text, delta.offset = text[known - delta.offset :].decode(), known
    yielded[kind] = end
    return True
