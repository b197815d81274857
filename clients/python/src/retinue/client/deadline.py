"""How long a caller waits for a run."""

import time

from retinue.client.errors import WaitTimeoutError

# gRPC reads a time that overflows its clock as one that has passed.
_LONGEST_TIMEOUT = 365 * 24 * 3600.0


def checked_timeout(name: str, seconds: float | None) -> float | None:
    if seconds is None:
        return None
    if not seconds > 0:
        raise ValueError(f"`{name}` must be more than 0 seconds, or None for no limit")
    return min(seconds, _LONGEST_TIMEOUT)


class Deadline:
    """The end of a `timeout=`, across all the calls that a method makes. Its clock starts with the first."""

    def __init__(self, seconds: float | None, *, run_id: str = "", request_id: str = "") -> None:
        self.run_id = run_id
        self._request_id = request_id
        self._seconds = checked_timeout("timeout", seconds)
        self._end: float | None = None

    def remaining(self) -> float | None:
        if self._seconds is None:
            return None
        now = time.monotonic()
        if self._end is None:
            self._end = now + self._seconds
        return max(self._end - now, 0)

    def error(self) -> WaitTimeoutError:
        if self.run_id:
            advice = f"run {self.run_id} goes on, so wait for it again or cancel it"
        else:
            advice = (
                f"if the run was stored it goes on, and the same call with request_id={self._request_id!r} finds it"
            )
        return WaitTimeoutError(f"stopped waiting after {self._seconds:g} s; {advice}", self.run_id)
