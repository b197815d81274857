//! Going on with a run that failed or was cancelled.

use crate::support::*;

scenarios![
    a_failed_run_goes_on_from_its_last_step_without_a_session,
    a_cancelled_tree_repeats_nothing_that_had_finished,
    a_call_that_was_sent_is_repeated_only_if_somebody_says_so,
    an_answer_whose_hook_failed_is_not_asked_for_again,
    background_tasks_go_on_unless_the_model_cancelled_them,
    only_the_owner_retries_and_only_what_can_go_on,
    the_command_line_retries_and_follows,
    retention_deletes_a_run_with_its_retry,
    sub_agents_that_the_same_fault_stopped_go_on,
    a_resumed_task_stays_under_the_agent_that_started_it,
    a_yes_to_one_call_does_not_cover_another_that_was_waiting,
    a_task_that_never_began_gets_its_prompt_as_the_guardrails_left_it,
    a_reply_with_too_many_calls_is_not_taken_for_an_answer,
];

async fn retry(s: &mut Scenario, id: &str) -> String {
    let retried = s.rpc("RunService/RetryRun", json!({ "runId": id })).await;
    assert_eq!(retried["run"]["retryOf"], id);
    text(&retried["run"]["id"]).to_owned()
}

async fn cancel(s: &mut Scenario, id: &str) {
    s.rpc("RunService/CancelRun", json!({ "runId": id })).await;
    s.finished(id).await;
}

/// A lead that pays, is refused its next step once, and then answers.
fn failing_lead(s: &mut Scenario) {
    s.tool("pay", json!({}));
    let replies = [
        calls([call("pay", json!({}))]),
        Answer::refusal(400, "no"),
        say("done"),
    ];
    s.agent(
        "lead",
        json!({ "tools": ["pay"], "max_steps": 2 }),
        in_turn(replies),
    );
}

async fn a_failed_run_goes_on_from_its_last_step_without_a_session(mut s: Scenario) {
    failing_lead(&mut s);
    let failed = s.run("go", json!({ "metadata": { "order": "7" } })).await;
    let id = retry(&mut s, text(&failed["id"])).await;
    let run = s.finished(&id).await;
    assert_eq!((&run["text"], &run["steps"]), (&json!("done"), &json!(2)));
    assert_eq!(run["metadata"]["order"], "7");
    assert_eq!(run["usage"]["modelCalls"], 1);
    let asked = s.asked("lead");
    assert_eq!(asked[2].messages, asked[1].messages);
    assert_eq!(s.hits("pay").len(), 1);

    assert_eq!(
        retry(&mut s, text(&failed["id"])).await,
        id,
        "a run has one retry"
    );
    assert_eq!(
        s.get_run(text(&failed["id"])).await["finishReason"],
        "FINISH_REASON_ERROR"
    );
}

async fn a_cancelled_tree_repeats_nothing_that_had_finished(mut s: Scenario) {
    let gate = Gate::default();
    s.tool("pay", json!({}));
    s.agent("quick", json!({}), |_| say("quick result"));
    let slow = steps([
        calls([call("pay", json!({}))]),
        gate.then(say("slow result")),
    ]);
    s.agent("slow", json!({ "tools": ["pay"] }), slow);
    let lead = steps([calls([task("quick", "x"), task("slow", "y")]), say("done")]);
    s.agent("lead", json!({ "subagents": ["quick", "slow"] }), lead);
    let mut response = s.open_chat("go").await;
    Reply::read_until(&mut response, "[sub-agent 'quick'").await;
    s.until_asked("slow", 2).await;
    let runs = s.rpc("RunService/ListRuns", json!({})).await;
    let first = text(&runs["runs"][0]["id"]);
    cancel(&mut s, first).await;

    // A retry can be cancelled and retried in its turn.
    let second = retry(&mut s, first).await;
    s.until_asked("slow", 3).await;
    cancel(&mut s, &second).await;
    gate.open();
    let third = retry(&mut s, &second).await;
    assert_eq!(s.finished(&third).await["text"], "done");

    assert_eq!(
        (
            s.asked("quick").len(),
            s.hits("pay").len(),
            s.asked("lead").len()
        ),
        (1, 1, 2)
    );
    assert_eq!(s.last("slow").users, ["y"]);
    let last = s.last("lead");
    assert_eq!(last.users, ["go"]);
    assert!(
        last.results[0].starts_with("quick result") && last.results[1].starts_with("slow result")
    );
    s.chat("more").await;
    assert_eq!(
        s.asked("lead")[2].messages[..4],
        last.messages[..],
        "the session goes on from the retry"
    );
}

async fn a_call_that_was_sent_is_repeated_only_if_somebody_says_so(mut s: Scenario) {
    let gate = Gate::default();
    let paid = gate.then(Answer::plain("paid"));
    s.tool_with("pay", json!({}), move |_| paid.clone());
    s.tool("refund", json!({ "needs_approval": "always" }));
    let wanted = calls([call("pay", json!({})), call("refund", json!({}))]);
    s.agent(
        "lead",
        json!({ "tools": ["pay", "refund"] }),
        steps([wanted, say("done")]),
    );
    let first = s.start_run("go").await;
    s.until_hit("pay", 1).await;
    cancel(&mut s, &first).await;
    gate.open();

    let id = retry(&mut s, &first).await;
    let approvals = until("two approvals", async || {
        Some(s.inbox().await).filter(|inbox| inbox.len() == 2)
    })
    .await;
    assert_eq!(
        pluck(&approvals, "kind"),
        json!(["APPROVAL_KIND_OUTCOME_UNKNOWN", "APPROVAL_KIND_TOOL"])
    );
    assert_eq!(s.hits("pay").len(), 1);
    for approval in approvals {
        s.rpc(
            "ApprovalService/DecideApproval",
            json!({ "approvalId": approval["id"], "approved": true }),
        )
        .await;
    }
    s.finished(&id).await;
    assert_eq!(s.last("lead").results, ["paid", "refund ok"]);
    let payments = s.hits("pay");
    assert_eq!(
        payments[0].header("idempotency-key"),
        payments[1].header("idempotency-key")
    );
}

async fn an_answer_whose_hook_failed_is_not_asked_for_again(mut s: Scenario) {
    let has_failed = std::sync::atomic::AtomicBool::new(false);
    let ops = Extension::start(move |rpc, _| {
        if rpc == "on_run_end" && !has_failed.swap(true, std::sync::atomic::Ordering::SeqCst) {
            return json!("fail");
        }
        Value::Null
    });
    s.config["extensions"]["ops"] = json!({ "url": ops.url });
    s.agent(
        "lead",
        json!({ "hooks": { "after_model": "ops/f", "on_run_end": "ops/f" } }),
        |_| say("done"),
    );
    let failed = s.run("go", json!({})).await;
    assert_eq!(failed["error"]["code"], "HOOK_FAILED");
    let id = retry(&mut s, text(&failed["id"])).await;
    let run = s.finished(&id).await;
    assert_eq!(
        (&run["finishReason"], &run["text"]),
        (&json!("FINISH_REASON_STOP"), &json!("done"))
    );
    assert_eq!((s.asked("lead").len(), ops.got("on_run_end").len()), (1, 2));
    assert_eq!(ops.got("after_model").len(), 1);
}

async fn background_tasks_go_on_unless_the_model_cancelled_them(mut s: Scenario) {
    let gate = Gate::default();
    s.agent("kept", json!({}), steps([gate.then(say("kept result"))]));
    s.agent("dropped", json!({}), |_| Gate::default().then(say("never")));
    let in_background = |agent| task_with(agent, "x", json!({ "background": true }));
    let replies = [
        calls([in_background("kept"), in_background("dropped")]),
        calls([call("agent_cancel", json!({ "taskId": "task_2" }))]),
        Answer::refusal(400, "no"),
        calls([call(
            "agent_await",
            json!({ "taskIds": ["task_1", "task_2"] }),
        )]),
        say("done"),
    ];
    s.agent(
        "lead",
        json!({ "subagents": ["kept", "dropped"] }),
        in_turn(replies),
    );
    let failed = s.run("go", json!({})).await;
    gate.open();
    let id = retry(&mut s, text(&failed["id"])).await;
    assert_eq!(s.finished(&id).await["text"], "done");
    let awaited = s.last("lead").result(0);
    assert_eq!(
        pluck(items(&awaited["tasks"]), "status"),
        json!(["done", "cancelled"])
    );
}

async fn only_the_owner_retries_and_only_what_can_go_on(mut s: Scenario) {
    let gate = Gate::default();
    s.agent("lead", json!({}), move |asked| match asked.input() {
        "fail" => Answer::refusal(400, "no"),
        "hang" => gate.then(say("never")),
        _ => say("done"),
    });
    s.key("owner", json!({}));
    s.key("other", json!({ "scopes": ["run", "inspect"] }));
    s.key("admin", json!({ "scopes": ["admin", "inspect"] }));
    s.key(
        "blind",
        json!({ "scopes": ["admin"], "principal": "owner" }),
    );
    let refusal = async |s: &mut Scenario, run: &Value| {
        let reply = s
            .try_rpc("RunService/RetryRun", json!({ "runId": run["id"] }))
            .await;
        assert!(reply.status >= 400, "{}", reply.body);
        reply.body
    };
    let in_session = json!({ "sessionId": "s" });
    let failed = s.call_as("owner").run("fail", in_session.clone()).await;
    let answered = s.run("go", in_session).await;
    assert_contains(refusal(&mut s, &failed).await, "no longer the last");
    assert_contains(refusal(&mut s, &answered).await, "ended as `stop`");

    let start = json!({
        "agent": "lead",
        "input": "hang",
        "sessionId": "s",
        "ifBusy": "BUSY_POLICY_QUEUE",
    });
    let running = s.rpc("RunService/StartRun", start.clone()).await["run"].take();
    let queued = s.rpc("RunService/StartRun", start).await["run"].take();
    cancel(&mut s, text(&queued["id"])).await;
    assert_contains(refusal(&mut s, &running).await, "has not ended");
    assert_contains(
        refusal(&mut s, &queued).await,
        "before its message was stored",
    );

    let failed = s.run("fail", json!({})).await;
    assert_contains(refusal(s.call_as("other"), &failed).await, "RUN_NOT_FOUND");
    assert_contains(refusal(s.call_as("blind"), &failed).await, "scope");
    let id = retry(s.call_as("admin"), text(&failed["id"])).await;
    assert_eq!(s.call_as("owner").get_run(&id).await["principal"], "owner");
}

async fn the_command_line_retries_and_follows(mut s: Scenario) {
    failing_lead(&mut s);
    let database = s.database();
    let failed = s
        .cli(
            &["run", "lead", "go", "--json", "--database", &database],
            "",
        )
        .await;
    let failed: Value = serde_json::from_str(&failed.stdout).unwrap();
    let retried = s
        .cli(
            &[
                "runs",
                "retry",
                text(&failed["id"]),
                "--database",
                &database,
            ],
            "",
        )
        .await;
    assert_eq!(
        (retried.code, retried.stdout.trim()),
        (0, "done"),
        "{retried:?}"
    );
}

async fn retention_deletes_a_run_with_its_retry(mut s: Scenario) {
    failing_lead(&mut s);
    let failed = s.run("go", json!({})).await;
    let id = retry(&mut s, text(&failed["id"])).await;
    s.finished(&id).await;
    s.crash();
    s.flags = vec!["--retain", "1s"];
    let left = until("a deletion", async || {
        Some(items(&s.rpc("RunService/ListRuns", json!({})).await["runs"]).len())
            .filter(|runs| *runs < 2)
    })
    .await;
    assert_eq!(left, 0);
}

async fn sub_agents_that_the_same_fault_stopped_go_on(mut s: Scenario) {
    s.tool("pay", json!({}));
    let replies = [
        calls([call("pay", json!({}))]),
        Answer::refusal(401, "no"),
        say("found"),
    ];
    s.agent("a", json!({ "tools": ["pay"] }), in_turn(replies));
    let replies = [
        calls([task("a", "x")]),
        Answer::refusal(401, "no"),
        say("done"),
    ];
    s.agent("lead", json!({ "subagents": ["a"] }), in_turn(replies));
    let failed = s.run("go", json!({})).await;
    let id = retry(&mut s, text(&failed["id"])).await;
    assert_eq!(s.finished(&id).await["steps"], 2);
    assert!(s.last("lead").results[0].starts_with("found"));
    assert_eq!(s.hits("pay").len(), 1);
}

async fn a_resumed_task_stays_under_the_agent_that_started_it(mut s: Scenario) {
    let gate = Gate::default();
    s.tool("pay", json!({}));
    s.agent(
        "kid",
        json!({ "tools": ["pay"] }),
        steps([gate.then(calls([call("pay", json!({}))])), say("ok")]),
    );
    let waiting = in_turn([
        Answer::refusal(400, "no"),
        calls([call("agent_await", json!({ "taskId": "task_1" }))]),
        say("done"),
    ]);
    s.agent("last", json!({ "subagents": ["kid"] }), waiting);
    let rules = json!([{ "tool": "pay", "action": "deny" }]);
    let replies = [
        calls([task_with("kid", "x", json!({ "background": true }))]),
        calls([call("transfer_to_last", json!({}))]),
    ];
    s.agent(
        "mid",
        json!({ "subagents": ["kid"], "handoffs": ["last"], "permissions": rules }),
        in_turn(replies),
    );
    s.agent("lead", json!({ "handoffs": ["mid"] }), |_| {
        calls([call("transfer_to_mid", json!({}))])
    });
    let failed = s.run("go", json!({})).await;
    gate.open();
    let id = retry(&mut s, text(&failed["id"])).await;
    assert_eq!(s.finished(&id).await["text"], "done");
    assert_contains(&s.last("kid").results[0], "TOOL_DENIED");
}

async fn a_yes_to_one_call_does_not_cover_another_that_was_waiting(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "once" }));
    let wanted = calls([1, 9999].map(|amount| call("pay", json!({ "amount": amount }))));
    s.agent(
        "lead",
        json!({ "tools": ["pay"] }),
        steps([wanted, say("done")]),
    );
    let paused = s.run("go", json!({})).await;
    let yes = json!({ "approvalId": paused["pendingApprovals"][0]["id"], "approved": true });
    s.rpc("ApprovalService/DecideApproval", yes).await;
    let first = text(&paused["id"]);
    until("the first call", async || {
        let run = s.get_run(first).await;
        (run["state"] == "RUN_STATE_PAUSED" && s.hits("pay").len() == 1).then_some(())
    })
    .await;
    cancel(&mut s, first).await;
    retry(&mut s, first).await;
    assert_contains(&s.next_approval().await["argumentsJson"], "9999");
    assert_eq!(s.hits("pay").len(), 1);
}

async fn a_task_that_never_began_gets_its_prompt_as_the_guardrails_left_it(mut s: Scenario) {
    let gate = Gate::default();
    s.agent("a", json!({}), steps([gate.then(say("ok"))]));
    let in_background = |prompt| task_with("a", prompt, json!({ "background": true }));
    let replies = [
        calls([in_background("first"), in_background("card 1234")]),
        Answer::refusal(400, "no"),
        calls([call("agent_await", json!({ "taskId": "task_2" }))]),
        say("done"),
    ];
    let options = json!({
        "subagents": ["a"],
        "subagent_options": { "max_concurrent": 1 },
        "guardrails": [{ "on": "input", "regex": "[0-9]{4}", "replace": "####" }],
    });
    s.agent("lead", options, in_turn(replies));
    let failed = s.run("go", json!({})).await;
    gate.open();
    let id = retry(&mut s, text(&failed["id"])).await;
    s.finished(&id).await;
    assert_eq!(s.last("lead").result(0)["status"], "done");
    assert_eq!(s.last("a").users, ["card ####"]);
}

async fn a_reply_with_too_many_calls_is_not_taken_for_an_answer(mut s: Scenario) {
    let too_many = calls(vec![
        call("look", json!({}));
        retinue_agent::MAX_CALLS_PER_STEP + 1
    ]);
    s.agent("lead", json!({}), in_turn([too_many, say("done")]));
    let failed = s.run("go", json!({})).await;
    let id = retry(&mut s, text(&failed["id"])).await;
    assert_eq!(s.finished(&id).await["text"], "done");
}
