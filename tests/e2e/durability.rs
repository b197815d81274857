//! Processes that die, stall, leave and change.

use std::{sync::Mutex, time::Duration};

use rustix::process::Signal;
use tokio::time::sleep;

use crate::support::*;

scenarios![
    another_worker_finishes_a_killed_workers_task_from_its_last_step,
    everything_can_die_and_the_run_still_finishes,
    a_repeatable_call_is_made_again_with_the_same_key,
    any_other_call_waits_for_a_person_after_a_crash,
    a_stalled_worker_is_fenced_out_but_its_tools_result_counts,
    a_worker_starts_nothing_on_answers_that_came_late,
    a_worker_that_is_cut_off_sends_no_retry_and_no_queued_call,
    slow_work_is_not_taken_for_dead_work,
    the_stores_absence_costs_no_work,
    a_worker_that_is_told_to_leave_finishes_its_tool_and_hands_the_rest_on,
    a_worker_that_leaves_finishes_the_model_calls_that_it_has_sent,
    a_gateway_that_leaves_cancels_nothing,
    a_task_that_keeps_killing_its_worker_fails,
    a_task_waits_for_a_worker_that_knows_its_agent,
    a_changed_definition_follows_the_drift_policy,
    a_call_that_was_sent_stays_in_doubt_even_if_its_tool_has_changed,
    a_handoff_target_and_a_read_only_command_resume_after_a_crash,
];

/// A lead whose sub-agent calls `write`, and then answers as `second_step` says.
fn team(s: &mut Scenario, second_step: Answer) {
    s.agent(
        "a",
        json!({ "tools": ["write"] }),
        steps([calls([call("write", json!({}))]), second_step]),
    );
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls([task("a", "x")]), say("done")]),
    );
}

fn held_tool(s: &mut Scenario, options: Value) -> Gate {
    let gate = Gate::default();
    let answer = gate.then(Answer::plain("written"));
    s.tool_with("write", options, move |_| answer.clone());
    gate
}

fn lease(s: &Scenario) -> Duration {
    humantime::parse_duration(s.lease).unwrap()
}

fn steps_asked(s: &Scenario, agent: &str) -> Vec<usize> {
    s.asked(agent).iter().map(|asked| asked.step).collect()
}

async fn another_worker_finishes_a_killed_workers_task_from_its_last_step(mut s: Scenario) {
    s.mesh = true;
    let gate = Gate::default();
    s.tool("write", json!({}));
    team(
        &mut s,
        Answer {
            held_after: 1,
            ..gate.then(say("child done"))
        },
    );
    let mut response = s.open_chat("go").await;
    Reply::read_until(&mut response, r#""text":"child""#).await;
    s.add("worker").await;
    drop(s.take("worker"));
    gate.open();

    let rest = Reply::read(response).await;
    rest.assert_answers("done");
    assert_eq!(
        (
            steps_asked(&s, "a"),
            steps_asked(&s, "lead"),
            s.hits("write").len()
        ),
        (vec![0, 1, 1], vec![0, 1], 1)
    );
    let since_retry = rest
        .events
        .iter()
        .skip_while(|event| event["type"] != "provider.retry");
    let deltas =
        since_retry.filter(|event| event["type"] == "text.delta" && !event["subagent"].is_null());
    assert_eq!(
        deltas.map(|delta| text(&delta["text"])).collect::<String>(),
        "child done"
    );
}

async fn everything_can_die_and_the_run_still_finishes(mut s: Scenario) {
    let gate = Gate::default();
    s.tool("write", json!({}));
    team(&mut s, gate.then(say("child done")));
    let run = s
        .rpc(
            "RunService/StartRun",
            json!({ "agent": "lead", "input": "no session" }),
        )
        .await["run"]
        .take();
    s.until_asked("a", 2).await;
    s.crash();
    gate.open();
    s.start().await;
    s.until_asked("lead", 2).await;
    let events = s.events(text(&run["id"])).await;
    assert_eq!(
        pluck(&events, "number"),
        json!((1..=events.len()).collect::<Vec<_>>())
    );
    assert_eq!(
        (
            &events.last().unwrap()["runDone"]["usage"]["modelCalls"],
            s.hits("write").len()
        ),
        (&json!(4), 1)
    );
}

async fn a_repeatable_call_is_made_again_with_the_same_key(mut s: Scenario) {
    let gate = held_tool(&mut s, json!({ "idempotent": true }));
    team(&mut s, say("ok"));
    let run = s.start_run("go").await;
    s.until_hit("write", 1).await;
    s.crash();
    gate.open();
    assert_eq!(s.finished(&run).await["text"], "done");
    s.chat("another call").await;
    let keys: Vec<_> = s
        .hits("write")
        .iter()
        .map(|hit| hit.header("idempotency-key").to_owned())
        .collect();
    assert!(
        !keys[0].is_empty() && keys[0] == keys[1] && keys[1] != keys[2],
        "{keys:?}"
    );
}

async fn any_other_call_waits_for_a_person_after_a_crash(mut s: Scenario) {
    let gate = held_tool(&mut s, json!({}));
    s.agent(
        "lead",
        json!({ "tools": ["write"], "approve": "true" }),
        steps([
            calls([0, 1, 2].map(|n| call("write", json!({ "n": n })))),
            say("done"),
        ]),
    );
    let run = s.start_run("go").await;
    s.until_hit("write", 3).await;
    s.crash();
    gate.open();
    s.next_approval().await;
    let pending = s.get_run(&run).await["pendingApprovals"].take();
    assert_eq!(
        (pluck(items(&pending), "kind"), s.hits("write").len()),
        (json!(["APPROVAL_KIND_OUTCOME_UNKNOWN"; 3].to_vec()), 3)
    );

    for (approval, mut decision) in items(&pending).iter().zip([
        json!({ "approved": true }),
        json!({ "approved": false }),
        json!({ "result": "it went through" }),
    ]) {
        decision["approvalId"] = approval["id"].clone();
        s.rpc("ApprovalService/DecideApproval", decision).await;
    }
    s.finished(&run).await;
    let last = s.last("lead");
    assert_eq!(
        (
            last.results[0].as_str(),
            &last.result(1)["code"],
            last.results[2].as_str()
        ),
        ("written", &json!("TOOL_REJECTED"), "it went through")
    );
    assert_eq!(items(&s.arguments("write"))[3..], [json!({ "n": 0 })]);
}

async fn a_stalled_worker_is_fenced_out_but_its_tools_result_counts(mut s: Scenario) {
    s.mesh = true;
    let gate = held_tool(&mut s, json!({}));
    team(&mut s, say("ok"));
    let run = s.start_run("go").await;
    s.until_hit("write", 1).await;
    let stalled = s.take("worker");
    stalled.signal(Signal::STOP);
    s.add("worker").await;
    assert_eq!(
        s.next_approval().await["kind"],
        "APPROVAL_KIND_OUTCOME_UNKNOWN"
    );
    gate.open();
    stalled.signal(Signal::CONT);

    assert_eq!(s.finished(&run).await["text"], "done");
    assert_eq!(
        (
            s.last("a").results,
            steps_asked(&s, "a"),
            s.hits("write").len()
        ),
        (vec!["written".to_owned()], vec![0, 1], 1)
    );
    assert!(s.inbox().await.is_empty());
}

async fn a_worker_starts_nothing_on_answers_that_came_late(mut s: Scenario) {
    let gate = held_tool(&mut s, json!({}));
    team(&mut s, say("ok"));
    let line = s.start_with_worker_on_a_line().await;
    let run = s.start_run("go").await;
    s.until_hit("write", 1).await;
    line.set(Condition::Deaf);
    gate.open();
    for _late_answer in ["to the commit", "to its confirmation"] {
        sleep(lease(&s) * 3 / 4).await;
        line.release_replies().await;
    }
    sleep(lease(&s) / 4).await;
    assert_eq!(steps_asked(&s, "a"), [0]);

    line.set(Condition::Open);
    assert_eq!(s.finished(&run).await["text"], "done");
    assert_eq!(steps_asked(&s, "a"), [0, 1]);
}

async fn a_worker_that_is_cut_off_sends_no_retry_and_no_queued_call(mut s: Scenario) {
    let gate = Gate::default();
    let breaks_off = Mutex::new(Some(
        gate.then(Answer::events([chunk(json!({ "content": "o" }), None)])),
    ));
    s.agent("a", json!({}), move |_| {
        breaks_off
            .lock()
            .unwrap()
            .take()
            .unwrap_or_else(|| say("ok"))
    });
    s.config["providers"]["a"]["max_concurrent"] = 1.into();
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls([task("a", "x"), task("a", "y")]), say("done")]),
    );
    let line = s.start_with_worker_on_a_line().await;
    let run = s.start_run("go").await;
    s.until_asked("a", 1).await;
    line.set(Condition::Cut);
    let _cut_off = s.take("worker");
    s.add("worker").await;
    assert_eq!(s.finished(&run).await["text"], "done");

    gate.open();
    sleep(lease(&s) / 2).await;
    assert_eq!(s.asked("a").len(), 3);
}

async fn slow_work_is_not_taken_for_dead_work(mut s: Scenario) {
    let gate = held_tool(&mut s, json!({}));
    team(&mut s, say("ok"));
    let run = s.start_run("go").await;
    s.until_hit("write", 1).await;
    sleep(2 * lease(&s)).await;
    gate.open();
    let events = s.events(&run).await;
    assert!(
        events
            .iter()
            .all(|event| event["approvalRequested"].is_null())
            && s.hits("write").len() == 1
    );
}

async fn the_stores_absence_costs_no_work(mut s: Scenario) {
    s.mesh = true;
    let gate = held_tool(&mut s, json!({}));
    team(&mut s, say("ok"));
    let response = s.open_chat("go").await;
    s.until_hit("write", 1).await;
    let address = s.take("store").address.clone();
    gate.open();
    let refused = s.try_rpc("RunService/ListRuns", json!({})).await;
    assert_contains(
        &refused.assert_refused(503, "UNAVAILABLE").body,
        "the store service is unavailable",
    );
    s.add_at("store", &address).await;

    let reply = Reply::read(response).await;
    assert!(
        reply
            .assert_answers("done")
            .of("approval.requested")
            .is_empty()
    );
    assert_eq!(
        (steps_asked(&s, "a"), s.hits("write").len()),
        (vec![0, 1], 1)
    );
}

async fn a_worker_that_is_told_to_leave_finishes_its_tool_and_hands_the_rest_on(mut s: Scenario) {
    s.mesh = true;
    s.lease = "1h";
    let gate = held_tool(&mut s, json!({}));
    team(&mut s, say("ok"));
    let run = s.start_run("go").await;
    s.until_hit("write", 1).await;
    let mut leaving = s.take("worker");
    leaving.signal(Signal::TERM);
    until("the drain", async || {
        leaving.log().contains("shutting down").then_some(())
    })
    .await;
    gate.open();
    assert!(leaving.exits_cleanly().await);
    assert_eq!(steps_asked(&s, "a"), [0]);
    s.add("worker").await;
    assert_eq!(
        (&s.finished(&run).await["text"], s.last("a").results),
        (&json!("done"), vec!["written".to_owned()])
    );
}

async fn a_worker_that_leaves_finishes_the_model_calls_that_it_has_sent(mut s: Scenario) {
    s.mesh = true;
    s.lease = "1h";
    let gate = Gate::default();
    s.agent("a", json!({}), steps([gate.then(say("ok"))]));
    s.config["providers"]["a"]["max_concurrent"] = 1.into();
    let lead = steps([calls(vec![task("a", "x"); 2]), say("done")]);
    s.agent("lead", json!({ "subagents": ["a"] }), lead);
    let run = s.start_run("go").await;
    s.until_asked("a", 1).await;
    let mut leaving = s.take("worker");
    leaving.signal(Signal::TERM);
    s.add("worker").await;
    // The call that was only waiting for its place moves at once.
    s.until_asked("a", 2).await;
    gate.open();
    assert!(leaving.exits_cleanly().await);
    let usage = &s.finished(&run).await["usage"]["delegated"];
    assert_eq!(s.asked("a").len(), 2);
    assert_eq!(
        (&usage["modelCalls"], &usage["estimatedCalls"]),
        (&json!(2), &Value::Null)
    );
}

async fn a_gateway_that_leaves_cancels_nothing(mut s: Scenario) {
    s.mesh = true;
    let gate = Gate::default();
    s.agent("lead", json!({}), steps([gate.then(say("done"))]));
    let mut response = s.open_chat("go").await;
    Reply::read_until(&mut response, "step.start").await;
    let mut leaving = s.take("gateway");
    leaving.signal(Signal::TERM);
    let cut_short = Reply::read(response).await;
    assert_eq!(cut_short.of("error")[0]["error"]["code"], "UNAVAILABLE");
    assert!(leaving.exits_cleanly().await);
    s.add("gateway").await;
    gate.open();
    assert_eq!(s.finished(cut_short.run_id()).await["text"], "done");
}

async fn a_task_that_keeps_killing_its_worker_fails(mut s: Scenario) {
    s.mesh = true;
    s.lease = "1s";
    s.agent("a", json!({}), |_| Gate::default().then(say("never")));
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls([task("a", "x")]), say("done")]),
    );
    let run = s.start_run("go").await;
    let mut deaths = 0;
    until("the task to be given up", async || {
        if s.asked("a").len() > deaths {
            deaths += 1;
            drop(s.take("worker"));
            s.add("worker").await;
        }
        (s.asked("lead").len() == 2).then_some(())
    })
    .await;
    assert_eq!(s.finished(&run).await["text"], "done");
    assert_contains(&s.last("lead").results[0], "TASK_ABANDONED");
    assert!(
        (5..=7).contains(&deaths),
        "{deaths}; those just after the store's start are not charged"
    );
}

async fn a_task_waits_for_a_worker_that_knows_its_agent(mut s: Scenario) {
    s.agent("other", json!({}), |_| say("unused"));
    s.add("store").await;
    s.add("worker").await;
    s.tool("write", json!({}));
    team(&mut s, say("ok"));
    for role in ["approvals", "orchestrator", "gateway"] {
        s.add(role).await;
    }
    let mut response = s.open_chat("go").await;
    Reply::read_until(&mut response, "tool.start").await;
    s.add("worker").await;
    Reply::read(response).await.assert_answers("done");
    assert!(s.last("lead").results[0].starts_with("ok\n"));
}

async fn a_changed_definition_follows_the_drift_policy(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("target", json!({ "tools": ["gate"] }), |asked| {
        if asked.step == 1 {
            calls([call("gate", json!({}))])
        } else {
            say("done")
        }
    });
    s.agent("lead", json!({ "handoffs": ["target"] }), |_| {
        calls([call("transfer_to_target", json!({}))])
    });
    for (changed, policy, finish, warnings) in [
        ("lead", "error", "stop", 0),
        ("target", "warn", "stop", 1),
        ("target", "ignore", "stop", 0),
        ("target", "error", "error", 0),
    ] {
        s.session = format!("{changed}-{policy}");
        let pending = s.chat("go").await.pending();
        s.crash();
        s.config["agents"][changed]["on_agent_drift"] = policy.into();
        s.config["agents"][changed]["instructions"] = s.session.clone().into();
        assert_eq!(
            s.approve(&pending[0])
                .await
                .assert_ends(finish)
                .of("agent.drift")
                .len(),
            warnings,
            "{}",
            s.session
        );
    }
    assert_eq!(s.hits("gate").len(), 3);
}

async fn a_call_that_was_sent_stays_in_doubt_even_if_its_tool_has_changed(mut s: Scenario) {
    held_tool(&mut s, json!({}));
    team(&mut s, say("ok"));
    s.start_run("go").await;
    s.until_hit("write", 1).await;
    s.crash();
    s.config["tools"]["write"]["input"] = json!({ "required": ["new"] });
    assert_eq!(
        s.next_approval().await["kind"],
        "APPROVAL_KIND_OUTCOME_UNKNOWN"
    );
}

async fn a_handoff_target_and_a_read_only_command_resume_after_a_crash(mut s: Scenario) {
    s.config["tools"]["read"] = json!({
        "command": ["sh", "-c", "echo >> calls; [ -e again ] || exec sleep 20"],
        "read_only": true,
    });
    s.agent("target", json!({ "tools": ["read"] }), |asked| {
        if asked.step == 1 {
            calls([call("read", json!({}))])
        } else {
            say("done")
        }
    });
    s.agent("lead", json!({ "handoffs": ["target"] }), |_| {
        calls([call("transfer_to_target", json!({}))])
    });
    let run = s.start_run("go").await;
    until("the command", async || {
        s.folder.path().join("calls").exists().then_some(())
    })
    .await;
    s.crash();
    std::fs::write(s.folder.path().join("again"), "").unwrap();
    assert_eq!(s.finished(&run).await["agentName"], "target");
    assert_eq!(
        (
            std::fs::read(s.folder.path().join("calls")).unwrap().len(),
            s.asked("lead").len()
        ),
        (2, 1)
    );
}
