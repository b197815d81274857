"""examples/on-call, and the manual's programs against it."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from retinue import Client
from support import ECHO, PATIENCE, ROOT, Process, eventually, kind

EXAMPLE = ROOT / "examples/on-call"
ROLLED_BACK = "payments now runs 2.3.9."


@pytest.fixture
def ops(mesh):
    """Serves the example with one address changed, since tests own no fixed port."""
    ops = Process([sys.executable, EXAMPLE / "ops.py", "127.0.0.1:0"], mesh.folder / "ops.log")
    try:
        shutil.copy(EXAMPLE / "script.yaml", mesh.folder)
        config = (EXAMPLE / "retinue.yaml").read_text().replace("http://127.0.0.1:50051", ops.url)
        (mesh.folder / "retinue.yaml").write_text(config)
        mesh.start()
        yield ops
    finally:
        ops.kill()


def test_the_example_rolls_back_once_approved(mesh, ops):
    events = []
    with Client(mesh.url) as client:
        for event in client.stream("lead", "Checkout is failing."):
            events.append(event)
            if kind(event) == "approval_requested":
                client.approve(event.approval_requested.id)

    assert [event for event in events if kind(event) in ("tool_error", "error")] == []
    assert [event.approval_requested.tool_name for event in events if kind(event) == "approval_requested"] == [
        "roll_back"
    ]
    results = {event.tool_done.tool_name: event.tool_done.result for event in events if kind(event) == "tool_done"}
    assert json.loads(results["get_current_time"])["timezone"] == "UTC"
    assert json.loads(results["read_metrics"])["running"] == "2.4.0"
    assert events[-1].run_done.text.endswith(ROLLED_BACK)
    audited = {json.loads(line)["tool"] for line in ops.log.read_text().splitlines() if line.startswith("{")}
    assert audited >= {"get_current_time", "list_alerts", "roll_back"}


def test_the_hook_of_the_example_refuses_a_rollback_during_a_freeze(mesh, ops):
    with Client(mesh.url) as client:
        assert "Releases are frozen." in client.run("lead", "Checkout is failing.", metadata={"freeze": "true"}).text


def command_for(heading, mesh):
    section = (ROOT / "docs/python.md").read_text(encoding="utf-8").split(f"## {heading}\n")[1]
    program = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1].replace("Client()", f"Client({mesh.url!r})")
    return [sys.executable, "-u", "-c", program]


def output_of(heading, mesh):
    command = command_for(heading, mesh)
    return subprocess.check_output(command, input="y\n", text=True, timeout=PATIENCE, cwd=mesh.folder)


@pytest.mark.parametrize("heading", ["A first program", "Streaming", "Retrying a run", "Approvals"])
def test_the_programs_in_the_manual_run(mesh, ops, heading):
    assert ROLLED_BACK in output_of(heading, mesh)


def test_the_programs_in_the_manual_that_need_no_tools_run(mesh):
    mesh.serve({"lead": [ECHO]})
    assert sorted(output_of("Files", mesh).splitlines()) == ["errors.log 21", "runbook.md 17"]
    assert output_of("History", mesh) == "And now?\n"
    assert output_of("Sessions", mesh).splitlines()[-2:] == ["What about search?", "2"]
    assert " lead " in output_of("Usage", mesh)


def test_the_endless_program_in_the_manual_runs(mesh):
    mesh.serve({"lead": [ECHO]})
    command = command_for("Watching all runs", mesh)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=mesh.folder) as program:
        try:
            eventually((mesh.folder / "cursor.txt").exists)
            with Client(mesh.url) as client:
                assert client.run("lead", "hi").id in program.stdout.readline()
        finally:
            program.kill()
