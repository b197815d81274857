//! A2A between two Retinues, and its guards. `tests/python/interop` has the official SDK on either
//! side.

use crate::support::*;

scenarios![
    one_retinue_is_anothers_sub_agent_with_its_approvals_and_questions,
    a_worker_that_leaves_or_dies_is_replaced_without_sending_again,
    whatever_a_remote_does_becomes_a_coded_error_without_the_token,
    scopes_and_tenants_apply_to_a2a_and_mcp,
    a_message_that_is_sent_again_decides_nothing_more,
    a_cancellation_reaches_a_task_whose_id_is_still_on_its_way,
    a_decision_waits_while_the_remote_works_on_another,
];

const TOKEN: &str = "tok-5c1e9b0d44";

fn far(s: &mut Scenario, name: &str, url: String) {
    s.set_env("FAR_TOKEN", TOKEN);
    let remote =
        json!({ "protocol": "a2a", "url": url, "token_env": "FAR_TOKEN", "idle_timeout": "2s" });
    s.config["agents"][name] = json!({ "description": "Far away", "remote": remote });
}

fn card(endpoint: &str) -> Answer {
    Answer::plain(json!({
        "supportedInterfaces": [
            { "url": endpoint, "protocolBinding": "JSONRPC", "protocolVersion": "1.0" },
        ],
    }))
}

fn message(part: Value, task: &Value) -> Value {
    json!({ "message": { "messageId": "m", "role": "ROLE_USER", "parts": [part], "taskId": task } })
}

async fn partner(model: impl Fn(&Asked) -> Answer + Send + Sync + 'static) -> (Scenario, String) {
    let mut there = Scenario::embedded().await;
    there.tool("pay", json!({ "needs_approval": "always" }));
    there.agent(
        "lead",
        json!({ "tools": ["pay"], "ask_question": true }),
        model,
    );
    there.config["auth"]["api_keys"]["us"] =
        json!({ "key_env": "KEY", "scopes": ["run", "approve"] });
    there.set_env("KEY", TOKEN);
    there.headers = vec![("authorization", format!("Bearer {TOKEN}"))];
    let url = there.start().await + "/agents/lead";
    (there, url)
}

async fn one_retinue_is_anothers_sub_agent_with_its_approvals_and_questions(mut s: Scenario) {
    let pay = |n: u64| call("pay", json!({ "n": n }));
    let asks = calls([
        pay(u64::MAX),
        pay(2),
        pay(3),
        call(
            "ask_question",
            json!({ "question": "Why?", "options": ["so"] }),
        ),
    ]);
    let (mut there, url) = partner(move |asked| {
        if asked.messages.len() == 1 {
            asks.clone()
        } else {
            say(asked.users.join("+"))
        }
    })
    .await;
    far(&mut s, "far", url);
    let resume = calls([task_with("far", "two", json!({ "taskId": "task_1" }))]);
    s.agent(
        "lead",
        json!({ "subagents": ["far"] }),
        steps([calls([task("far", "one")]), resume, say("done")]),
    );

    let first = s.chat("go").await.pending().remove(0);
    assert_eq!(
        (&first["toolName"], &first["args"], &first["subagentPath"]),
        (&json!("pay"), &json!({ "n": u64::MAX }), &json!(["far"]))
    );
    let second = s
        .decide(&first, json!({ "approved": false, "note": "too much" }))
        .await
        .pending()
        .remove(0);
    // Once a reviewer there has settled the second call, the approval here must not pass to the
    // third.
    let settled = there.inbox().await.remove(0);
    there
        .rpc(
            "ApprovalService/DecideApproval",
            json!({ "approvalId": settled["id"], "approved": false }),
        )
        .await;
    let third = s.approve(&second).await.pending().remove(0);
    assert_eq!(
        (&third["args"], there.hits("pay").len()),
        (&json!({ "n": 3 }), 0)
    );
    let question = s.approve(&third).await.pending().remove(0);
    assert_eq!(question["question"]["options"], json!(["so"]));
    s.decide(&question, json!({ "answer": "so" }))
        .await
        .assert_answers("done");

    assert_eq!(there.arguments("pay"), json!([{ "n": 3 }]));
    assert_contains(there.asked("lead")[1].results.concat(), "too much");
    assert!(
        s.last("lead").results[0].starts_with("one+two\n\n[remote sub-agent 'far': session 'a2a_")
    );
    assert!(!s.everything_written().await.contains(TOKEN));
}

async fn a_worker_that_leaves_or_dies_is_replaced_without_sending_again(mut s: Scenario) {
    let gate = Gate::default();
    let answer = gate.then(say("worth the wait"));
    let (there, url) = partner(move |_| answer.clone()).await;
    far(&mut s, "far", url);
    let background = calls([task_with("far", "go", json!({ "background": true }))]);
    let wait = calls([call("agent_await", json!({ "taskId": "task_1" }))]);
    s.agent(
        "lead",
        json!({ "subagents": ["far"] }),
        steps([background, wait, say("done")]),
    );
    s.mesh = true;
    let run = s.start_run("go").await;
    there.until_asked("lead", 1).await;
    until("the task's id to be stored", async || {
        s.everything_written().await.contains("a2a_").then_some(())
    })
    .await;

    let mut leaving = s.take("worker");
    leaving.signal(rustix::process::Signal::TERM);
    assert!(leaving.exits_cleanly().await && !leaving.log().contains("work under way"));
    s.add("worker").await;
    s.crash();
    gate.open();
    assert_eq!(s.finished(&run).await["text"], "done");
    assert_contains(s.last("lead").result(0), "worth the wait");
    assert_eq!(there.asked("lead").len(), 1);
}

async fn whatever_a_remote_does_becomes_a_coded_error_without_the_token(mut s: Scenario) {
    let task_in = |state: &str| {
        json!({
            "id": "t",
            "status": {
                "state": state,
                "message": { "parts": [{ "text": TOKEN[..5] }, { "text": TOKEN[5..] }] },
            },
        })
    };
    let result = |result: Value| Answer::plain(json!({ "result": result }));
    let cases = [
        (
            "refuses",
            Answer::refusal(401, TOKEN),
            "REMOTE_UNAUTHORIZED",
        ),
        (
            "breaks",
            Answer::refusal(500, TOKEN),
            "HTTP 500: [redacted]",
        ),
        (
            "errs",
            Answer::plain(json!({ "error": { "code": -32603, "message": TOKEN } })),
            "error -32603: [redacted]",
        ),
        (
            "fails",
            result(json!({ "task": task_in("TASK_STATE_REJECTED") })),
            "TASK_STATE_REJECTED",
        ),
        ("babbles", Answer::plain("<html>"), "not JSON"),
        (
            "floods",
            Answer {
                endless: true,
                ..Answer::plain("x".repeat(1 << 16))
            },
            "limit of 16 MiB",
        ),
        (
            "misleads",
            Answer::default(),
            "no A2A 1.0 interface at http://127.0.0.1",
        ),
    ];
    for (name, answer, _) in cases.clone() {
        // Another name for this very server, which is all the same not the host that was
        // configured.
        let endpoint = format!("{}/{name}/rpc", s.url).replace(
            "127.0.0.1",
            if name == "misleads" {
                "localhost"
            } else {
                "127.0.0.1"
            },
        );
        let card = card(&endpoint);
        let url = s.serve(name, move |hit| {
            if hit.path == "/rpc" {
                answer.clone()
            } else {
                card.clone()
            }
        });
        far(&mut s, name, url);
    }
    let names = cases.clone().map(|(name, ..)| name);
    s.agent(
        "lead",
        json!({ "subagents": names }),
        steps([calls(names.map(|name| task(name, "go"))), say("done")]),
    );
    s.chat("go").await.assert_answers("done");
    for (result, (_, _, piece)) in s.last("lead").results.iter().zip(cases) {
        assert_contains(result, r#""code":"REMOTE_"#);
        assert_contains(result, piece);
    }
    assert_eq!(
        (
            s.hits("misleads").len(),
            s.hits("fails")[1].header("authorization")
        ),
        (1, &*format!("Bearer {TOKEN}"))
    );
    assert!(!s.everything_written().await.contains(TOKEN));
}

async fn scopes_and_tenants_apply_to_a2a_and_mcp(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    s.agent("lead", json!({ "tools": ["pay"] }), |_| {
        calls([call("pay", json!({}))])
    });
    for (name, tenant, scopes) in [
        ("app", "north", &["run"][..]),
        ("reviewer", "north", &["approve"]),
        ("stranger", "south", &["run", "approve"]),
    ] {
        s.config["auth"]["api_keys"][name] =
            json!({ "key_env": name, "tenant": tenant, "scopes": scopes });
        s.set_env(name, name);
    }
    let key = |name: &str| {
        vec![
            ("authorization", format!("Bearer {name}")),
            ("a2a-version", "1.0".to_owned()),
        ]
    };
    let send = "/agents/lead/a2a/message:send";
    let hello = message(json!({ "text": "go" }), &json!(""));
    for (name, status) in [("nobody", 401), ("reviewer", 403)] {
        s.headers = key(name);
        assert_eq!(
            s.get("/agents/lead/.well-known/agent-card.json")
                .await
                .status,
            status
        );
        for path in [send, "/agents/lead/a2a", "/mcp"] {
            assert_eq!(s.post(path, hello.clone()).await.status, status, "{path}");
        }
    }

    s.headers = key("app");
    assert_eq!(
        s.get("/agents/lead/.well-known/agent-card.json").await.json["securitySchemes"]["bearer"]["httpAuthSecurityScheme"]
            ["scheme"],
        "Bearer"
    );
    let task = s.post(send, hello.clone()).await.json["task"].take();
    assert_eq!(
        (
            &task["status"]["state"],
            &s.post(send, hello).await.json["task"]
        ),
        (&json!("TASK_STATE_AUTH_REQUIRED"), &task)
    );
    let approval = message(
        json!({
            "data": { "approved": true, "approvalId": task["status"]["message"]["messageId"] },
        }),
        &task["id"],
    );
    let refused = s.post(send, approval.clone()).await;
    assert_eq!(
        (
            refused.status,
            &refused.json["error"]["details"][0]["reason"]
        ),
        (403, &json!("PERMISSION_DENIED"))
    );

    s.headers = key("stranger");
    assert_eq!(s.post(send, approval).await.status, 404);
    assert_eq!(
        s.post(
            &format!("/agents/lead/a2a/tasks/{}:cancel", text(&task["id"])),
            json!({})
        )
        .await
        .status,
        404
    );
    assert!(
        !s.get("/agents/lead/a2a/tasks").await.body.contains("run_") && s.hits("pay").is_empty()
    );
}

async fn a_message_that_is_sent_again_decides_nothing_more(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    let ask = calls([call("ask_question", json!({ "question": "Why?" }))]);
    let pay = calls([call("pay", json!({}))]);
    s.agent(
        "lead",
        json!({ "tools": ["pay"], "ask_question": true }),
        steps([ask.clone(), ask, pay]),
    );
    let mut send = async |part, task: &Value| {
        s.post("/agents/lead/a2a/message:send", message(part, task))
            .await
            .json["task"]
            .take()
    };
    let id = send(json!({ "text": "go" }), &json!("")).await["id"].take();
    let second_question = send(json!({ "text": "one" }), &id).await;
    assert_eq!(send(json!({ "text": "one" }), &id).await, second_question);
    let first_call = send(json!({ "text": "two" }), &id).await;
    assert_eq!(
        send(json!({ "data": { "approved": true } }), &id).await,
        Value::Null
    );
    let approval = json!({
        "data": { "approved": true, "approvalId": first_call["status"]["message"]["messageId"] },
    });
    let second_call = send(approval.clone(), &id).await;
    assert_eq!(
        (send(approval, &id).await, s.hits("pay").len()),
        (second_call, 1)
    );
}

async fn a_cancellation_reaches_a_task_whose_id_is_still_on_its_way(mut s: Scenario) {
    let gate = Gate::default();
    let card = card(&format!("{}/slow/rpc", s.url));
    let task_made = gate.then(Answer::plain(json!({
        "result": { "task": { "id": "t1", "status": { "state": "TASK_STATE_WORKING" } } },
    })));
    let url = s.serve("slow", move |hit| {
        if hit.path == "/rpc" {
            task_made.clone()
        } else {
            card.clone()
        }
    });
    far(&mut s, "far", url);
    s.config["agents"]["far"]["remote"]["idle_timeout"] = "1m".into();
    s.agent("lead", json!({ "subagents": ["far"] }), |_| {
        calls([task("far", "go")])
    });
    let run = s.start_run("go").await;
    s.until_hit("slow", 2).await;
    s.rpc("RunService/CancelRun", json!({ "runId": run })).await;
    gate.open();
    let last = s.until_hit("slow", 4).await.remove(3).body;
    assert_eq!(
        (&last["method"], &last["params"]["id"]),
        (&json!("CancelTask"), &json!("t1"))
    );
}

async fn a_decision_waits_while_the_remote_works_on_another(mut s: Scenario) {
    let gate = Gate::default();
    let pay = |n: u32| call("pay", json!({ "n": n }));
    let (mut there, url) = partner(steps([calls([pay(1), pay(2)]), say("paid")])).await;
    let held = gate.then(Answer::plain("ok"));
    there.serve("pay", move |_| held.clone());
    far(&mut s, "far", url);
    s.agent(
        "lead",
        json!({ "subagents": ["far"] }),
        steps([calls([task("far", "go")]), say("done")]),
    );
    let run = s.start_run("go").await;
    let ours = s.next_approval().await;
    let theirs = there.inbox().await.remove(1);
    there
        .rpc(
            "ApprovalService/DecideApproval",
            json!({ "approvalId": theirs["id"], "approved": true }),
        )
        .await;
    there.until_hit("pay", 1).await;
    s.rpc(
        "ApprovalService/DecideApproval",
        json!({ "approvalId": ours["id"], "approved": true }),
    )
    .await;
    tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    gate.open();
    s.finished(&run).await;
    assert_eq!(there.arguments("pay"), json!([{ "n": 2 }, { "n": 1 }]));
}
