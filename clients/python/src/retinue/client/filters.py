"""The filters that lists of runs and of sessions share."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, TypeAlias, TypedDict

from retinue.client.options import enum_name, refuse_unknown
from retinue.v1.common_pb2 import FinishReason
from retinue.values import to_timestamp

FinishWord: TypeAlias = Literal[
    "stop",
    "length",
    "content_filter",
    "max_steps",
    "aborted",
    "error",
    "budget_exceeded",
    "guardrail",
    "output_invalid",
    "awaiting_approval",
]


class Filters(TypedDict, total=False):
    """The keyword arguments of `runs` and `sessions`. The times and the reason of a session are its latest run's."""

    user: str | None
    principal: str | None
    """Without the `inspect` scope, it is always the caller."""
    metadata: Mapping[str, str] | None
    """Each of these keys, with this value."""
    since: datetime | None
    """Accepted at this time or later. A time without a zone is local."""
    until: datetime | None
    """Accepted before this time."""
    finish_reason: FinishWord | FinishReason.ValueType | None


def filter_fields(filters: Filters) -> dict[str, Any]:
    refuse_unknown("filters", filters, Filters.__optional_keys__)
    since, until, reason = filters.get("since"), filters.get("until"), filters.get("finish_reason")
    return {
        **filters,
        "since": None if since is None else to_timestamp(since),
        "until": None if until is None else to_timestamp(until),
        "finish_reason": enum_name("FINISH_REASON", reason) if isinstance(reason, str) else reason,
    }
