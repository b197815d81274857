"""The options of a new run."""

import uuid
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any, Literal, TypedDict

from retinue.client.history import MessageSource, to_history
from retinue.files import FileSource, to_files
from retinue.v1.common_pb2 import Image
from retinue.v1.run_service_pb2 import CallerTool
from retinue.values import to_text

_MEDIA_TYPES = {
    ".gif": "image/gif",
    ".jpeg": "image/jpeg",
    ".jpg": "image/jpeg",
    ".png": "image/png",
    ".webp": "image/webp",
}


class SessionOptions(TypedDict, total=False):
    """The options that all the runs of a session's handle may share."""

    user: str | None
    """The end user that the run is for. A session keeps its user, and refuses another."""
    metadata: Mapping[str, str] | None
    """Labels for conditions, templates and extensions. A session keeps them; an empty value removes one."""
    caller_tools: Sequence[CallerTool | Mapping[str, Any]] | None
    """Tools that you run, whose calls pause the run. A dict has `name`, `description` and `input_schema`."""
    if_busy: Literal["queue", "interrupt"] | None
    """What to do if the session already has a run. By default the new one is refused."""
    permission_mode: Literal["plan", "dont_ask"] | None
    """`plan` runs only read-only tools; `dont_ask` rejects whatever would wait for a person."""


class MessageOptions(SessionOptions, total=False):
    """The keyword arguments of a session handle's `run`, `start` and `stream`."""

    request_id: str | None
    """The same id and request give the same run. Random by default; give your own to be safe across your restarts."""
    files: Sequence[FileSource] | None
    """PDFs, pictures and text files that go with the message: a path, a `File`, or a name and bytes for each."""
    images: Sequence[Image | Path | str] | None
    """Pictures that go with the message. A `Path` is read here; a `str` is an https URL."""
    history: Sequence[MessageSource] | None
    """The messages before this one, in a new session or without one: a `Message` or a dict for each."""


class RunOptions(MessageOptions, total=False):
    """The keyword arguments of `run`, `start` and `stream`."""

    session_id: str | None
    """Continues this session, or creates it."""


def start_fields(agent: str, input: str, options: RunOptions) -> dict[str, Any]:
    """The fields that the three requests to start a run share."""
    refuse_unknown("run options", options, RunOptions.__optional_keys__)
    return {
        **options,
        "agent": agent,
        "input": input,
        # Without an id, a retry after a lost answer would start a second run.
        "request_id": options.get("request_id") or uuid.uuid4().hex,
        "images": [_image(source) for source in options.get("images") or ()],
        "files": to_files(options.get("files") or ()),
        "history": to_history(options.get("history") or ()),
        "caller_tools": [_caller_tool(source) for source in options.get("caller_tools") or ()],
        "if_busy": enum_name("BUSY_POLICY", options.get("if_busy")),
        "permission_mode": enum_name("PERMISSION_MODE", options.get("permission_mode")),
    }


def refuse_unknown(what: str, given: Mapping[str, object], known: Set[str]) -> None:
    if unknown := given.keys() - known:
        raise TypeError(f"unknown {what}: {', '.join(sorted(unknown))}")


def enum_name(prefix: str, word: str | None) -> str:
    """The name of the enum value that a keyword argument's word stands for."""
    return f"{prefix}_{(word or 'unspecified').upper()}"


def _caller_tool(source: CallerTool | Mapping[str, Any]) -> CallerTool:
    if isinstance(source, CallerTool):
        return source
    if not isinstance(source, Mapping):
        raise TypeError(f"a caller tool must be a `CallerTool` or a dict, not this {type(source).__name__}")
    fields = dict(source)
    if (schema := fields.pop("input_schema", None)) is not None:
        fields["input_schema_json"] = to_text(schema)
    return CallerTool(**fields)


def _image(source: Image | Path | str) -> Image:
    if isinstance(source, Image):
        return source
    if isinstance(source, str):
        return Image(url=source)
    media_type = _MEDIA_TYPES.get(source.suffix.lower())
    if media_type is None:
        raise ValueError(f"the name of an image must end in one of {', '.join(_MEDIA_TYPES)}, unlike {source}")
    return Image(data=source.read_bytes(), media_type=media_type)
