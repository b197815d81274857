import os

import pytest
from playwright.sync_api import expect, sync_playwright

from mesh import BINARY, PATIENCE, Mesh
from model import Model

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM", "/usr/bin/chromium")
        yield playwright.chromium.launch(executable_path=path, args=["--no-proxy-server"])


@pytest.fixture
def mesh(tmp_path):
    if not BINARY.is_file():
        pytest.fail(f"{BINARY} does not exist; run `cargo build`, or set RETINUE_BIN")
    mesh = Mesh(tmp_path)
    yield mesh
    if mesh.child:
        mesh.kill()
        print(mesh.log.read_text())


@pytest.fixture
def model():
    with Model() as model:
        yield model


@pytest.fixture
def page(browser, mesh):
    """Fails its test on an uncaught error, a breach of the content security policy or a request to another host."""
    with browser.new_context(viewport={"width": 1360, "height": 850}, reduced_motion="reduce") as context:
        context.set_default_timeout(PATIENCE * 1000)
        faults = []
        context.add_init_script("addEventListener('securitypolicyviolation', (e) => reportError(e.violatedDirective))")
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("request", lambda request: request.url.startswith(mesh.url) or faults.append(request.url))
        yield context.new_page()
        assert faults == []
