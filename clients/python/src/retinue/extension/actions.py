"""What a tool, a hook or a guardrail can return. From the last two, `None` lets things go on as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from retinue.files import FileSource


@dataclass(frozen=True)
class ToolResult:
    """From a tool: the model gets this result with these files, each a path, a `File`, or a name and bytes."""

    result: object
    files: Sequence[FileSource] = ()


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
    """From `after_tool`: the model and watchers get this result, without the tool's files."""

    result: object


@dataclass(frozen=True)
class Block:
    """From a guardrail: the agent's turn ends with this reason."""

    reason: str


@dataclass(frozen=True)
class Rewrite:
    """From a guardrail: the turn goes on with this text."""

    text: str
