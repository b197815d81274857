"""How long a call may take, and when to try it again."""

import logging
import random
import time

import grpc

from retinue.client.deadline import Deadline
from retinue.client.errors import RetinueError, from_grpc

_log = logging.getLogger("retinue")

# NEWER_FORMAT lasts only while the stores are being upgraded.
_TRANSIENT = ("UNAVAILABLE", "NEWER_FORMAT")
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
# No attempt at a connection takes this long, so a call that lasted longer had reached the server.
_CONNECTED_AFTER = 60.0
# gRPC keeps time by a clock of its own, and may end a call just before the deadline by ours.
_CLOCK_SLACK = 0.05


class Retry:
    """One call's patience: `seconds` of pauses for each outage, `call_timeout` for each attempt, and a deadline."""

    def __init__(self, seconds: float, call_timeout: float | None, deadline: Deadline | None) -> None:
        self._seconds = seconds
        self._call_timeout = call_timeout
        self._deadline = deadline or Deadline(None)
        self._paused = 0.0
        self._attempt_began = time.monotonic()

    def timeout(self) -> float | None:
        """The seconds that the next attempt may take. Raises `WaitTimeoutError` if none are left."""
        remaining = self._deadline.remaining()
        if remaining == 0:
            raise self._deadline.error()
        return min((limit for limit in (remaining, self._call_timeout) if limit is not None), default=None)

    def reset(self) -> None:
        """The server has answered, so the next failure is a new outage."""
        self._paused = 0.0

    def finds_done(self, error: grpc.RpcError, repeat_code: str | None) -> bool:
        """Whether the error only says that an earlier attempt, whose answer was lost, took effect."""
        return self._paused > 0 and from_grpc(error).code == repeat_code

    def pause_after(self, error: grpc.RpcError) -> float:
        """Returns the seconds to wait before the next attempt, or raises `RetinueError` if there is to be none."""
        failure, now = from_grpc(error), time.monotonic()
        remaining = self._deadline.remaining()
        if failure.code == "DEADLINE_EXCEEDED":
            raise self._late(failure, remaining) from None
        if now - self._attempt_began > _CONNECTED_AFTER:
            self.reset()
        if failure.code not in _TRANSIENT or self._paused >= self._seconds:
            raise failure from None
        if not self._paused:
            _log.warning("Retinue is unavailable; trying again for %g s: %s", self._seconds, failure.message)
        pause = min(_FIRST_PAUSE + self._paused, _LONGEST_PAUSE) * random.uniform(0.5, 1)
        if remaining is not None:
            pause = min(pause, remaining)
        self._paused += pause
        self._attempt_began = now + pause
        return pause

    def _late(self, failure: RetinueError, remaining: float | None) -> RetinueError:
        if remaining is not None and remaining < _CLOCK_SLACK:
            return self._deadline.error()
        if self._call_timeout is None:
            return failure
        cause = f"no answer within the client's `call_timeout` of {self._call_timeout:g} s"
        return RetinueError(failure.code, f"{cause}; the call may still take effect")
