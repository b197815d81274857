//! Sub-agents on other deployments.

use crate::support::*;

scenarios![
    one_retinue_is_anothers_sub_agent_with_its_approvals_and_questions,
    resuming_reuses_the_session_and_an_object_is_the_result,
    whatever_a_remote_does_becomes_a_coded_error_without_the_token,
    cancelling_a_background_task_aborts_its_request,
    a_failure_while_deciding_is_the_tasks_error,
    a_request_that_may_have_arrived_is_not_sent_again_unasked,
    cancelling_while_a_remote_is_paused_withdraws_its_approvals_too,
    a_remote_that_pauses_for_ever_is_charged_and_then_given_up,
    a_background_remote_is_awaited_and_an_unreachable_one_is_an_error,
];

const TOKEN: &str = "tok-5c1e9b0d44";

fn done(reason: &str, text: &str) -> Value {
    json!({
        "type": "run.done",
        "finishReason": reason,
        "text": text,
        "usage": { "inputTokens": 7, "outputTokens": 3, "modelCalls": 2 },
    })
}

fn far(s: &mut Scenario, url: String, lead: impl Fn(&Asked) -> Answer + Send + Sync + 'static) {
    s.set_env("FAR_TOKEN", TOKEN);
    let remote = json!({ "url": url, "token_env": "FAR_TOKEN", "headers": { "x-team": "blue" } });
    s.config["agents"]["far"] = json!({ "description": "Far away", "remote": remote });
    s.agent("lead", json!({ "subagents": ["far"] }), lead);
}

async fn one_retinue_is_anothers_sub_agent_with_its_approvals_and_questions(mut s: Scenario) {
    let mut other = Scenario::embedded().await;
    other.set_env("KEY", TOKEN);
    other.config["auth"]["api_keys"]["partner"] =
        json!({ "key_env": "KEY", "scopes": ["run", "approve"] });
    other.tool("deploy", json!({ "needs_approval": "always" }));
    let both = calls([
        call("deploy", json!({ "v": 2 })),
        call("ask_question", json!({ "question": "Where?" })),
    ]);
    other.agent(
        "inner",
        json!({ "tools": ["deploy"], "ask_question": true }),
        steps([both, say("deployed")]),
    );
    other.agent(
        "ops",
        json!({ "subagents": ["inner"] }),
        steps([calls([task("inner", "x")]), say("all set")]),
    );
    far(
        &mut s,
        other.start().await + "/agents/ops",
        steps([calls([task("far", "ship it")]), say("done")]),
    );

    let first = s.chat("go").await.pending();
    assert_eq!(
        (
            &first[0]["toolName"],
            &first[0]["args"],
            &first[0]["subagentPath"]
        ),
        (
            &json!("deploy"),
            &json!({ "v": 2 }),
            &json!(["far", "inner"])
        )
    );
    s.decide(&first[0], json!({ "approved": true, "args": {} }))
        .await
        .assert_refused(400, "INVALID_ARGUMENT");
    s.crash();
    let second = s.approve(&first[0]).await.pending();
    assert_eq!(second[0]["question"]["text"], "Where?");
    let last = s.decide(&second[0], json!({ "answer": "eu" })).await;
    assert_eq!(
        last.assert_answers("done").done()["usage"]["delegated"]["totalTokens"],
        60
    );
    assert_eq!(
        other.last("inner").results,
        ["deploy ok", r#"{"answer":"eu"}"#]
    );
    assert!(s.last("lead").results[0].starts_with("all set\n\n[remote sub-agent 'far': session '"));
    assert!(!s.everything_written().await.contains(TOKEN));
}

async fn resuming_reuses_the_session_and_an_object_is_the_result(mut s: Scenario) {
    let url = s.serve("far", |hit| {
        let end = json!({
            "type": "run.done",
            "finishReason": "length",
            "text": "ignored",
            "object": { "re": hit.body["input"] },
        });
        let split = end.to_string().replacen(',', ",\r\ndata: ", 1);
        Answer::plain(format!(
            ": hello\r\n\r\nevent: novel\r\ndata: ?\r\n\r\ndata: \
            {{\"type\":\"new.kind\"}}\r\n\r\ndata: {split}\r\n\r\n"
        ))
    });
    let again = |mode: &str| {
        calls([task_with(
            "far",
            "two",
            json!({ "taskId": "task_1", "mode": mode }),
        )])
    };
    far(
        &mut s,
        url,
        steps([
            calls([task("far", "one")]),
            again("resume"),
            again("fork"),
            again("new"),
            say("done"),
        ]),
    );
    assert_eq!(
        s.chat("go").await.assert_answers("done").done()["usage"]["totalTokens"],
        Value::Null
    );

    let hits = s.hits("far");
    let asked = s.asked("lead");
    let session = text(&hits[0].body["sessionId"]);
    assert_eq!(
        hits.iter()
            .map(|hit| hit.body["sessionId"] == session)
            .collect::<Vec<_>>(),
        [true, true, false]
    );
    assert_eq!(
        (
            hits[0].path.as_str(),
            hits[0].header("authorization"),
            hits[0].header("x-team")
        ),
        ("/chat", &*format!("Bearer {TOKEN}"), "blue")
    );
    assert_eq!(
        asked[2].results,
        [format!(
            "{{\"re\":\"two\"}}\n\n[remote sub-agent 'far': session '{session}', finish reason \
             'length', taskId 'task_1']"
        )]
    );
    assert_contains(&asked[3].result(0)["error"], "cannot be forked");
}

async fn whatever_a_remote_does_becomes_a_coded_error_without_the_token(mut s: Scenario) {
    let url = s.serve("far", |hit| match text(&hit.body["input"]) {
        "unauthorized" => Answer::refusal(401, TOKEN),
        "refuses" => Answer::refusal(500, format!("bad header: Bearer {TOKEN}")),
        "redirects" => Answer {
            status: Some(307),
            headers: vec![("location", "/elsewhere")],
            ..Answer::plain("")
        },
        "breaks off" => Answer::events([json!({ "type": "text.delta", "text": "half" })]),
        "garbles" => Answer::events([json!("<html>")]),
        "fails" => Answer::events([
            json!({ "type": "error", "error": { "message": TOKEN } }),
            done("error", ""),
        ]),
        "pauses for nothing" => Answer::events([done("awaiting-approval", "")]),
        "says too much" => Answer::events([done("stop", &"x".repeat(4_000_000))]),
        "never stops" => Answer {
            endless: true,
            ..Answer::events([json!({ "type": "text.delta", "text": "x".repeat(10_000) })])
        },
        "is silent" => Gate::default().then(Answer::plain("never")),
        _ => Answer::events([done("stop", &format!("your token is {TOKEN}"))]),
    });
    let ways = [
        "refuses",
        "redirects",
        "breaks off",
        "garbles",
        "fails",
        "pauses for nothing",
        "says too much",
        "never stops",
        "is silent",
    ];
    let wanted = ["echoes", "unauthorized"]
        .into_iter()
        .chain(ways)
        .map(|way| task("far", way));
    far(&mut s, url, steps([calls(wanted), say("done")]));
    s.config["agents"]["far"]["remote"]["timeout"] = "4s".into();
    let reply = s.chat("go").await;
    let last = s.last("lead");
    assert!(last.results[0].starts_with("your token is [redacted]"));
    assert_eq!(last.result(1)["code"], "REMOTE_UNAUTHORIZED");
    assert!(
        (2..2 + ways.len()).all(|index| last.result(index)["code"] == "REMOTE_REQUEST_FAILED"),
        "{:#?}",
        last.results
    );
    assert!(!(s.everything_written().await + &reply.assert_answers("done").body).contains(TOKEN));
}

async fn cancelling_a_background_task_aborts_its_request(mut s: Scenario) {
    let gate = Gate::default();
    let url = s.serve("far", |_| Gate::default().then(Answer::plain("never")));
    let cancel = gate.then(calls([call("agent_cancel", json!({ "taskId": "task_1" }))]));
    far(
        &mut s,
        url,
        steps([
            calls([task_with("far", "x", json!({ "background": true }))]),
            cancel,
            say("done"),
        ]),
    );
    let run = s.start_run("go").await;
    let request = s.until_hit("far", 1).await.remove(0);
    gate.open();
    request.over.cancelled().await;
    assert_eq!(s.finished(&run).await["text"], "done");
}

async fn a_failure_while_deciding_is_the_tasks_error(mut s: Scenario) {
    let asks = json!({
        "type": "approval.requested",
        "approvalId": "a/b?c",
        "toolName": "deploy",
        "args": {},
    });
    let url = s.serve("far", move |hit| match hit.path.as_str() {
        "/chat" => Answer::events([asks.clone(), done("awaiting-approval", "")]),
        _ => Answer::refusal(404, "not pending"),
    });
    far(&mut s, url, steps([calls([task("far", "x")]), say("done")]));
    let pending = s.chat("go").await.pending();
    s.decide(&pending[0], json!({ "approved": false, "note": "no" }))
        .await
        .assert_answers("done");
    let decision = &s.hits("far")[1];
    assert!(
        decision.path.ends_with("/approvals/a%2Fb%3Fc"),
        "{}",
        decision.path
    );
    assert_eq!(
        (&decision.body, &s.last("lead").result(0)["code"]),
        (
            &json!({ "approved": false, "note": "no" }),
            &json!("REMOTE_REQUEST_FAILED")
        )
    );
}

async fn a_request_that_may_have_arrived_is_not_sent_again_unasked(mut s: Scenario) {
    let gate = Gate::default();
    let answer = gate.then(Answer::events([done("stop", "second time")]));
    let url = s.serve("far", move |_| answer.clone());
    far(&mut s, url, steps([calls([task("far", "x")]), say("done")]));
    let run = s.start_run("go").await;
    s.until_hit("far", 1).await;
    s.crash();
    gate.open();
    let approval = s.next_approval().await;
    assert_eq!(
        (&approval["kind"], s.hits("far").len()),
        (&json!("APPROVAL_KIND_OUTCOME_UNKNOWN"), 1)
    );
    s.rpc(
        "ApprovalService/DecideApproval",
        json!({ "approvalId": approval["id"], "approved": true }),
    )
    .await;
    s.finished(&run).await;
    assert!(s.last("lead").results[0].starts_with("second time"));
}

async fn cancelling_while_a_remote_is_paused_withdraws_its_approvals_too(mut s: Scenario) {
    let mut other = Scenario::embedded().await;
    other.tool("deploy", json!({ "needs_approval": "always" }));
    other.agent(
        "ops",
        json!({ "tools": ["deploy"] }),
        steps([
            calls(vec![call("deploy", json!({})); 2]),
            Gate::default().then(say("never")),
        ]),
    );
    far(
        &mut s,
        other.start().await + "/agents/ops",
        steps([calls([task("far", "x")])]),
    );
    let paused = s.chat("go").await;
    s.rpc("RunService/CancelRun", json!({ "runId": paused.run_id() }))
        .await;
    let theirs = other.rpc("RunService/ListRuns", json!({})).await["runs"][0]["id"].take();
    assert_eq!(
        other.finished(text(&theirs)).await["finishReason"],
        "FINISH_REASON_ABORTED"
    );
    assert!(other.hits("deploy").is_empty());
}

async fn a_remote_that_pauses_for_ever_is_charged_and_then_given_up(mut s: Scenario) {
    let asks = json!({ "type": "approval.requested", "approvalId": "a", "toolName": "deploy" });
    let url = s.serve("far", move |_| {
        Answer::events([asks.clone(), done("awaiting-approval", "")])
    });
    far(&mut s, url, steps([calls([task("far", "x")]), say("done")]));
    s.config["agents"]["lead"]["approve"] = true.into();
    assert_eq!(
        s.chat("go").await.assert_answers("done").done()["usage"]["delegated"]["totalTokens"],
        10
    );
    assert_contains(&s.last("lead").results[0], "paused more than 200 times");
}

async fn a_background_remote_is_awaited_and_an_unreachable_one_is_an_error(mut s: Scenario) {
    let (_socket, nowhere) = refusing_address();
    let url = s.serve("far", |_| Answer::events([done("stop", "from afar")]));
    let start = calls([
        task_with("far", "x", json!({ "background": true })),
        task("gone", "x"),
    ]);
    far(
        &mut s,
        url,
        steps([
            start,
            calls([call("agent_await", json!({ "taskId": "task_1" }))]),
            say("done"),
        ]),
    );
    s.config["agents"]["gone"] =
        json!({ "description": "Gone", "remote": { "url": format!("http://{nowhere}") } });
    s.config["agents"]["lead"]["subagents"] = json!(["far", "gone"]);
    s.chat("go").await.assert_answers("done");
    assert_eq!(
        s.asked("lead")[1].result(1)["code"],
        "REMOTE_REQUEST_FAILED"
    );
    assert_contains(&s.last("lead").result(0)["result"], "from afar");
}
