//! Tasks that run while their lead goes on.

use crate::support::*;

scenarios![
    tasks_beyond_the_cap_wait_their_turn,
    an_await_can_time_out_and_a_cancel_is_final,
    awaiting_reports_failures_and_refuses_unknown_ids,
    awaited_answers_are_cut_without_breaking_their_json,
    the_leads_end_cancels_what_is_unfinished,
    the_leads_end_can_wait_for_them_but_its_failure_does_not,
    work_goes_on_through_a_pause,
    a_background_approval_shows_in_status_and_pauses_an_await,
    waiting_at_the_end_for_an_approval_is_a_pause,
    three_run_by_default_and_one_that_waits_for_approval_can_be_cancelled,
    tasks_are_resumed_and_forked_in_the_background_and_several_awaits_share_a_step,
];

fn in_background(agent: &str, prompt: &str) -> Value {
    task_with(agent, prompt, json!({ "background": true }))
}

fn awaiting(arguments: Value) -> Answer {
    calls([call("agent_await", arguments)])
}

async fn tasks_beyond_the_cap_wait_their_turn(mut s: Scenario) {
    let gate = Gate::default();
    let held = gate.clone();
    s.agent("a", json!({}), move |asked| held.then(say(asked.input())));
    let lead = steps([
        calls(["1", "2", "3"].map(|prompt| in_background("a", prompt))),
        calls([
            call("agent_status", json!({})),
            call("agent_status", json!({ "taskId": "task_2" })),
        ]),
        awaiting(json!({ "taskIds": ["task_3", "task_1", "task_2"] })),
        say("done"),
    ]);
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "subagent_options": { "max_concurrent": 1 } }),
        lead,
    );
    let response = s.open_chat("go").await;
    s.until_asked("lead", 3).await;
    gate.open();
    let reply = Reply::read(response).await;

    let asked = s.asked("lead");
    assert_eq!(
        asked[1].result(0),
        json!({ "taskId": "task_1", "status": "running", "agent": "a" })
    );
    assert_eq!(
        pluck(items(&asked[2].result(0)["tasks"]), "status"),
        json!(["running", "queued", "queued"])
    );
    assert_eq!(
        pluck(items(&asked[2].result(1)["tasks"]), "taskId"),
        json!(["task_2"])
    );
    assert_eq!(
        asked[3].result(0)["tasks"][0]["result"],
        "3\n\n[sub-agent 'a': 1 step(s), finish reason 'stop', taskId 'task_3']"
    );
    assert_eq!(
        s.asked("a").iter().map(Asked::input).collect::<Vec<_>>(),
        ["1", "2", "3"]
    );
    assert_eq!(
        pluck(items(&reply.done()["backgroundTasks"]), "status"),
        json!(["done", "done", "done"])
    );
}

async fn an_await_can_time_out_and_a_cancel_is_final(mut s: Scenario) {
    s.agent("a", json!({}), |_| Gate::default().then(say("never")));
    let cancel = |id: &str| call("agent_cancel", json!({ "taskId": id }));
    let lead = steps([
        calls([in_background("a", "runs"), in_background("a", "queued")]),
        awaiting(json!({ "taskId": "task_1", "timeoutMs": 50 })),
        calls([cancel("task_2"), cancel("task_1"), cancel("task_1")]),
        say("done"),
    ]);
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "subagent_options": { "max_concurrent": 1 } }),
        lead,
    );
    s.chat("go").await.assert_answers("done");
    let asked = s.asked("lead");
    assert_eq!(asked[2].result(0)["status"], "timeout");
    assert!(asked[2].result(0)["elapsedMs"].as_u64().unwrap() >= 50);
    assert_eq!(
        [0, 1, 2].map(|index| asked[3].result(index)["status"].take()),
        ["cancelled"; 3]
    );
    assert!(s.asked("a").iter().all(|asked| asked.input() == "runs"));
}

async fn awaiting_reports_failures_and_refuses_unknown_ids(mut s: Scenario) {
    s.agent("a", json!({}), |_| Answer::refusal(400, "out of order"));
    let asks = [
        json!({ "taskId": "task_1", "timeoutMs": 1e300 }),
        json!({ "taskIds": ["task_1", "task_7"] }),
        json!({}),
        json!({ "taskId": 1 }),
    ];
    let lead = steps([
        calls([in_background("a", "x")]),
        calls(asks.map(|arguments| call("agent_await", arguments))),
        say("done"),
    ]);
    s.agent("lead", json!({ "subagents": ["a"] }), lead);
    let reply = s.chat("go").await;
    let last = s.last("lead");
    assert_eq!(last.result(0)["status"], "failed");
    assert_contains(&last.result(0)["error"], "out of order");
    let codes = [1, 2, 3].map(|index| last.result(index)["code"].take());
    assert_eq!(
        codes,
        [
            "SUBAGENT_TASK_NOT_FOUND",
            "TOOL_ARGUMENTS_INVALID",
            "TOOL_ARGUMENTS_INVALID"
        ]
    );
    assert_contains(&reply.done()["backgroundTasks"][0]["error"], "out of order");
}

async fn awaited_answers_are_cut_without_breaking_their_json(mut s: Scenario) {
    s.agent("a", json!({}), |_| say("\"line\"\n".repeat(1000)));
    let lead = steps([
        calls(vec![in_background("a", "x"); 2]),
        awaiting(json!({ "taskIds": ["task_1", "task_2"] })),
        say("done"),
    ]);
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "max_result_chars": 3000, "max_step_result_chars": 4000 }),
        lead,
    );
    s.chat("go").await.assert_answers("done");
    let last = s.last("lead");
    assert!(last.results[0].len() <= 4000);
    assert_contains(&last.results[0], "of its 7000 characters");
    assert_contains(
        text(&last.result(0)["tasks"][1]["result"]),
        "\"line\"\n\n\n[sub-agent 'a'",
    );
}

async fn the_leads_end_cancels_what_is_unfinished(mut s: Scenario) {
    s.agent("a", json!({}), |_| Gate::default().then(say("never")));
    let lead = |asked: &Asked| {
        if asked.input() == "go" && asked.step == 0 {
            calls([in_background("a", "x")])
        } else {
            say("done")
        }
    };
    s.agent("lead", json!({ "subagents": ["a"] }), lead);
    assert_eq!(
        s.chat("go").await.assert_answers("done").done()["backgroundTasks"][0]["status"],
        "cancelled"
    );
    assert_eq!(
        s.chat("nothing to start")
            .await
            .done()
            .get("backgroundTasks"),
        None
    );
}

async fn the_leads_end_can_wait_for_them_but_its_failure_does_not(mut s: Scenario) {
    let gate = Gate::default();
    s.agent("a", json!({}), steps([gate.then(say("late"))]));
    let options =
        json!({ "subagents": ["a"], "subagent_options": { "await_background_on_finish": true } });
    s.agent("lead", options, |asked| match (asked.step, asked.input()) {
        (0, _) => calls([in_background("a", "x")]),
        (_, "fail") => Answer::refusal(400, "no"),
        _ => say("done"),
    });
    assert_eq!(
        s.chat("fail").await.assert_ends("error").done()["backgroundTasks"][0]["status"],
        "cancelled"
    );
    let mut response = s.open_chat("go").await;
    assert!(
        !Reply::read_until(&mut response, r#""finishReason":"stop""#)
            .await
            .contains("run.done")
    );
    gate.open();
    assert_contains(
        Reply::read(response).await.body,
        r#""taskId":"task_2","agent":"a","status":"done""#,
    );
}

async fn work_goes_on_through_a_pause(mut s: Scenario) {
    let gate = Gate::default();
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("a", json!({}), steps([gate.then(say("worked"))]));
    let lead = steps([
        calls([in_background("a", "x"), call("gate", json!({}))]),
        awaiting(json!({ "taskId": "task_1" })),
        say("done"),
    ]);
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "tools": ["gate"] }),
        lead,
    );
    let paused = s.chat("go").await;
    gate.open();
    until("the task", async || {
        (s.get_run(paused.run_id()).await["usage"]["modelCalls"] == 2).then_some(())
    })
    .await;
    assert_eq!(
        s.get_run(paused.run_id()).await["state"],
        "RUN_STATE_PAUSED"
    );
    s.approve(&paused.pending()[0]).await.assert_answers("done");
    assert_contains(&s.last("lead").result(0)["result"], "worked");
}

async fn a_background_approval_shows_in_status_and_pauses_an_await(mut s: Scenario) {
    let gate = Gate::default();
    s.tool("deploy", json!({ "needs_approval": "always" }));
    s.agent(
        "a",
        json!({ "tools": ["deploy"] }),
        steps([calls([call("deploy", json!({}))]), say("deployed")]),
    );
    let lead = steps([
        calls([in_background("a", "first"), in_background("a", "behind it")]),
        gate.then(awaiting(json!({ "taskId": "task_1", "timeoutMs": 50 }))),
        awaiting(json!({ "taskId": "task_2" })),
        say("done"),
    ]);
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "subagent_options": { "max_concurrent": 1 } }),
        lead,
    );
    let response = s.open_chat("go").await;
    let approval = s.next_approval().await;
    gate.open();
    let paused = Reply::read(response).await;
    let status = s.last("lead").result(0);
    assert_eq!(
        (
            &status["status"],
            &status["approvalId"],
            &status["toolName"]
        ),
        (
            &json!("awaiting-approval"),
            &approval["id"],
            &json!("deploy")
        )
    );
    assert_eq!(
        paused.of("run.paused").len(),
        1,
        "an await with a timeout is no pause"
    );
    let second = s.approve(&paused.pending()[0]).await;
    s.approve(&second.pending()[0]).await.assert_answers("done");
}

async fn waiting_at_the_end_for_an_approval_is_a_pause(mut s: Scenario) {
    s.tool("deploy", json!({ "needs_approval": "always" }));
    s.agent(
        "a",
        json!({ "tools": ["deploy"] }),
        steps([calls([call("deploy", json!({}))]), say("deployed")]),
    );
    let options =
        json!({ "subagents": ["a"], "subagent_options": { "await_background_on_finish": true } });
    s.agent(
        "lead",
        options,
        steps([calls([in_background("a", "x")]), say("done")]),
    );
    let paused = s.chat("go").await;
    assert_eq!(
        s.approve(&paused.pending()[0])
            .await
            .assert_answers("done")
            .done()["backgroundTasks"][0]["status"],
        "done"
    );
}

async fn three_run_by_default_and_one_that_waits_for_approval_can_be_cancelled(mut s: Scenario) {
    let gate = Gate::default();
    s.tool("deploy", json!({ "needs_approval": "always" }));
    s.agent("a", json!({ "tools": ["deploy"] }), |_| {
        calls([call("deploy", json!({}))])
    });
    let look = calls([call("agent_status", json!({}))]);
    let cancel = calls([call("agent_cancel", json!({ "taskId": "task_1" }))]);
    let lead = steps([
        calls(vec![in_background("a", "x"); 4]),
        gate.then(look),
        cancel,
        say("done"),
    ]);
    s.agent("lead", json!({ "subagents": ["a"] }), lead);
    let run = s.start_run("go").await;
    until("three approvals", async || {
        (s.inbox().await.len() == 3).then_some(())
    })
    .await;
    gate.open();
    s.finished(&run).await;
    let tasks = s.asked("lead")[2].result(0)["tasks"].take();
    let cancelled = s.last("lead").result(0);
    assert_eq!(
        (pluck(items(&tasks), "toolName"), &tasks[3]["status"]),
        (
            json!(["deploy", "deploy", "deploy", null]),
            &json!("queued")
        )
    );
    assert_eq!(
        (&cancelled["status"], s.inbox().await.len()),
        (&json!("cancelled"), 0)
    );
}

async fn tasks_are_resumed_and_forked_in_the_background_and_several_awaits_share_a_step(
    mut s: Scenario,
) {
    s.agent("a", json!({}), |asked| {
        say(asked.users.join("+") + &" ".repeat(3000))
    });
    let again = |mode: &str| {
        task_with(
            "a",
            mode,
            json!({ "background": true, "taskId": "task_1", "mode": mode }),
        )
    };
    let each = ["task_1", "task_2"].map(|id| call("agent_await", json!({ "taskId": id })));
    let in_front = calls([task_with("a", "x", json!({ "taskId": "task_1" }))]);
    let lead = steps([
        calls([task("a", "one")]),
        calls([again("fork"), again("resume")]),
        calls(each),
        in_front,
        say("done"),
    ]);
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "max_step_result_chars": 4000 }),
        lead,
    );
    assert_eq!(
        pluck(
            items(&s.chat("go").await.done()["backgroundTasks"]),
            "taskId"
        ),
        json!(["task_2", "task_1"])
    );
    for (index, start) in ["one+resume", "one+fork"].into_iter().enumerate() {
        let result = s.asked("lead")[3].result(index)["result"].take();
        assert!(
            text(&result).starts_with(start) && text(&result).ends_with("']"),
            "{result}"
        );
    }
}
