"""Run Retinue's agents from Python, and serve Python functions to them. All messages are in `retinue.v1`."""

from retinue.client.asynchronous import AsyncClient
from retinue.client.blocking import Client
from retinue.client.errors import RetinueError
from retinue.client.options import RunOptions
from retinue.extension.actions import Block, Deny, ReplaceArguments, ReplaceResult, Rewrite, SupplyResult
from retinue.extension.catalog import Catalog
from retinue.extension.context import Context
from retinue.extension.registry import Extension
from retinue.v1.approval_pb2 import Approval, ApprovalKind, ApprovalState
from retinue.v1.common_pb2 import FinishReason, Image, Message, Role
from retinue.v1.event_pb2 import Event
from retinue.v1.memory_pb2 import Memory, MemoryScope
from retinue.v1.run_pb2 import Run, RunState, Wait, WaitKind

__all__ = [
    "Approval",
    "ApprovalKind",
    "ApprovalState",
    "AsyncClient",
    "Block",
    "Catalog",
    "Client",
    "Context",
    "Deny",
    "Event",
    "Extension",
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
    "RunOptions",
    "RunState",
    "SupplyResult",
    "Wait",
    "WaitKind",
]
