"""The options of a new run."""

import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from retinue.v1.common_pb2 import Image

_MEDIA_TYPES = {
    ".gif": "image/gif",
    ".jpeg": "image/jpeg",
    ".jpg": "image/jpeg",
    ".png": "image/png",
    ".webp": "image/webp",
}


class RunOptions(TypedDict, total=False):
    """The keyword arguments of `run`, `start` and `stream`."""

    session_id: str | None
    """Continues this session, or creates it."""
    request_id: str | None
    """The same id and request give the same run. Random by default; give your own to be safe across your restarts."""
    user: str | None
    """The end user that the run is for. A session keeps its user, and refuses another."""
    metadata: Mapping[str, str] | None
    """Labels for conditions, templates and extensions. A session keeps them; an empty value removes one."""
    images: Sequence[Image | Path | str] | None
    """Pictures that go with the message. A `Path` is read here; a `str` is an https URL."""
    if_busy: Literal["queue", "interrupt"] | None
    """What to do if the session already has a run. By default the new one is refused."""
    permission_mode: Literal["plan", "dont_ask"] | None
    """`plan` runs only read-only tools; `dont_ask` rejects whatever would wait for a person."""


def start_fields(agent: str, input: str, options: RunOptions) -> dict[str, Any]:
    """The fields that the three requests to start a run share."""
    if unknown := options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"unknown run options: {', '.join(sorted(unknown))}")
    return {
        **options,
        "agent": agent,
        "input": input,
        # Without an id, a retry after a lost answer would start a second run.
        "request_id": options.get("request_id") or uuid.uuid4().hex,
        "images": [_image(source) for source in options.get("images") or ()],
        "if_busy": enum_name("BUSY_POLICY", options.get("if_busy")),
        "permission_mode": enum_name("PERMISSION_MODE", options.get("permission_mode")),
    }


def enum_name(prefix: str, word: str | None) -> str:
    """The name of the enum value that a keyword argument's word stands for."""
    return f"{prefix}_{(word or 'unspecified').upper()}"


def _image(source: Image | Path | str) -> Image:
    if isinstance(source, Image):
        return source
    if isinstance(source, str):
        return Image(url=source)
    media_type = _MEDIA_TYPES.get(source.suffix.lower())
    if media_type is None:
        raise ValueError(f"the name of an image must end in one of {', '.join(_MEDIA_TYPES)}, unlike {source}")
    return Image(data=source.read_bytes(), media_type=media_type)
