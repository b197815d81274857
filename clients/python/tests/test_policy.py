import json

import pytest

from retinue import (
    Block,
    Deny,
    FinishReason,
    Message,
    ReplaceArguments,
    ReplaceResult,
    Rewrite,
    Role,
    RunState,
    SupplyResult,
)
from support import ECHO, RESULTS, call


@pytest.fixture
def refunds(ext):
    """The amounts that the `refund` tool was called with."""
    amounts = []

    @ext.tool
    def refund(amount: int):
        amounts.append(amount)
        return f"refunded {amount}"

    return amounts


REFUND = {"lead": [call("refund", amount=49), RESULTS]}


def test_the_six_hooks_see_a_run_in_order(ext, launch, refunds):
    seen = []

    @ext.before_model
    def before(request, context):
        seen.append(f"{context.agent} reads {request.messages[0].content}")

    @ext.after_model
    async def after(request):
        seen.append(f"calls {request.reply.tool_calls[0].name}")

    @ext.before_tool
    def checking(request):
        seen.append(f"before {request.call.name}")

    @ext.after_tool
    def checked(request):
        seen.append(f"after {request.call.name}: {request.result}")

    @ext.on_handoff
    def passed(request):
        seen.append(f"to {request.handoff.to}")

    @ext.on_run_end
    def ended(request):
        seen.append(f"ends with {request.text}")

    hooks = {"before_model": "ops/before", "after_model": "ops/after", "on_handoff": "ops/passed"}
    hooks |= {"before_tool": ["ops/checking"], "after_tool": "ops/checked", "on_run_end": "ops/ended"}
    script = {"lead": [call("refund", amount=1), call("transfer_to_desk")], "desk": [{"text": "Bye."}]}
    launch(script, {"lead": {"tools": ["ops/refund"], "handoffs": ["desk"], "hooks": hooks}}).run("lead", "Go.")
    expected = ["lead reads Go.", "calls refund", "before refund", "after refund: refunded 1"]
    assert seen[:6] == [*expected, "lead reads Go.", "calls transfer_to_desk"]
    assert seen.index("to desk") < seen.index("ends with Bye.") == len(seen) - 1


@pytest.mark.parametrize(
    ("action", "answer", "amounts"),
    [
        (None, "refunded 49", [49]),
        (Deny("not today"), "not today", []),
        (ReplaceArguments({"amount": 20}), "refunded 20", [20]),
        (SupplyResult({"cached": True}), '{"cached":true}', []),
    ],
)
def test_a_hook_decides_what_becomes_of_a_call(ext, launch, refunds, action, answer, amounts):
    @ext.before_tool
    def audit(request):
        return action

    client = launch(REFUND, {"lead": {"tools": ["ops/*"], "hooks": {"before_tool": "ops/audit"}}})
    assert answer in client.run("lead", "Go.").text
    assert refunds == amounts


def test_a_hook_replaces_a_result(ext, launch, refunds):
    @ext.after_tool
    def redact(request):
        return ReplaceResult(request.result.replace("49", "**"))

    client = launch(REFUND, {"lead": {"tools": ["ops/*"], "hooks": {"after_tool": "ops/redact"}}})
    assert client.run("lead", "Go.").text == "refunded **"


@pytest.mark.parametrize(("hook", "cause"), [("broken", "the audit log is full"), ("missing", "missing")])
def test_a_hook_that_raises_or_is_missing_ends_the_run(ext, launch, refunds, hook, cause):
    @ext.before_tool
    def broken(request):
        raise OSError("the audit log is full")

    run = launch(REFUND, {"lead": {"tools": ["ops/*"], "hooks": {"before_tool": f"ops/{hook}"}}}).run("lead", "Go.")
    assert (run.finish_reason, refunds) == (FinishReason.FINISH_REASON_ERROR, [])
    assert cause in run.error.message


@pytest.mark.parametrize("stage", ["input", "output"])
def test_a_guardrail_passes_rewrites_blocks_and_fails_closed(ext, launch, stage):
    @ext.guardrail
    def moderate(request):
        return {"fine": None, "rude": Rewrite("polite"), "banned": Block("off topic"), "vague": False}[request.text]

    client = launch({"lead": [ECHO]}, {"lead": {"guardrails": [{"on": stage, "extension": "ops/moderate"}]}})
    assert [client.run("lead", text).text for text in ("fine", "rude")] == ["fine", "polite"]
    blocked = [client.run("lead", text) for text in ("banned", "vague", "raises")]
    assert [run.finish_reason for run in blocked] == [FinishReason.FINISH_REASON_GUARDRAIL] * 3
    assert "off topic" in blocked[0].error.message


def test_a_condition_enables_a_handoff_and_a_filter_chooses_what_it_carries(ext, launch):
    @ext.condition
    def is_pro(variables):
        return variables["metadata"]["plan"] == "pro"

    @ext.input_filter
    def summary(request):
        yield Message(role=Role.ROLE_USER, content=f"Summary: {request.messages[0].content}")

    handoff = {"agent": "desk", "enabled": {"extension": "ops/is_pro"}, "input_filter": {"extension": "ops/summary"}}
    client = launch({"lead": [call("transfer_to_desk"), RESULTS], "desk": [ECHO]}, {"lead": {"handoffs": [handoff]}})
    run = client.run("lead", "Help.", metadata={"plan": "pro"})
    assert (run.agent_name, run.text) == ("desk", "Summary: Help.")
    assert client.run("lead", "Help.", metadata={"plan": "free"}).agent_name == "lead"
    assert client.run("lead", "The condition raises.").agent_name == "lead"


def test_conditions_gate_and_decide_approvals(ext, launch, refunds):
    @ext.condition
    def is_large(variables):
        return variables["args"]["amount"] > 20

    @ext.condition
    async def review(variables, context):
        return context.metadata["verdict"]

    agents = {"lead": {"tools": ["ops/*"], "approve": {"extension": "ops/review"}}}
    client = launch(REFUND, agents, ops={"tools": {"refund": {"needs_approval": {"extension": "ops/is_large"}}}})
    runs = [client.run("lead", "Go.", metadata={"verdict": word}) for word in ("approve", "reject", "ask", "nonsense")]
    assert [run.state for run in runs] == [RunState.RUN_STATE_DONE] * 2 + [RunState.RUN_STATE_PAUSED] * 2
    assert refunds == [49]
    assert json.loads(runs[2].pending_approvals[0].arguments_json) == {"amount": 49}


def test_a_catalog_defines_a_subagent_or_names_a_configured_one(ext, launch, refunds):
    @ext.catalog
    def experts(context):
        return {context.metadata["expert"]: "Knows things"}

    @experts.resolver
    async def define(name):
        return {"model": "demo/script", "instructions": "Refund.", "tools": ["ops/refund"]} if name == "clerk" else None

    def delegate(name):
        return call("task", agent=name, description="d", prompt="p") | {"when": name}

    script = {
        "lead": [delegate("clerk"), delegate("aide"), RESULTS],
        "clerk": REFUND["lead"],
        "aide": [{"text": "Aided."}],
    }
    client = launch(script, {"lead": {"subagents": {"catalog": "ops/experts"}}, "clerk": None})
    assert "refunded 49" in client.run("lead", "clerk", metadata={"expert": "clerk"}).text
    assert "Aided." in client.run("lead", "aide", metadata={"expert": "aide"}).text
    assert client.run("lead", "The listing raises.").finish_reason == FinishReason.FINISH_REASON_ERROR
