"""Making whatever a user's code raises into an answer.

gRPC leaves a call unanswered if its handler raises anything but an `Exception`. The mesh would take that silence for
an outage, and call the broken function again until its patience is over.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def contained(function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Awaits a function. Only an `Exception`, the caller's own cancellation and Ctrl-C come out as they are."""

    async def attempt() -> T:
        try:
            return await function(*args, **kwargs)
        except (Exception, asyncio.CancelledError, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise ordinary(error) from error

    try:
        # In a task of its own, nothing that the function cancels can pass for the end of the call.
        return await asyncio.create_task(attempt())
    except asyncio.CancelledError as error:
        if (caller := asyncio.current_task()) and caller.cancelling():
            raise
        raise ordinary(error) from error


def ordinary(error: BaseException) -> RuntimeError:
    """A stand-in for an exception that asyncio or gRPC would not pass on."""
    if isinstance(error, SystemExit):
        return RuntimeError(f"the function exited with {error.code}")
    return RuntimeError(f"the function raised {error!r}")


def describe(error: Exception) -> str:
    """Text that can be sent. A file's name may have lone surrogates, which UTF-8 cannot hold."""
    return f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()
