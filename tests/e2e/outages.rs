//! Providers, tool servers and extensions that go away and come back.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use crate::support::*;

scenarios![
    a_providers_outage_is_waited_out_without_a_slot_and_across_a_crash,
    patience_runs_out_even_if_each_stream_begins,
    mistakes_fail_at_once,
    an_approved_call_waits_for_its_server_and_is_sent_once,
    only_a_call_that_is_safe_to_repeat_waits_after_it_was_sent,
    a_hook_waits_for_its_extension,
    a_cancellation_ends_a_wait,
    an_mcp_server_that_restarts_is_waited_for,
    an_optional_mcp_server_is_left_out,
    a_run_that_reaches_its_budget_still_waits_to_tell_its_hook,
];

/// Whether a stand-in is down. It starts so.
#[derive(Clone, Default)]
struct Outage(Arc<AtomicBool>);

impl Outage {
    fn end(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    fn lasts(&self) -> bool {
        !self.0.load(Ordering::SeqCst)
    }

    fn or(&self, answer: Answer) -> Answer {
        if self.lasts() {
            Answer::refusal(503, "a secret page")
        } else {
            answer
        }
    }
}

async fn next_wait(s: &mut Scenario, id: &str) -> Value {
    until("a wait", async || {
        items(&s.get_run(id).await["waits"]).first().cloned()
    })
    .await
}

fn of_kind(events: &[Value], kind: &str) -> Vec<Value> {
    events
        .iter()
        .filter_map(|event| event.get(kind).cloned())
        .collect()
}

async fn a_providers_outage_is_waited_out_without_a_slot_and_across_a_crash(mut s: Scenario) {
    s.flags = vec!["--slots", "1"];
    let outage = Outage::default();
    let down = outage.clone();
    s.agent("a", json!({}), move |_| down.or(say("found")));
    s.agent("b", json!({}), |_| say("quick"));
    let lead = |asked: &Asked| match asked.step {
        0 => calls([task(asked.input(), "x")]),
        _ => say(&asked.results[0]),
    };
    s.agent("lead", json!({ "subagents": ["a", "b"] }), lead);
    let id = s.start_run("a").await;
    let wait = next_wait(&mut s, &id).await;
    assert_eq!(wait["kind"], "WAIT_KIND_PROVIDER");
    assert_eq!(wait["name"], "a/m");
    assert_eq!(wait["subagent"]["taskId"], "task_1");
    assert_contains(&wait["reason"], "HTTP 503");
    assert_contains(&s.run("b", json!({})).await["text"], "quick");

    let url = s.start().await;
    let shown = s.cli(&["runs", "show", &id, "--server", &url], "").await;
    assert_contains(shown.stdout, "provider a/m since 20");

    s.crash();
    assert_eq!(next_wait(&mut s, &id).await, wait);
    let asked = s.asked("a").len();
    s.until_asked("a", asked + 1).await;
    outage.end();
    let events = s.events(&id).await;
    assert_contains(&of_kind(&events, "runDone")[0]["text"], "found");
    assert_eq!(of_kind(&events, "waitStart").len(), 1);
    assert_eq!(
        pluck(&of_kind(&events, "waitDone"), "answered"),
        json!([true])
    );
    assert_eq!(
        of_kind(&events, "providerRetry").len(),
        5,
        "the tries of a wait have no events"
    );
    assert!(s.get_run(&id).await["waits"].is_null());
}

async fn patience_runs_out_even_if_each_stream_begins(mut s: Scenario) {
    s.agent("lead", json!({}), |_| {
        Answer::events([chunk(json!({ "content": "cut" }), None)])
    });
    s.config["providers"]["lead"]["max_retries"] = 0.into();
    s.config["providers"]["lead"]["patience"] = "2s".into();
    let reply = s.chat("go").await;
    assert_contains(
        reply.assert_ends("error").done(),
        "the stream ended before the reply did",
    );
    let waits = reply.of("wait.start");
    assert!(
        waits.iter().all(|wait| wait["since"] == waits[0]["since"]),
        "{waits:?}"
    );
    assert_eq!(reply.of("wait.done").len(), waits.len());
    assert!(s.asked("lead").len() > 1);
}

async fn mistakes_fail_at_once(mut s: Scenario) {
    let quota = json!({ "error": { "code": "insufficient_quota", "message": "pay up" } });
    let refusals = [
        ("key", Answer::refusal(401, "no")),
        ("request", Answer::refusal(400, "no")),
        ("quota", Answer::refusal(429, &quota)),
        ("streamed-quota", Answer::events([quota])),
        ("counted", Answer::refusal(503, "down")),
        ("address", say("never reached")),
        ("page", Answer::plain("<html></html>")),
    ];
    for (name, answer) in refusals.clone() {
        s.agent(name, json!({}), steps([answer]));
    }
    s.config["providers"]["counted"]["max_retries"] = 2.into();
    s.config["providers"]["page"]["max_retries"] = 1.into();
    s.config["providers"]["page"]["patience"] = "1h".into();
    let (_socket, nowhere) = refusing_address();
    s.config["providers"]["address"]["base_url"] = format!("http://{nowhere}").into();
    for ((name, _), requests) in refusals.into_iter().zip([1, 1, 1, 1, 3, 0, 2]) {
        let run = s.run("go", json!({ "agent": name })).await;
        assert_eq!(run["error"]["code"], "PROVIDER_FAILED", "{name}");
        assert_eq!(s.asked(name).len(), requests, "{name}");
    }
}

async fn an_approved_call_waits_for_its_server_and_is_sent_once(mut s: Scenario) {
    s.tool("refund", json!({ "needs_approval": "always" }));
    let (socket, address) = refusing_address();
    s.config["tools"]["refund"]["http"]["url"] = format!("http://{address}/refund").into();
    let lead = steps([calls([call("refund", json!({}))]), say("done")]);
    s.agent("lead", json!({ "tools": ["refund"] }), lead);
    let id = s.start_run("go").await;
    let approval = s.next_approval().await;
    let decision = json!({ "approvalId": approval["id"], "approved": true });
    s.rpc("ApprovalService/DecideApproval", decision).await;
    let wait = next_wait(&mut s, &id).await;
    assert_eq!(
        (&wait["kind"], &wait["name"]),
        (&json!("WAIT_KIND_TOOL"), &json!("refund"))
    );

    Line::new().serve(socket.listen(16).unwrap(), &s.address());
    let events = s.events(&id).await;
    assert_eq!(s.last("lead").results, ["refund ok"]);
    assert_eq!(s.hits("refund").len(), 1);
    assert_eq!(of_kind(&events, "approvalRequested").len(), 1);
}

async fn only_a_call_that_is_safe_to_repeat_waits_after_it_was_sent(mut s: Scenario) {
    let outage = Outage::default();
    let down = outage.clone();
    s.tool_with("look", json!({ "read_only": true }), move |_| {
        down.or(Answer::plain("seen"))
    });
    s.tool_with("pay", json!({}), |_| Answer::refusal(503, "down"));
    let wanted = ["pay", "look", "look", "look"].map(|name| call(name, json!({})));
    s.agent(
        "lead",
        json!({ "tools": ["look", "pay"] }),
        steps([calls(wanted), say("done")]),
    );
    let id = s.start_run("go").await;
    assert_eq!(next_wait(&mut s, &id).await["reason"], "HTTP 503");
    s.until_hit("look", 4).await;
    outage.end();

    let events = s.events(&id).await;
    let results = s.last("lead").results;
    assert_contains(&results[0], "HTTP 503");
    assert_eq!(results[1..], ["seen"; 3]);
    assert_eq!(s.hits("pay").len(), 1);
    assert_eq!(
        of_kind(&events, "waitStart").len(),
        1,
        "calls to one tool share a wait"
    );
}

/// A lead with one call, whose `after_tool` hook is on an extension that is unavailable.
fn audited_lead(s: &mut Scenario) -> (Extension, Outage) {
    let outage = Outage::default();
    let down = outage.clone();
    let extension = Extension::start(move |_, _| {
        if down.lasts() {
            json!("unavailable")
        } else {
            Value::Null
        }
    });
    s.config["extensions"]["ops"] = json!({ "url": extension.url });
    s.tool("pay", json!({}));
    let hooks = json!({ "after_tool": "ops/audit", "on_run_end": "ops/audit" });
    let lead = steps([calls([call("pay", json!({}))]), say("done")]);
    s.agent("lead", json!({ "tools": ["pay"], "hooks": hooks }), lead);
    (extension, outage)
}

async fn a_hook_waits_for_its_extension(mut s: Scenario) {
    let (extension, outage) = audited_lead(&mut s);
    let id = s.start_run("go").await;
    let wait = next_wait(&mut s, &id).await;
    assert_eq!(
        (&wait["kind"], &wait["name"]),
        (&json!("WAIT_KIND_EXTENSION"), &json!("ops"))
    );
    outage.end();
    assert_eq!(s.finished(&id).await["text"], "done");
    assert_eq!(s.hits("pay").len(), 1);
    let audits = extension.got("after_tool");
    assert_eq!(audits[0], audits[1], "the same request is sent again");
}

async fn a_cancellation_ends_a_wait(mut s: Scenario) {
    let _extension = audited_lead(&mut s);
    let id = s.start_run("go").await;
    next_wait(&mut s, &id).await;
    s.rpc("RunService/CancelRun", json!({ "runId": id })).await;
    let events = s.events(&id).await;
    assert_eq!(of_kind(&events, "waitStart").len(), 1);
    assert_eq!(
        of_kind(&events, "waitDone"),
        [json!({ "kind": "WAIT_KIND_EXTENSION", "name": "ops" })]
    );
}

async fn an_mcp_server_that_restarts_is_waited_for(mut s: Scenario) {
    let outage = Outage::default();
    let down = outage.clone();
    let url = s.serve("mcp", move |hit| down.or(crate::mcp::server(hit, true)));
    s.config["mcp_servers"]["files"] = json!({ "http": { "url": url } });
    let lead = steps([calls([call("files_read", json!({}))]), say("done")]);
    s.agent("lead", json!({ "tools": ["files/*"] }), lead);
    let id = s.start_run("go").await;
    let wait = next_wait(&mut s, &id).await;
    assert_eq!(
        (&wait["kind"], &wait["name"]),
        (&json!("WAIT_KIND_TOOL_LIST"), &json!("files"))
    );
    outage.end();
    let events = s.events(&id).await;
    assert_eq!(of_kind(&events, "toolDone").len(), 1, "{events:?}");
}

async fn an_optional_mcp_server_is_left_out(mut s: Scenario) {
    let url = s.serve("mcp", |_| Answer::refusal(503, "down"));
    s.config["mcp_servers"]["files"] = json!({ "http": { "url": url }, "optional": true });
    s.tool("look", json!({}));
    s.agent(
        "lead",
        json!({ "tools": ["look", "files/*", "files/files.read"] }),
        |_| say("done"),
    );
    s.chat("go").await.assert_answers("done");
    assert_eq!(s.last("lead").tools, ["look"]);
}

async fn a_run_that_reaches_its_budget_still_waits_to_tell_its_hook(mut s: Scenario) {
    let (_extension, outage) = audited_lead(&mut s);
    s.config["agents"]["lead"]["limits"] = json!({ "max_tokens": 1 });
    let id = s.start_run("go").await;
    next_wait(&mut s, &id).await;
    let impatient = s
        .rpc(
            "RunService/StartRun",
            json!({ "agent": "lead", "input": "go" }),
        )
        .await;
    let impatient = text(&impatient["run"]["id"]);
    next_wait(&mut s, impatient).await;
    s.rpc("RunService/CancelRun", json!({ "runId": impatient }))
        .await;
    s.finished(impatient).await;
    outage.end();
    assert_eq!(
        s.finished(&id).await["finishReason"],
        "FINISH_REASON_BUDGET_EXCEEDED"
    );
}
