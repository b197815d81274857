"""A policy function's return value as the fields of its response.

Anything unexpected is an error: a guardrail that returns `False` must not be read as letting the text pass.
"""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from retinue.extension.actions import Block, Deny, ReplaceArguments, ReplaceResult, Rewrite, SupplyResult
from retinue.values import to_json, to_text

Fields: TypeAlias = dict[str, object]


def nothing(value: object) -> Fields:
    return _none_or(value, "None; raise to end the run")


def before_tool(value: object) -> Fields:
    match value:
        case Deny(str(reason)):
            return {"deny": reason}
        case ReplaceArguments(arguments):
            return {"arguments_json": to_json(dict(arguments))}
        case SupplyResult(result):
            return {"result": to_text(result)}
    return _none_or(value, "Deny(str), ReplaceArguments, SupplyResult or None")


def after_tool(value: object) -> Fields:
    if isinstance(value, ReplaceResult):
        return {"result": to_text(value.result)}
    return _none_or(value, "ReplaceResult or None")


def guardrail(value: object) -> Fields:
    match value:
        case Block(str(reason)):
            return {"block": reason}
        case Rewrite(str(text)):
            return {"rewrite": text}
    return _none_or(value, "Block(str), Rewrite(str) or None")


def input_filter(value: object) -> Fields:
    if isinstance(value, Iterable):
        return {"messages": list(value)}
    raise _unexpected(value, "the messages to keep")


def condition(value: object) -> Fields:
    if isinstance(value, bool) or value in ("approve", "reject", "ask"):
        return {"value_json": to_json(value)}
    raise _unexpected(value, 'a bool, "approve", "reject" or "ask"')


def instructions(value: object) -> Fields:
    if isinstance(value, str):
        return {"text": value}
    return _none_or(value, "text or None")


def listing(value: object) -> Fields:
    if isinstance(value, Mapping):
        return {"agents": [{"name": name, "description": description} for name, description in value.items()]}
    raise _unexpected(value, "a mapping of names to descriptions")


def definition(value: object) -> Fields:
    if isinstance(value, Mapping):
        return {"definition_json": to_json(dict(value))}
    return _none_or(value, "a mapping or None")


def _none_or(value: object, expected: str) -> Fields:
    if value is not None:
        raise _unexpected(value, expected)
    return {}


def _unexpected(value: object, expected: str) -> TypeError:
    return TypeError(f"the function returned this {type(value).__name__}, but must return {expected}")
