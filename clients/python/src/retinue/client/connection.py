"""Where a client connects, and with what credential."""

import os
from typing import Any
from urllib.parse import urlsplit

import grpc

from retinue.v1.approval_pb2_grpc import ApprovalServiceStub
from retinue.v1.file_pb2_grpc import FileServiceStub
from retinue.v1.identity_pb2_grpc import IdentityServiceStub
from retinue.v1.memory_pb2_grpc import MemoryServiceStub
from retinue.v1.run_service_pb2_grpc import RunServiceStub
from retinue.v1.session_pb2_grpc import SessionServiceStub
from retinue.v1.usage_pb2_grpc import UsageServiceStub
from retinue.v1.user_pb2_grpc import UserServiceStub

DEFAULT_ADDRESS = "127.0.0.1:7700"
DEFAULT_RETRY_FOR = 30.0
DEFAULT_CALL_TIMEOUT = 60.0

CHANNEL_OPTIONS = (
    # No limit, since `metadata` asks for whole events.
    ("grpc.max_receive_message_length", -1),
    # gRPC's own wait between connections grows to two minutes, and calls fail at once meanwhile.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # The stream of a paused run is silent, so only pings find out that its server has vanished.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)


def endpoint(address: str) -> tuple[str, bool]:
    """gRPC's `host:port` for an address, and whether it takes TLS."""
    url = urlsplit(address if "://" in address else f"http://{address}")
    if url.scheme not in ("http", "https") or not url.hostname or url.path.strip("/") or url.query or url.username:
        raise ValueError("the address must be HOST:PORT, http://HOST[:PORT] or https://HOST[:PORT]")
    secure = url.scheme == "https"
    host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
    usual_port = 443 if secure else 80 if "://" in address else 7700
    return f"{host}:{url.port or usual_port}", secure


def metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    """What goes with every call. Unless it is asked for whole events, the server cuts them to 4 MiB."""
    return (("retinue-whole-events", "true"), *_authorization(api_key))


def _authorization(api_key: str | None) -> tuple[tuple[str, str], ...]:
    key = (os.environ.get("RETINUE_API_KEY", "") if api_key is None else api_key).strip()
    return (("authorization", f"Bearer {key}"),) if key else ()


def rpcs(channel: grpc.Channel | grpc.aio.Channel) -> dict[str, Any]:
    """The channel's callables by RPC name."""
    stubs = (
        RunServiceStub,
        SessionServiceStub,
        FileServiceStub,
        ApprovalServiceStub,
        MemoryServiceStub,
        UsageServiceStub,
        UserServiceStub,
        IdentityServiceStub,
    )
    return {name: rpc for stub in stubs for name, rpc in vars(stub(channel)).items()}
