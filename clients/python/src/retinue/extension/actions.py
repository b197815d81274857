"""What a hook or a guardrail can return. `None` lets things go on as they are."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Deny:
    """From `before_tool`: the model gets an error result with this reason."""

    reason: str


@dataclass(frozen=True)
class ReplaceArguments:
    """From `before_tool`: the call goes on with these arguments."""

    arguments: Mapping[str, object]


@dataclass(frozen=True)
class SupplyResult:
    """From `before_tool`: the model gets this result, and the tool does not run."""

    result: object


@dataclass(frozen=True)
class ReplaceResult:
    """From `after_tool`: the model and watchers get this result."""

    result: object


@dataclass(frozen=True)
class Block:
    """From a guardrail: the agent's turn ends with this reason."""

    reason: str


@dataclass(frozen=True)
class Rewrite:
    """From a guardrail: the turn goes on with this text."""

    text: str
