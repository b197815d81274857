//! Conversations that span runs.

use crate::support::*;

scenarios![
    a_busy_session_refuses_or_queues,
    an_interruption_cancels_all_that_came_before,
    a_session_shows_its_messages_and_tasks_in_pages,
    deleting_a_session_deletes_all_that_it_stored,
];

async fn start(s: &mut Scenario, input: &str, policy: &str) -> Value {
    let start = json!({
        "agent": "lead",
        "input": input,
        "sessionId": "s1",
        "ifBusy": format!("BUSY_POLICY_{policy}"),
    });
    s.rpc("RunService/StartRun", start).await["run"].take()
}

async fn a_busy_session_refuses_or_queues(mut s: Scenario) {
    let gate = Gate::default();
    let held = gate.clone();
    s.agent("lead", json!({}), move |asked| {
        held.then(say(asked.users.join("+")))
    });
    s.start_run("one").await;
    s.chat("refused").await.assert_refused(409, "SESSION_BUSY");
    let dropped = start(&mut s, "dropped", "QUEUE").await;
    start(&mut s, "two", "QUEUE").await;
    let last = start(&mut s, "three", "QUEUE").await;
    assert_eq!(last["state"], "RUN_STATE_QUEUED");
    assert_eq!(
        s.rpc("RunService/CancelRun", json!({ "runId": dropped["id"] }))
            .await["run"]["finishReason"],
        "FINISH_REASON_ABORTED"
    );
    s.crash();
    gate.open();
    assert_eq!(s.finished(text(&last["id"])).await["text"], "one+two+three");
}

async fn an_interruption_cancels_all_that_came_before(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    let lead = |asked: &Asked| {
        if asked.input() == "one" {
            calls([call("gate", json!({}))])
        } else {
            say(asked.users.join("+"))
        }
    };
    s.agent("lead", json!({ "tools": ["gate"] }), lead);
    let paused = s.chat("one").await;
    let queued = start(&mut s, "two", "QUEUE").await;
    s.chat("refused")
        .await
        .assert_refused(409, "SESSION_AWAITING_APPROVAL");
    assert_eq!(
        s.rpc("SessionService/GetSession", json!({ "sessionId": "s1" }))
            .await["session"]["state"],
        "RUN_STATE_PAUSED"
    );
    let urgent = start(&mut s, "urgent", "INTERRUPT").await;
    assert_eq!(s.finished(text(&urgent["id"])).await["text"], "one+urgent");
    for earlier in [paused.run_id(), text(&queued["id"])] {
        assert_eq!(
            s.get_run(earlier).await["finishReason"],
            "FINISH_REASON_ABORTED"
        );
    }
}

/// Every item of a list call, read two at a time.
async fn paged(s: &mut Scenario, method: &str, mut request: Value, field: &str) -> Vec<Value> {
    let mut all = Vec::new();
    request["pageSize"] = 2.into();
    loop {
        let mut page = s.rpc(method, request.clone()).await;
        assert!(items(&page[field]).len() <= 2);
        all.extend_from_slice(items(&page[field]));
        request["pageToken"] = page["nextPageToken"].take();
        if request["pageToken"].is_null() {
            return all;
        }
    }
}

async fn a_session_shows_its_messages_and_tasks_in_pages(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("a", json!({ "tools": ["gate"] }), |asked| {
        if asked.input() == "ask" {
            calls([call("gate", json!({}))])
        } else {
            say("ok")
        }
    });
    s.agent("lead", json!({ "subagents": ["a"] }), |asked| {
        if asked.step == 0 {
            calls([task("a", asked.input())])
        } else {
            say("done")
        }
    });
    for (session, input) in [("b", "x"), ("a", "x"), ("c", "x"), ("c", "y"), ("c", "ask")] {
        s.session = session.to_owned();
        s.chat(input).await;
    }
    let sessions = paged(&mut s, "SessionService/ListSessions", json!({}), "sessions").await;
    assert_eq!(
        (pluck(&sessions, "id"), pluck(&sessions, "runs")),
        (json!(["a", "b", "c"]), json!([1, 1, 3]))
    );
    assert_eq!(
        s.rpc("SessionService/GetSession", json!({ "sessionId": "c" }))
            .await["session"],
        sessions[2]
    );
    assert_eq!(
        paged(
            &mut s,
            "SessionService/ListMessages",
            json!({ "sessionId": "c" }),
            "messages"
        )
        .await
        .len(),
        10
    );
    let tasks = paged(
        &mut s,
        "SessionService/ListTasks",
        json!({ "sessionId": "c" }),
        "tasks",
    )
    .await;
    assert_eq!(
        pluck(&tasks, "status"),
        json!([
            "TASK_STATUS_DONE",
            "TASK_STATUS_DONE",
            "TASK_STATUS_AWAITING_APPROVAL"
        ])
    );
    let of_task = paged(
        &mut s,
        "SessionService/ListMessages",
        json!({ "sessionId": "c", "taskId": "task_2" }),
        "messages",
    )
    .await;
    assert_eq!(pluck(&of_task, "content"), json!(["y", "ok"]));

    assert_eq!(
        pluck(
            &paged(&mut s, "RunService/ListRuns", json!({}), "runs").await,
            "sessionId"
        ),
        json!(["c", "c", "c", "a", "b"])
    );
    for (filter, count) in [
        (json!({ "sessionId": "c", "state": "RUN_STATE_DONE" }), 2),
        (json!({ "agent": "lead", "state": "RUN_STATE_PAUSED" }), 1),
        (json!({ "agent": "a" }), 0),
    ] {
        assert_eq!(
            paged(&mut s, "RunService/ListRuns", filter, "runs")
                .await
                .len(),
            count
        );
    }
}

async fn deleting_a_session_deletes_all_that_it_stored(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent(
        "a",
        json!({ "tools": ["gate"] }),
        steps([calls([call("gate", json!({}))]), say("ok")]),
    );
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls([task("a", "x")]), say("done")]),
    );
    let first = s.chat("one").await;
    s.approve(&first.pending()[0]).await;
    let second = s.chat("two").await;
    s.session = "kept".to_owned();
    let kept = s.chat("other").await;

    s.rpc("SessionService/DeleteSession", json!({ "sessionId": "s1" }))
        .await;
    for run in [&first, &second] {
        s.try_rpc("RunService/GetRun", json!({ "runId": run.run_id() }))
            .await
            .assert_refused(404, "RUN_NOT_FOUND");
    }
    s.try_rpc("SessionService/ListTasks", json!({ "sessionId": "s1" }))
        .await
        .assert_refused(404, "SESSION_NOT_FOUND");
    let approvals = s
        .rpc(
            "ApprovalService/ListApprovals",
            json!({ "includeSettled": true }),
        )
        .await;
    assert_eq!(
        pluck(items(&approvals["approvals"]), "runId"),
        json!([first.run_id(), second.run_id(), kept.run_id()])
    );
    assert_eq!(
        pluck(items(&approvals["approvals"]), "contentErased"),
        json!([true, true, null])
    );
    s.session = "s1".to_owned();
    s.chat("afresh").await;
    assert_eq!(s.last("lead").users, ["afresh"]);
}
