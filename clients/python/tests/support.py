"""The real binary, and an extension beside it."""

import asyncio
import inspect
import json
import os
import queue
import re
import subprocess
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status

from retinue import AsyncSessionHandle

ROOT = Path(__file__).resolve().parents[3]
BINARY = Path(os.environ.get("RETINUE_BIN", ROOT / "target/debug/retinue")).resolve()
# Only a test that is going to fail waits this long.
PATIENCE = 60


def eventually(look):
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError("the awaited thing never happened")
        time.sleep(0.02)
    return found


class Process:
    """A server that logs `listening on URL`."""

    def __init__(self, command, log, env=None):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RETINUE_", "OTEL_"))}
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        self.log = log
        with log.open("w") as output:
            env = inherited | {"PATH": path} | (env or {})
            self.child = subprocess.Popen(command, cwd=log.parent, env=env, stdout=output, stderr=output)
        try:
            self.url = eventually(self._announced_url)
        except BaseException:
            self.kill()
            raise

    def _announced_url(self):
        if self.child.poll() is not None:
            raise RuntimeError(self.log.read_text())
        found = re.search(r"listening on (http://[\d.]+:\d+)\s", self.log.read_text())
        return found and found[1]

    def kill(self):
        self.child.kill()
        self.child.wait()


class Mesh:
    """`retinue serve` in a folder of its own. It keeps its address and database when it is started again."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {}
        self.url = "http://127.0.0.1:0"
        self.process = None

    def serve(self, script, agents=None, **config):
        """Serves each agent of `script` with the keys that `agents` has for it, unless that has `None`."""
        extra = {name: {} for name in script} | (agents or {})
        usual = {"model": "demo/script", "description": "An agent"}
        config["agents"] = {name: usual | keys for name, keys in extra.items() if keys is not None}
        config["providers"] = {"demo": {"api": "script", "file": "script.yaml"}} | config.get("providers", {})
        for name, content in (("retinue.yaml", config), ("script.yaml", script)):
            (self.folder / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
        return self.start()

    def start(self):
        command = [BINARY, "serve", "--listen", self.url.removeprefix("http://"), "--lease", "1s"]
        self.process = Process(command, self.folder / "retinue.log", self.env)
        self.url = self.process.url
        return self.url

    def restart(self):
        self.process.kill()
        self.start()


@contextmanager
def in_background(extension, address="127.0.0.1:0", **options):
    """Serves an extension from another thread, and gives its URL."""
    started = queue.Queue()
    done = threading.Event()

    async def serve():
        async with extension.serving(address, **options) as url:
            started.put(url)
            await asyncio.to_thread(done.wait)

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    try:
        yield started.get(timeout=PATIENCE)
    finally:
        done.set()
        thread.join()


@contextmanager
def stand_in(**handlers):
    """Serves RPCs of `RunService`, for answers that the real one gives only rarely, and gives its address."""
    with ThreadPoolExecutor() as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("retinue.v1.RunService", handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


def refuse(context, reason, code):
    """Fails a stand-in's call as Retinue would."""
    status = Status(code=code.value[0])
    status.details.add().Pack(ErrorInfo(reason=reason, domain="retinue"))
    context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
    context.abort(code, "")


class Synchronized:
    """An `AsyncClient` with the interface of a `Client`, so that one suite tests both."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        attribute = getattr(self._client, name)

        def method(*args, **kwargs):
            outcome = attribute(*args, **kwargs)
            if asyncio.iscoroutine(outcome):
                outcome = self._finish(outcome)
            if inspect.isasyncgen(outcome):
                return self._iterate(outcome)
            return Synchronized(outcome, self._runner) if isinstance(outcome, AsyncSessionHandle) else outcome

        return method if callable(attribute) else attribute

    def _finish(self, coroutine):
        # Python 3.11's runner formats its task's result, which for a large file takes half a minute.
        outcomes = []

        async def keep():
            outcomes.append(await coroutine)

        self._runner.run(keep())
        return outcomes[0]

    def _iterate(self, events):
        async def take():
            return await anext(events, None)

        while (event := self._runner.run(take())) is not None:
            yield event


def call(tool, **args):
    return {"calls": [{"tool": tool, "args": args}]}


def kind(event):
    return event.WhichOneof("kind")


RESULTS = {"text": "{results}"}
ECHO = {"text": "{input}"}
