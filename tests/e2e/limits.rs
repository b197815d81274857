//! Input past each stated limit is refused by name, in bounded memory, and the server goes on.

use std::{convert::Infallible, fs};

use futures::{StreamExt, stream};
use reqwest::Method;

use crate::support::*;

scenarios![
    a_gigabyte_is_refused_without_being_read,
    deep_nesting_is_refused_wherever_json_enters,
    endless_streams_are_cut_off,
    a_watcher_that_never_reads_costs_no_memory_and_misses_nothing,
    ten_times_the_admission_limit_is_refused_and_the_rest_finishes,
];

/// Each test sends more than this.
const MEMORY_CAP_MIB: u64 = 256;

async fn assert_unharmed(s: &mut Scenario) {
    assert_eq!(s.get("/ready").await.status, 200);
    for server in s.servers.iter().filter(|_| cfg!(target_os = "linux")) {
        assert!(
            server.peak_mib() < MEMORY_CAP_MIB,
            "{} took {} MiB",
            server.role,
            server.peak_mib()
        );
    }
}

fn nested(depth: usize) -> String {
    format!(r#"{}1{}"#, r#"{"not":"#.repeat(depth), "}".repeat(depth))
}

async fn a_gigabyte_is_refused_without_being_read(mut s: Scenario) {
    s.agent("lead", json!({}), |_| say("done"));
    let url = s.start().await;
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .http2_prior_knowledge()
        .build()
        .unwrap();
    let send = async |path: &str, kind: &str, head: &'static [u8], length: Option<usize>| {
        let body =
            stream::iter([head.to_vec()]).chain(stream::repeat(vec![b' '; 1 << 16]).take(1 << 14));
        let request = client
            .post(format!("{url}{path}"))
            .header("content-type", kind);
        let request = length.into_iter().fold(request, |request, length| {
            request.header("content-length", length)
        });
        request
            .body(reqwest::Body::wrap_stream(body.map(Ok::<_, Infallible>)))
            .send()
            .await
            .unwrap()
    };
    for path in ["/retinue.v1.RunService/Run", "/agents/lead/chat"] {
        for length in [None, Some(1 << 30)] {
            let refused = Reply::read(send(path, "application/json", b"", length).await).await;
            assert_contains(
                &refused.assert_refused(413, "REQUEST_TOO_LARGE").body,
                "48 MiB",
            );
        }
    }
    let refused = send(
        "/retinue.v1.RunService/Run",
        "application/grpc",
        &[0, 0x40, 0, 0, 0],
        None,
    )
    .await;
    assert_contains(
        refused.headers()["grpc-message"].to_str().unwrap(),
        "50331648",
    );
    assert_unharmed(&mut s).await;
}

async fn deep_nesting_is_refused_wherever_json_enters(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    let deep_call = json!({ "name": "gate", "arguments": nested(100_000) });
    s.agent(
        "lead",
        json!({ "tools": ["gate"] }),
        steps([calls([deep_call, call("gate", json!({}))]), say("done")]),
    );
    s.agent("typed", json!({ "output": { "type": "object" } }), |_| {
        say(nested(100_000))
    });

    let approval = s.chat("go").await.pending().remove(0);
    let id = text(&approval["approvalId"]);
    let deep = nested(100_000);
    let schema = format!(r#"{{"model": "lead/m", "output": {}}}"#, nested(1000));
    for (path, body, cause) in [
        (
            "/retinue.v1.RunService/Run".to_owned(),
            format!(r#"{{"metadata": {deep}}}"#),
            "expected a string",
        ),
        (
            format!("/agents/lead/chat/s1/approvals/{id}"),
            format!(r#"{{"args": {deep}}}"#),
            "recursion limit",
        ),
        (
            "/retinue.v1.ApprovalService/DecideApproval".to_owned(),
            json!({ "approvalId": id, "approved": true, "argumentsJson": deep }).to_string(),
            "recursion limit",
        ),
        (
            "/retinue.v1.AgentService/PutAgent".to_owned(),
            json!({ "name": "x", "definitionJson": schema }).to_string(),
            "64 levels",
        ),
    ] {
        let request = s
            .request(Method::POST, &path)
            .await
            .header("content-type", "application/json")
            .body(body);
        let refused = Reply::read(request.send().await.unwrap()).await;
        assert_eq!(refused.status, 400, "{path}");
        assert_contains(refused.body, cause);
    }
    s.approve(&approval).await.assert_answers("done");
    assert_eq!(
        (&s.last("lead").result(0)["code"], s.hits("gate").len()),
        (&json!("TOOL_ARGUMENTS_INVALID"), 1)
    );
    let typed = s
        .rpc("RunService/Run", json!({ "agent": "typed", "input": "go" }))
        .await;
    assert_eq!(typed["run"]["finishReason"], "FINISH_REASON_OUTPUT_INVALID");
    assert_unharmed(&mut s).await;
}

async fn endless_streams_are_cut_off(mut s: Scenario) {
    let endless = |part: String| Answer {
        parts: vec![part],
        endless: true,
        ..Answer::events([])
    };
    let line = endless("data: ".repeat(10_000));
    let text = endless(
        Answer::events([chunk(json!({ "content": "x".repeat(60_000) }), None)])
            .parts
            .concat(),
    );
    let nothing = endless(
        Answer::events([json!({ "choices": [], "padding": "x".repeat(60_000) })])
            .parts
            .concat(),
    );
    for (name, answer) in [("line", line.clone()), ("text", text), ("nothing", nothing)] {
        s.agent(name, json!({}), move |_| answer.clone());
        s.config["providers"][name]["max_retries"] = 0.into();
    }
    let for_tool = line.clone();
    s.tool_with("flood", json!({}), move |_| for_tool.clone());
    s.config["tools"]["yes"] = json!({ "command": ["yes"], "timeout": "1s" });
    s.config["agents"]["far"] =
        json!({ "description": "Far", "remote": { "url": s.serve("far", move |_| line.clone()) } });
    let all = calls([
        call("flood", json!({})),
        call("yes", json!({})),
        task("far", "x"),
    ]);
    s.agent(
        "lead",
        json!({ "tools": ["flood", "yes"], "subagents": ["far"] }),
        steps([all, say("done")]),
    );

    for (agent, cause) in [
        ("line", "limit of 16 MiB"),
        ("text", "limit of 3500000 bytes"),
        ("nothing", "limit of 128 MiB"),
    ] {
        assert_contains(
            &s.rpc("RunService/Run", json!({ "agent": agent, "input": "go" }))
                .await["run"]["error"],
            cause,
        );
    }
    let reply = s.chat("go").await;
    assert_contains(
        &reply.assert_answers("done").body[reply.body.find("[Output cut").unwrap()..],
        "at 3500000 bytes",
    );
    assert_eq!(s.last("lead").result(1)["code"], "TOOL_TIMEOUT");
    assert_contains(s.last("lead").result(2), "limit of 16 MiB");
    assert_unharmed(&mut s).await;
}

async fn a_watcher_that_never_reads_costs_no_memory_and_misses_nothing(mut s: Scenario) {
    s.tool_with("dump", json!({}), |_| Answer::plain("x".repeat(1_000_000)));
    let lead = |asked: &Asked| {
        if asked.step < 40 {
            calls([call("dump", json!({}))])
        } else {
            say("done")
        }
    };
    s.agent(
        "lead",
        json!({
            "tools": ["dump"],
            "max_result_chars": 100,
            "max_steps": 41,
            "ask_question": true,
        }),
        move |asked| {
            if asked.step == 0 {
                calls([call("ask_question", json!({ "question": "Ready?" }))])
            } else {
                lead(asked)
            }
        },
    );
    let run = s.start_run("go").await;
    let mut unread = Vec::new();
    for _ in 0..10 {
        unread.push(
            s.open("/retinue.v1.RunService/WatchRun", json!({ "runId": run }))
                .await,
        );
    }
    let question = s.next_approval().await;
    s.rpc(
        "ApprovalService/DecideApproval",
        json!({ "approvalId": question["id"], "answer": "yes" }),
    )
    .await;
    until("the run", async || {
        (s.get_run(&run).await["state"] == "RUN_STATE_DONE").then_some(())
    })
    .await;
    assert_unharmed(&mut s).await;
    let events = Reply::read(unread.remove(0)).await.events;
    assert_eq!(
        events
            .iter()
            .filter(|next| next["event"]["toolDone"]["toolName"] == "dump")
            .count(),
        39
    );
}

async fn ten_times_the_admission_limit_is_refused_and_the_rest_finishes(mut s: Scenario) {
    let gate = Gate::default();
    s.flags = vec!["--max-active-runs", "50"];
    s.agent("lead", json!({}), steps([gate.then(say("done"))]));
    s.agent("asker", json!({ "ask_question": true }), |_| {
        calls([call("ask_question", json!({ "question": "Why?" }))])
    });
    s.config["auth"]["api_keys"] =
        json!({ "a": { "key_env": "A", "tenant": "a" }, "b": { "key_env": "B", "tenant": "b" } });
    s.env
        .extend(["A", "B"].map(|name| (name.to_owned(), name.to_owned())));
    s.headers = vec![("authorization", "Bearer A".to_owned())];
    // A paused run does not count.
    s.rpc("RunService/Run", json!({ "agent": "asker", "input": "go" }))
        .await;

    let start =
        |number: usize| json!({ "agent": "lead", "input": "go", "requestId": number.to_string() });
    let mut requests = Vec::new();
    for number in 0..500 {
        let request = s
            .request(Method::POST, "/retinue.v1.RunService/StartRun")
            .await;
        requests.push(
            request
                .header("content-type", "application/json")
                .body(start(number).to_string()),
        );
    }
    let send =
        async |request: reqwest::RequestBuilder| Reply::read(request.send().await.unwrap()).await;
    let replies: Vec<_> = stream::iter(requests)
        .map(send)
        .buffered(100)
        .collect()
        .await;
    let (accepted, refused): (Vec<_>, Vec<_>) = replies
        .iter()
        .enumerate()
        .partition(|(_, reply)| reply.status == 200);
    assert_eq!(accepted.len(), 50);
    for (_, reply) in refused {
        assert_contains(
            &reply.assert_refused(429, "RESOURCE_EXHAUSTED").body,
            "limit of 50 active runs",
        );
    }
    assert_eq!(
        s.rpc("RunService/StartRun", start(accepted[0].0)).await["run"]["id"],
        accepted[0].1.json["run"]["id"]
    );
    let own = std::mem::replace(
        &mut s.headers,
        vec![("authorization", "Bearer B".to_owned())],
    );
    s.rpc("RunService/StartRun", start(0)).await;
    s.headers = own;

    gate.open();
    for (_, reply) in accepted {
        assert_eq!(
            s.finished(text(&reply.json["run"]["id"])).await["text"],
            "done"
        );
    }
    until("room again", async || {
        (s.try_rpc("RunService/Run", start(500)).await.status == 200).then_some(())
    })
    .await;
    assert_unharmed(&mut s).await;
}

#[tokio::test]
async fn a_configuration_that_explodes_or_never_ends_is_refused() {
    let s = Scenario::embedded().await;
    let bomb = |seed: &str| {
        let levels = (1..12).map(|level| {
            format!(
                "a{level}: &a{level} [{}]\n",
                format!("*a{},", level - 1).repeat(9)
            )
        });
        format!("a0: &a0 {seed}\n{}", levels.collect::<String>())
    };
    let indented = (0..2000)
        .map(|level| format!("{}a:\n", " ".repeat(level)))
        .collect();
    let schema = format!("tools: {{ t: {{ caller: true, input: {} }} }}", nested(100));
    for content in [
        bomb("x"),
        bomb(&"x".repeat(1 << 20)),
        "[".repeat(100_000),
        indented,
        schema,
    ] {
        fs::write(s.folder.path().join("bad.yaml"), content).unwrap();
        let refused = s.cli(&["check", "-c", "bad.yaml"], "").await;
        assert_eq!(refused.code, 1);
        assert_contains(
            refused.stderr,
            "over the limit of 100000 keys and values, 16 MiB of text or 64 levels",
        );
    }
}
