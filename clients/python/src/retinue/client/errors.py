"""The exceptions that calls raise."""

from typing import Any

import grpc
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status

# A status without Retinue's details comes from the transport, where a broken connection has several names.
_TRANSPORT_CODES = {
    grpc.StatusCode.UNKNOWN: "UNAVAILABLE",
    grpc.StatusCode.OUT_OF_RANGE: "REQUEST_TOO_LARGE",
    grpc.StatusCode.UNIMPLEMENTED: "ROUTE_NOT_FOUND",
}


class RetinueError(Exception):
    """A call failed. `code` is stable, such as `SESSION_BUSY`; `message` gives the cause."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class WaitTimeoutError(RetinueError):
    """A `timeout=` has passed, and the run goes on. `run_id` is empty if the server had yet to name the run."""

    def __init__(self, message: str, run_id: str) -> None:
        super().__init__("DEADLINE_EXCEEDED", message)
        # Pickling calls the class with `args`.
        self.args = (message, run_id)
        self.run_id = run_id


def from_grpc(error: grpc.RpcError) -> RetinueError:
    status, message = error.code(), error.details() or ""
    return RetinueError(_reason(error) or _transport_code(status, message), message)


def _transport_code(status: grpc.StatusCode, message: str) -> str:
    # A proxy that drops a stream resets it, which gRPC files under INTERNAL or CANCELLED.
    if "RST_STREAM" in message:
        return "UNAVAILABLE"
    return _TRANSPORT_CODES.get(status, status.name)


def _reason(error: grpc.RpcError) -> str | None:
    trailers: Any = error.trailing_metadata()
    for key, value in trailers or ():
        if key == "grpc-status-details-bin":
            for detail in Status.FromString(value).details:
                info = ErrorInfo()
                if detail.Unpack(info) and info.domain == "retinue":
                    return info.reason
    return None
