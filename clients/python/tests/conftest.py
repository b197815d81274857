import asyncio
from contextlib import ExitStack

import pytest

from retinue import AsyncClient, Client, Extension
from support import BINARY, Mesh, Synchronized, in_background


@pytest.fixture(autouse=True)
def _no_ambient_key(monkeypatch):
    monkeypatch.delenv("RETINUE_API_KEY", raising=False)


@pytest.fixture
def mesh(tmp_path):
    if not BINARY.is_file():
        pytest.fail(f"{BINARY} does not exist; run `cargo build`, or set RETINUE_BIN")
    mesh = Mesh(tmp_path)
    yield mesh
    if mesh.process:
        mesh.process.kill()
        print(mesh.process.log.read_text())


@pytest.fixture(params=["sync", "asyncio"])
def connect(request):
    """Makes clients of one kind, then of the other."""
    with asyncio.Runner() as runner, ExitStack() as stack:

        def connect(url, **options):
            if request.param == "sync":
                return stack.enter_context(Client(url, **options))
            client = Synchronized(AsyncClient(url, **options), runner)
            stack.callback(client.close)
            return client

        yield connect


@pytest.fixture
def ext():
    return Extension()


@pytest.fixture
def launch(mesh, ext):
    """Serves `ext` as `ops` and a mesh that uses it, and returns a client."""
    with ExitStack() as stack:

        def launch(script, agents=None, *, ops=None, token=None, **config):
            url = stack.enter_context(in_background(ext, token=token))
            extensions = {"ops": {"url": url, **(ops or {})}}
            return stack.enter_context(Client(mesh.serve(script, agents, extensions=extensions, **config)))

        yield launch
