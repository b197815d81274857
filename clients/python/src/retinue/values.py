"""Python values as the text and times that cross the wire."""

from datetime import UTC, date, datetime

import pydantic_core
from google.protobuf.timestamp_pb2 import Timestamp


def to_json(value: object) -> str:
    """JSON for plain values, dataclasses, models, dates and the like."""
    return pydantic_core.to_json(value, inf_nan_mode="null").decode()


def to_text(value: object) -> str:
    """A result as a model reads it: text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else to_json(value)


def to_timestamp(time: datetime) -> Timestamp:
    """A time without a zone is local, as everywhere in Python. Protobuf alone would read it as UTC."""
    if not isinstance(time, datetime):
        raise TypeError(f"a time must be a datetime, not this {type(time).__name__}")
    timestamp = Timestamp()
    timestamp.FromDatetime(time.astimezone(UTC))
    return timestamp


def to_day(day: date) -> str:
    """A datetime is a date too, but is refused: the server counts whole days in UTC, and would drop its time."""
    if not isinstance(day, date) or isinstance(day, datetime):
        raise TypeError(f"a day must be a date, not this {type(day).__name__}")
    return day.isoformat()
