"""An agent uses a server that is built on the official MCP SDK."""

import asyncio
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.anyio

SERVER = [sys.executable, str(Path(__file__).with_name("shop_server.py"))]
# It exits at `server/discover`, as some older servers do, and so is spoken to in the older revision.
ONLY_INITIALIZE = 'read -r line; case $line in *discover*) exit 1 ;; esac; { echo "$line"; cat; } | "$@"'


async def past_approval(retinue, approval):
    """The run, once it is done or paused for another approval."""
    async with asyncio.timeout(60):
        while True:
            run = (await retinue.rpc("RunService/GetRun", runId=approval["runId"]))["run"]
            pending = {other["id"] for other in run.get("pendingApprovals", [])}
            if run["state"] == "RUN_STATE_DONE" or pending - {approval["id"]}:
                return run
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("command", [SERVER, ["sh", "-c", ONLY_INITIALIZE, "sh", *SERVER]], ids=["stateless", "older"])
async def test_a_servers_form_becomes_questions(retinue, command):
    retinue.mcp_servers["shop"] = {"command": command}
    retinue.agent("clerk", [{"calls": [{"tool": "print_photo"}]}, {"text": "{results}"}], tools=["shop/*"])
    retinue.start()
    run = (await retinue.rpc("RunService/Run", agent="clerk", input="go"))["run"]
    for options, answer in [(None, "2"), (["plain", "glossy"], "glossy")]:
        (approval,) = run["pendingApprovals"]
        assert "What should be printed?" in approval["question"]["text"]
        assert approval["question"].get("options") == options
        await retinue.rpc("ApprovalService/DecideApproval", approvalId=approval["id"], answer=answer)
        run = await past_approval(retinue, approval)
    assert run["text"] == "2 on glossy"
