"""Run Retinue's agents from Python, and serve Python functions to them. All messages are in `retinue.v1`."""

from retinue.client.asynchronous import AsyncClient, AsyncSessionHandle
from retinue.client.blocking import Client, SessionHandle
from retinue.client.errors import RetinueError, WaitTimeoutError
from retinue.client.options import RunOptions
from retinue.extension.actions import Block, Deny, ReplaceArguments, ReplaceResult, Rewrite, SupplyResult, ToolResult
from retinue.extension.catalog import Catalog
from retinue.extension.context import Context
from retinue.extension.registry import Extension
from retinue.v1.approval_pb2 import Approval, ApprovalKind, ApprovalState
from retinue.v1.common_pb2 import File, FinishReason, Image, Message, Role, Task, TaskStatus, ToolCall
from retinue.v1.event_pb2 import Event
from retinue.v1.memory_pb2 import Memory, MemoryScope
from retinue.v1.run_pb2 import Run, RunState, Wait, WaitKind
from retinue.v1.run_service_pb2 import CallerTool, RunChange, RunChangeKind
from retinue.v1.session_pb2 import Session
from retinue.v1.usage_pb2 import UsageRow, UsageTotals

__all__ = [
    "Approval",
    "ApprovalKind",
    "ApprovalState",
    "AsyncClient",
    "AsyncSessionHandle",
    "Block",
    "CallerTool",
    "Catalog",
    "Client",
    "Context",
    "Deny",
    "Event",
    "Extension",
    "File",
    "FinishReason",
    "Image",
    "Memory",
    "MemoryScope",
    "Message",
    "ReplaceArguments",
    "ReplaceResult",
    "RetinueError",
    "Rewrite",
    "Role",
    "Run",
    "RunChange",
    "RunChangeKind",
    "RunOptions",
    "RunState",
    "Session",
    "SessionHandle",
    "SupplyResult",
    "Task",
    "TaskStatus",
    "ToolCall",
    "ToolResult",
    "UsageRow",
    "UsageTotals",
    "Wait",
    "WaitKind",
    "WaitTimeoutError",
]
