"""A function as a tool."""

import asyncio
import inspect
import logging
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from retinue.extension.actions import ToolResult
from retinue.extension.failures import contained, describe
from retinue.extension.function import Function, Invocation
from retinue.extension.replies import Fields
from retinue.files import to_files
from retinue.v1.common_pb2 import File
from retinue.v1.extension_pb2 import CallToolRequest
from retinue.values import to_json, to_text

_log = logging.getLogger("retinue")


class Tool:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._arguments = _arguments_of(function)
        self.schema_json = to_json(self._arguments.json_schema(schema_generator=_WithoutTitles))

    async def __call__(self, request: CallToolRequest, invocation: Invocation) -> Fields:
        try:
            arguments = self._arguments.validate_json(request.arguments_json or "{}")
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            return {"result": f"Invalid arguments: {'; '.join(faults)}", "is_error": True}
        try:
            return await _reply(await contained(self._function, invocation, **arguments))
        except Exception as error:
            _log.warning("The tool %s failed", request.name, exc_info=True)
            return {"result": describe(error), "is_error": True}


async def _reply(value: object) -> Fields:
    match value:
        case ToolResult(result, files):
            return {"result": to_text(result), "files": await asyncio.to_thread(to_files, files)}
        case File():
            return {"files": to_files([value])}
        case [File(), *_]:
            files = [each for each in value if isinstance(each, File)]
            if len(files) < len(value):
                raise TypeError("to return files with other values, use a `ToolResult`")
            return {"files": to_files(files)}
    return {"result": to_text(value)}


class _WithoutTitles(GenerateJsonSchema):
    """A title repeats its field's name, and costs tokens on every model call."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _arguments_of(function: Function) -> TypeAdapter[dict[str, object]]:
    """Validates by way of a stand-in function, since a model's fields could not be named `json` or `_id`."""

    def collect(**arguments: object) -> dict[str, object]:
        return arguments

    parameters = [
        each if each.kind is each.VAR_KEYWORD else each.replace(kind=each.KEYWORD_ONLY) for each in function.parameters
    ]
    stand_in: Any = collect
    stand_in.__signature__ = inspect.Signature(parameters)
    stand_in.__annotations__ = {each.name: each.annotation for each in parameters if each.annotation is not each.empty}
    return TypeAdapter(stand_in)
