"""What a plan can ask of a client.

A plan yields steps, and a client sends it each one's outcome. Every request in a step must be safe to repeat.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from google.protobuf.message import Message

from retinue.client.cursor import Cursor
from retinue.client.deadline import Deadline

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Call:
    """Make a unary call. The outcome is its response."""

    rpc: str
    request: Message
    deadline: Deadline | None = None
    lasts_a_run: bool = False
    """Its answer comes when a run ends, so the client's `call_timeout` does not apply."""
    repeat_code: str | None = None
    """The error that a repeat gets if an earlier attempt took effect. The outcome is then `None`."""


@dataclass(frozen=True)
class Collect(Call):
    """Read a stream to its end, from its beginning again after an outage. The outcome is all its responses."""


@dataclass(frozen=True)
class Peek(Call):
    """Open a stream and leave it after its first response, which is the outcome."""


@dataclass(frozen=True)
class Await:
    """Read events until one is of these kinds, which is the outcome. It is `None` if the stream ends first."""

    cursor: Cursor
    kinds: tuple[str, ...]


Plan: TypeAlias = Generator[Call | Await, Any, T]


class Position(Protocol[T_co]):
    """A place in a stream, from which a client can follow it across connections."""

    deadline: Deadline

    def opening(self) -> tuple[str, Message]:
        """The RPC and request that go on from here."""

    def news(self, response: Any) -> T_co | None:
        """Moves past a response, and returns what to yield for it, if anything."""


class Pages(Generic[T]):
    """A position in a list that comes in pages. `field` is where a response has the items."""

    def __init__(self, rpc: str, request: Any, field: str) -> None:
        self._rpc = rpc
        self._request = request
        self._field = field
        self.has_more = True

    def next(self) -> Plan[Sequence[T]]:
        page = yield Call(self._rpc, self._request)
        self._request.page_token = page.next_page_token
        self.has_more = bool(page.next_page_token)
        items: Sequence[T] = getattr(page, self._field)
        return items

    def all(self) -> Plan[list[T]]:
        items: list[T] = []
        while self.has_more:
            items += yield from self.next()
        return items
