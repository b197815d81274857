"""A `retinue serve` for each test, with a team that plays a script."""

import json
import os
import re
import subprocess
from pathlib import Path

import httpx
import pytest

BINARY = os.environ.get("RETINUE_BIN", str(Path(__file__).parents[3] / "target/debug/retinue"))


class Retinue:
    def __init__(self, folder):
        self.folder, self.process, self.url = folder, None, ""
        self.tools = {"pay": {"command": ["cat"], "needs_approval": "always"}, "pause": {"command": ["true"]}}
        self.agents, self.script, self.mcp_servers = {}, {}, {}

    def agent(self, name, replies, **options):
        self.agents[name] = {"model": "s/m", "description": f"About {name}", **options}
        self.script[name] = replies

    def write(self):
        config = {"providers": {"s": {"api": "script", "file": "s.yaml"}}, "tools": self.tools, "agents": self.agents}
        config["mcp_servers"] = self.mcp_servers
        (self.folder / "retinue.yaml").write_text(json.dumps(config))
        (self.folder / "s.yaml").write_text(json.dumps(self.script))

    def start(self):
        self.write()
        command = [BINARY, "serve", "--listen", "127.0.0.1:0"]
        self.process = subprocess.Popen(command, cwd=self.folder, stderr=subprocess.PIPE, text=True)
        # After a crash, it first logs the tasks that it takes back.
        said = []
        for line in self.process.stderr:
            said.append(line)
            if "listening on" in line:
                break
        else:
            raise RuntimeError("".join(said))
        self.url = re.search(r"http://\S+", line)[0]
        return self.url

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None

    async def rpc(self, method, **body):
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            return (await http.post(f"{self.url}/retinue.v1.{method}", json=body)).raise_for_status().json()


@pytest.fixture
def retinue(tmp_path):
    server = Retinue(tmp_path)
    after = {"text": "{results}"}
    server.agent("echo", [{"text": "You said {input}", "delay": "100ms"}])
    slow = [{"calls": [{"tool": "pause"}], "delay": "200ms"}, {"text": "never", "delay": "10m"}]
    server.agent("slow", slow, tools=["pause"])
    server.agent("payer", [{"calls": [{"tool": "pay", "args": {"amount": 5}}]}, after], tools=["pay"])
    question = {"tool": "ask_question", "args": {"question": "Which colour?"}}
    server.agent("asker", [{"calls": [question]}, after], ask_question=True)
    server.agent("slow_after_asking", [{"calls": [question]}, *slow], ask_question=True, tools=["pause"])
    yield server
    server.kill()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
