"""The real binary, in a folder of its own."""

import json
import os
import re
import subprocess
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BINARY = Path(os.environ.get("RETINUE_BIN", ROOT / "target/debug/retinue")).resolve()
# Only a test that is going to fail waits this long.
PATIENCE = 60

HOSTILE = "<img src=x onerror=window.hit=1><script>window.hit=1</script><a href=javascript:hit=1>x</a>"
REFUND = {
    "description": "Refunds a charge",
    "input": {"type": "object", "properties": {"amount": {"type": "number"}}, "required": ["amount"]},
    "command": ["cat"],
    "needs_approval": "always",
}


def calls(tool, **args):
    return {"calls": [{"tool": tool, "args": args}]}


def tasks(agent, prompts, **args):
    each = [{"agent": agent, "prompt": prompt, "description": prompt, **args} for prompt in prompts]
    return {"calls": [{"tool": "task", "args": args} for args in each]}


def key_of(principal):
    return f"{principal}-0123456789abcdef0123456789abcdef"


def eventually(look):
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError("the awaited thing never happened")
        time.sleep(0.02)
    return found


class Mesh:
    """`retinue serve`. It keeps its address and database when it is started again."""

    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "retinue.log"
        self.url = "http://127.0.0.1:0"
        self.child = None
        self.key = None

    def serve(self, script, agents=None, *, providers=None, **config):
        """Serves each agent of `script` or `agents`, with the keys that `agents` has for it."""
        extra = {name: {} for name in script} | (agents or {})
        usual = {"model": "demo/script", "description": "An agent"}
        config["agents"] = {name: usual | keys for name, keys in extra.items()}
        config["providers"] = {"demo": {"api": "script", "file": "script.yaml"}} | (providers or {})
        for name, content in (("retinue.yaml", config), ("script.yaml", script)):
            (self.folder / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
        self.start()

    def serve_clerk(self, **config):
        """Serves an agent whose refund of 49 waits for a person."""
        script = {"clerk": [calls("refund", amount=49), {"text": "Outcome: {results}"}]}
        self.serve(script, {"clerk": {"tools": ["refund"]}}, tools={"refund": REFUND}, **config)

    def auth(self, keys):
        """The `auth` section for these principals, each with the settings given and the key that `key_of` gives."""
        for principal in keys:
            (self.folder / principal).write_text(key_of(principal))
        return {"api_keys": {principal: {"key_file": principal} | settings for principal, settings in keys.items()}}

    def acting_as(self, principal):
        self.key = key_of(principal)
        return self

    def start(self):
        command = [BINARY, "serve", "--listen", self.url.removeprefix("http://")]
        ambient = re.compile(r"RETINUE_.*|OTEL_.*|.*_proxy", re.IGNORECASE)
        env = {name: value for name, value in os.environ.items() if not ambient.fullmatch(name)}
        with self.log.open("w") as output:
            self.child = subprocess.Popen(command, cwd=self.folder, env=env, stdout=output, stderr=output)
        self.url = eventually(self._announced_url)

    def _announced_url(self):
        if self.child.poll() is not None:
            raise RuntimeError(self.log.read_text())
        found = re.search(r"listening on (http://[\d.]+:\d+)\s", self.log.read_text())
        return found and found[1]

    def kill(self):
        self.child.kill()
        self.child.wait()

    def call(self, rpc, **request):
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        post = urllib.request.Request(f"{self.url}/retinue.v1.{rpc}", json.dumps(request).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(post, timeout=PATIENCE) as reply:
            return json.load(reply)

    def run(self, agent, message="Go", **request):
        """Waits until the run is done or paused."""
        return self.call("RunService/Run", agent=agent, input=message, **request)["run"]

    def start_run(self, agent, message="Go"):
        return self.call("RunService/StartRun", agent=agent, input=message)["run"]

    def decisions(self):
        approvals = self.call("ApprovalService/ListApprovals", includeSettled=True)["approvals"]
        return [approval.get("decision") for approval in approvals]

    def at(self, route):
        return f"{self.url}/console/#/{route}"
