"""What a function can know about the call that it serves."""

import threading
import time

from retinue.v1.common_pb2 import Subagent
from retinue.v1.extension_pb2 import CallContext


class Context:
    """Who a call is made for, and where in a run. A function gets it through a parameter of this type."""

    def __init__(self, call: CallContext, timeout: float | None = None) -> None:
        self.run_id = call.run_id
        self.session_id = call.session_id or None
        self.tenant = call.tenant
        self.principal = call.principal
        self.user = call.user or None
        """The end user that the run is for. The caller names them, and no model can."""
        self.roles = tuple(call.roles)
        self.metadata = dict(call.metadata)
        self.agent = call.agent
        self.subagent: Subagent | None = call.subagent if call.HasField("subagent") else None
        """The agent's place in the tree; `None` for the lead and handoff targets."""
        self.idempotency_key = call.idempotency_key
        """The same for every attempt at this call, and different for every other call."""
        self.traceparent = call.traceparent
        self.cancelled = threading.Event()
        """Set once nobody waits for the answer. A thread cannot be stopped, so a long sync function should poll it."""
        self._deadline = None if timeout is None else time.monotonic() + timeout

    def time_remaining(self) -> float | None:
        """Seconds until the mesh gives the call up, or `None` if it set no deadline."""
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())
