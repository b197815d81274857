"""When to try a call again."""

import logging
import random
import time

import grpc

from retinue.client.errors import from_grpc

_log = logging.getLogger("retinue")

# NEWER_FORMAT lasts only while the stores are being upgraded.
_TRANSIENT = ("UNAVAILABLE", "NEWER_FORMAT")
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
# No attempt at a connection takes this long, so a call that lasted longer had reached the server.
_CONNECTED_AFTER = 60.0


class Retry:
    """One call's patience: `seconds` of pauses for each outage."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._paused = 0.0
        self._attempt_began = time.monotonic()

    def reset(self) -> None:
        """The server has answered, so the next failure is a new outage."""
        self._paused = 0.0

    def pause_after(self, error: grpc.RpcError) -> float:
        """Returns the seconds to wait before the next attempt, or raises `RetinueError` if there is to be none."""
        failure, now = from_grpc(error), time.monotonic()
        if now - self._attempt_began > _CONNECTED_AFTER:
            self.reset()
        if failure.code not in _TRANSIENT or self._paused >= self._seconds:
            raise failure from None
        if not self._paused:
            _log.warning("Retinue is unavailable; trying again for %g s: %s", self._seconds, failure.message)
        pause = min(_FIRST_PAUSE + self._paused, _LONGEST_PAUSE) * random.uniform(0.5, 1)
        self._paused += pause
        self._attempt_began = now + pause
        return pause
