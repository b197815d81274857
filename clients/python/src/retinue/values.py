"""Python values as the text that crosses the wire."""

import pydantic_core


def to_json(value: object) -> str:
    """JSON for plain values, dataclasses, models, dates and the like."""
    return pydantic_core.to_json(value, inf_nan_mode="null").decode()


def to_text(value: object) -> str:
    """A result as a model reads it: text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else to_json(value)
