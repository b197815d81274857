"""The gRPC side of an extension: the listener, the token, and errors."""

import asyncio
import hmac
import ipaddress
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from retinue.extension.context import Context
from retinue.extension.failures import contained, describe
from retinue.extension.function import Invocation
from retinue.extension.replies import Fields
from retinue.v1.extension_pb2 import DESCRIPTOR, ToolDefinition

Handler: TypeAlias = Callable[[Any, Invocation], Awaitable[Fields]]
Rpc: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_log = logging.getLogger("retinue")

_SERVICE = DESCRIPTOR.services_by_name["ExtensionService"]
_OPTIONS = (
    # Hooks and filters get whole conversations, pictures included.
    ("grpc.max_receive_message_length", 256 * 1024 * 1024),
    # Otherwise a second process binds the same port without complaint, and takes some of the calls.
    ("grpc.so_reuseport", 0),
)
_SHUTDOWN_SECONDS = 5
# A status travels in a header, where a character can take 12 bytes and peers refuse more than 8 KiB.
_MAX_ERROR_CHARS = 500


@dataclass
class Routes:
    """What an extension serves."""

    tools: list[ToolDefinition] = field(default_factory=list)
    handlers: dict[tuple[str, str], Handler] = field(default_factory=dict)

    def add(self, rpc: str, name: str, handler: Handler) -> None:
        if (rpc, name) in self.handlers:
            raise ValueError(f"there is already a {rpc} function named `{name}`")
        self.handlers[rpc, name] = handler


@asynccontextmanager
async def serving(
    routes: Routes, address: str, token: str | None, tls: grpc.ServerCredentials | None, threads: int
) -> AsyncIterator[str]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit():
        raise ValueError(f"the address must be HOST:PORT, unlike `{address}`")
    if token is not None and not token.strip():
        raise ValueError("the token is empty")
    if token is None and not _is_loopback(host):
        raise ValueError(f"other machines could call {address}; pass a `token`, and give it to the mesh as `token_env`")

    pool = ThreadPoolExecutor(threads, thread_name_prefix="retinue")
    service = _Service(routes, token, pool)
    handlers = {method.name: service.handler(method) for method in _SERVICE.methods}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)], options=_OPTIONS
    )
    bound = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    await server.start()
    try:
        yield f"{'https' if tls else 'http'}://{host}:{bound}"
    finally:
        await server.stop(_SHUTDOWN_SECONDS)
        pool.shutdown(wait=False, cancel_futures=True)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class _Service:
    routes: Routes
    token: str | None = field(repr=False)
    threads: Executor

    def handler(self, method: MethodDescriptor) -> "grpc.RpcMethodHandler[Any, Any]":
        response_type: Callable[..., Message] = GetMessageClass(method.output_type)

        async def handle(request: Any, rpc: Rpc) -> bytes:
            if not self._is_authorized(rpc):
                await rpc.abort(grpc.StatusCode.UNAUTHENTICATED, "the bearer token is missing or wrong")
            if method.name == "ListTools":
                return response_type(tools=self.routes.tools).SerializeToString()
            handler = self.routes.handlers.get((method.name, request.name))
            if handler is None:
                await rpc.abort(grpc.StatusCode.NOT_FOUND, f"there is no {method.name} function named `{request.name}`")
            context = Context(request.context, rpc.time_remaining())
            try:
                fields = await contained(handler, request, Invocation(context, self.threads))
                return response_type(**fields).SerializeToString()
            except asyncio.CancelledError:
                context.cancelled.set()
                raise
            except Exception as error:
                _log.exception("The %s function %s failed", method.name, request.name)
                # Never the status of a call that the function made: the mesh waits out UNAVAILABLE and timeouts.
                await rpc.abort(grpc.StatusCode.INTERNAL, describe(error)[:_MAX_ERROR_CHARS])

        return grpc.unary_unary_rpc_method_handler(handle, GetMessageClass(method.input_type).FromString)

    def _is_authorized(self, rpc: Rpc) -> bool:
        if self.token is None:
            return True
        given = next((value for key, value in rpc.invocation_metadata() or () if key == "authorization"), "")
        return hmac.compare_digest(str(given).encode(), f"Bearer {self.token.strip()}".encode())
