"""Plain dicts as the messages that a conversation starts from."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, TypeAlias

from google.protobuf.json_format import ParseDict, ParseError

from retinue.files import to_file
from retinue.v1.common_pb2 import File, Message
from retinue.values import to_text, to_timestamp

MessageSource: TypeAlias = Message | Mapping[str, Any]

_ROLES = ("user", "assistant", "tool", "note")


def to_history(sources: Iterable[MessageSource]) -> list[Message]:
    messages = []
    for index, source in enumerate(sources):
        try:
            messages.append(source if isinstance(source, Message) else _message(source))
        except (ParseError, TypeError, ValueError) as error:
            raise ValueError(f"`history[{index}]` is not valid: {error}") from None
    return messages


def _message(source: Mapping[str, Any]) -> Message:
    """Reads a message's JSON form, in which Python's own values may stand for times, arguments and files."""
    if not isinstance(source, Mapping):
        raise TypeError(f"it must be a `Message` or a dict, not this {type(source).__name__}")
    fields = dict(source)
    role = str(fields.get("role")).lower().removeprefix("role_")
    if role not in _ROLES:
        raise ValueError(f"its `role` must be one of {', '.join(_ROLES)}, unlike {fields.get('role')!r}")
    fields["role"] = f"ROLE_{role.upper()}"
    if not isinstance(fields.get("content"), str | None):
        raise TypeError("its `content` must be text; give pictures and documents as `files`")
    if calls := fields.get("tool_calls"):
        fields["tool_calls"] = [_call(call) for call in calls]
    message = Message(files=[_file(file) for file in fields.pop("files", None) or ()])
    if isinstance(fields.get("created_at"), datetime):
        message.created_at.CopyFrom(to_timestamp(fields.pop("created_at")))
    return ParseDict(fields, message)


def _call(source: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(source)
    if (arguments := fields.pop("arguments", None)) is not None:
        fields["arguments_json"] = to_text(arguments)
    return fields


def _file(source: Any) -> File:
    # A history is often JSON from a browser, whose text must never choose a file on this machine.
    if isinstance(source, str):
        raise TypeError("a local file in a history must be a `Path`, not text")
    return ParseDict(dict(source), File()) if isinstance(source, Mapping) else to_file(source)
