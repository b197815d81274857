"""What an extension puts on the wire, where the mesh would not show it."""

import asyncio
import concurrent.futures
import functools
import json
import sys
from contextlib import ExitStack
from typing import Annotated, Literal

import grpc
import pytest
from pydantic import Field

from retinue import Block, Context, Deny
from retinue.v1 import extension_pb2 as wire
from retinue.v1.extension_pb2_grpc import ExtensionServiceStub
from support import PATIENCE, in_background


@pytest.fixture
def dial(ext):
    with ExitStack() as stack:

        def dial(**options):
            address = stack.enter_context(in_background(ext, **options)).removeprefix("http://")
            return ExtensionServiceStub(stack.enter_context(grpc.insecure_channel(address)))

        yield dial


def status(rpc, request, **options):
    return rpc.future(request, **options).code()


def test_a_tool_is_described_by_its_hints_and_docstring(ext, dial):
    @ext.tool(read_only=True)
    def search(json: Annotated[str, Field(description="A query")], context: Context, order: "Literal['a', 'z']" = "a"):
        """Finds things.

        Quickly.
        """

    [tool] = dial().ListTools(wire.ListToolsRequest()).tools
    assert (tool.name, tool.description) == ("search", "Finds things.\n\nQuickly.")
    assert (tool.read_only, tool.idempotent) == (True, False)
    assert json.loads(tool.input_schema_json) == {
        "type": "object",
        "additionalProperties": False,
        "required": ["json"],
        "properties": {
            "json": {"type": "string", "description": "A query"},
            "order": {"type": "string", "enum": ["a", "z"], "default": "a"},
        },
    }


def test_a_tool_without_parameters_takes_an_object(ext, dial):
    @ext.tool
    def ping():
        return "pong"

    stub = dial()
    assert json.loads(stub.ListTools(wire.ListToolsRequest()).tools[0].input_schema_json)["type"] == "object"
    assert stub.CallTool(wire.CallToolRequest(name="ping")).result == "pong"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ('{"how": 1}', "Invalid arguments: how: "),
        ("{", "Invalid JSON"),
        ('{"how": "exit"}', "exited with 3"),
        ('{"how": "exhaust"}', "StopIteration"),
        ('{"how": "opaque"}', "Unable to serialize"),
    ],
)
def test_whatever_goes_wrong_in_a_tool_is_an_error_result(ext, dial, arguments, cause):
    @ext.tool
    def misbehave(how: str):
        return {"exit": lambda: sys.exit(3), "exhaust": lambda: next(iter(())), "opaque": object}[how]()

    response = dial().CallTool(wire.CallToolRequest(name="misbehave", arguments_json=arguments))
    assert response.is_error
    assert cause in response.result


@pytest.mark.parametrize("name", ["in_a_thread", "on_the_loop"])
@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (TimeoutError(), "TimeoutError"),
        (grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, grpc.aio.Metadata(), grpc.aio.Metadata()), "UNAVAILABLE"),
        (asyncio.CancelledError(), "CancelledError"),
        (concurrent.futures.CancelledError(), "CancelledError"),
        (GeneratorExit(), "GeneratorExit"),
        (BaseExceptionGroup("workers", [SystemExit(3)]), "workers"),
        (OSError("no caf\udce9.txt"), r"no caf\udce9.txt"),
    ],
)
def test_no_exception_looks_like_an_outage(ext, dial, name, error, cause):
    def in_a_thread(request=None):
        raise error

    async def on_the_loop(request=None):
        raise error

    for function in (in_a_thread, on_the_loop):
        ext.tool(ext.before_tool(function))
    stub = dial()
    hook = stub.BeforeTool.future(wire.BeforeToolRequest(name=name), timeout=PATIENCE)
    assert hook.code() == grpc.StatusCode.INTERNAL
    assert cause in hook.details()
    response = stub.CallTool(wire.CallToolRequest(name=name), timeout=PATIENCE)
    assert response.is_error
    assert cause in response.result


@pytest.mark.parametrize("name", ["cancels_itself", "exits_while_yielding", "interrupts_its_thread"])
def test_a_function_cannot_drop_its_call_or_stop_the_server(ext, dial, name):
    @ext.input_filter
    async def cancels_itself(request):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    @ext.input_filter
    def exits_while_yielding(request):
        yield sys.exit(3)

    @ext.input_filter
    def interrupts_its_thread(request):
        raise KeyboardInterrupt

    assert status(dial().FilterInput, wire.FilterInputRequest(name=name), timeout=PATIENCE) == grpc.StatusCode.INTERNAL


def test_an_async_function_may_be_behind_a_plain_decorator(ext, dial):
    async def moderate(request):
        return Block("")

    ext.guardrail(functools.wraps(moderate)(lambda request: moderate(request)))
    assert dial().CheckGuardrail(wire.CheckGuardrailRequest(name="moderate")).WhichOneof("action") == "block"


def test_a_name_is_only_found_for_its_own_rpc(ext, dial):
    @ext.before_tool
    def audit(request):
        return None

    stub = dial()
    assert status(stub.BeforeTool, wire.BeforeToolRequest(name="audit")) == grpc.StatusCode.OK
    assert status(stub.AfterTool, wire.AfterToolRequest(name="audit")) == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize(
    ("decorator", "rpc", "value"),
    [
        ("before_model", "BeforeModel", Deny("only for calls")),
        ("before_tool", "BeforeTool", False),
        ("before_tool", "BeforeTool", Deny(None)),
        ("after_tool", "AfterTool", "bare text"),
        ("guardrail", "CheckGuardrail", Block(None)),
        ("input_filter", "FilterInput", None),
        ("input_filter", "FilterInput", ["not a message"]),
    ],
)
def test_an_unexpected_return_value_lets_nothing_through(ext, dial, decorator, rpc, value):
    def policy(request):
        return value

    getattr(ext, decorator)(policy)
    assert status(getattr(dial(), rpc), getattr(wire, f"{rpc}Request")(name="policy")) == grpc.StatusCode.INTERNAL


@pytest.mark.parametrize("header", [None, "Bearer wrong", "secret"])
def test_a_call_without_the_token_is_refused(dial, header):
    metadata = [("authorization", header)] if header else []
    refusal = status(dial(token="secret").ListTools, wire.ListToolsRequest(), metadata=metadata)
    assert refusal == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(("address", "token"), [("0.0.0.0:0", None), ("[::]:0", None), ("127.0.0.1:0", "")])
def test_serving_beyond_loopback_takes_a_real_token(ext, monkeypatch, address, token):
    monkeypatch.setattr(grpc.aio, "server", lambda **_: pytest.fail("it was about to listen"))
    with pytest.raises(ValueError, match="token"):
        ext.serve(address, token=token)


def test_a_port_is_never_shared(ext):
    with in_background(ext) as url, pytest.raises(RuntimeError, match="bind"):
        ext.serve(url.removeprefix("http://"))


def test_mistakes_are_refused_when_a_function_is_decorated(ext):
    def audit(request):
        return None

    ext.before_tool(audit)
    with pytest.raises(ValueError, match="already"):
        ext.before_tool(audit)
    with pytest.raises(TypeError, match="must take the CheckGuardrailRequest"):
        ext.guardrail(lambda: None)
    with pytest.raises(TypeError, match="keywords"):
        ext.tool(lambda *words: None)
