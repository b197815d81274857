//! MCP servers that are fragile, slow, stuck or changing.

use std::sync::{Arc, Mutex};

use crate::{mcp, support::*};

const PROGRAM: &str = include_str!("support/mcp-server.sh");

/// A lead that calls the tools that its message names: together, or after a comma in a new step.
pub fn lead_with_program(s: &mut Scenario, mut server: Value) {
    server["command"] = json!(["sh", "-c", PROGRAM]);
    lead_with(s, server);
}

pub fn lead_with(s: &mut Scenario, server: Value) {
    s.config["mcp_servers"]["local"] = server;
    s.agent("lead", json!({ "tools": ["local/*"] }), |asked| match asked
        .input()
        .split(", ")
        .nth(asked.step)
    {
        Some(names) => calls(names.split(' ').map(|name| call(name, json!({})))),
        None => say(asked.results.join(" ")),
    });
}

async fn results(s: &mut Scenario, input: &str) -> String {
    text(&s.chat(input).await.assert_ends("stop").done()["text"]).to_owned()
}

#[tokio::test]
async fn a_server_that_must_be_greeted_first_gives_its_instructions_and_new_tools() {
    let mut s = Scenario::embedded().await;
    lead_with_program(&mut s, json!({}));
    assert!(
        results(&mut s, "unlock, extra")
            .await
            .parse::<u32>()
            .is_ok()
    );
    let asked = s.asked("lead");
    assert!(
        asked[0]
            .system
            .ends_with("of its tools\nAmounts are in cents.")
    );
    let has_extra = |asked: &Asked| asked.tools.contains(&"extra".to_owned());
    assert!(!has_extra(&asked[0]) && has_extra(&asked[1]));
}

#[tokio::test]
async fn calls_that_wait_behind_others_are_not_late_and_a_stuck_server_is_replaced() {
    let mut s = Scenario::embedded().await;
    let brief = json!({ "timeout": "300ms" });
    lead_with_program(
        &mut s,
        json!({ "timeout": "2s", "tools": { "hang": brief, "pid": brief } }),
    );
    let queued = results(&mut s, &["slow"; 7].join(" ")).await;
    let first = queued.split(' ').next().unwrap();
    assert_eq!(queued, [first; 7].join(" "));

    assert_contains(results(&mut s, "hang").await, "TOOL_TIMEOUT");
    let second = until("another process", async || {
        results(&mut s, "pid").await.parse::<u32>().ok()
    })
    .await;
    assert_ne!(second.to_string(), first);
}

#[tokio::test]
async fn broken_unicode_costs_a_character_and_not_the_result() {
    let mut s = Scenario::embedded().await;
    lead_with_program(&mut s, json!({}));
    assert_eq!(results(&mut s, "broken").await, "a\u{fffd} b\u{fffd}");

    for (kind, frame) in [
        ("application/json", "{}"),
        ("text/event-stream", "data: {}\n\n"),
    ] {
        let url = s.serve("disk", move |hit| {
            let usual = mcp::server(hit, false);
            if hit.body["method"] != "tools/call" {
                return usual;
            }
            let message = usual.parts[0].replace("files.read", r"half \ud83d");
            Answer {
                headers: vec![("content-type", kind)],
                ..Answer::plain(frame.replace("{}", &message))
            }
        });
        s.crash();
        lead_with(&mut s, json!({ "http": { "url": url } }));
        assert!(
            results(&mut s, "files_read")
                .await
                .starts_with("half \u{fffd}\n"),
            "{kind}"
        );
    }
}

#[tokio::test]
async fn a_rotated_token_costs_neither_a_call_nor_the_session() {
    let mut s = Scenario::embedded().await;
    let valid = Arc::new(Mutex::new(""));
    let wanted = valid.clone();
    let url = s.serve("disk", move |hit| {
        let token = hit.header("x-api-key");
        if token != *wanted.lock().unwrap() {
            return Answer::refusal(401, "");
        }
        let mut answer = mcp::server(hit, false);
        if hit.body["method"] == "tools/call" {
            answer.parts[0] = answer.parts[0].replace("files.read", token);
        }
        answer
    });
    lead_with(
        &mut s,
        json!({ "http": { "url": url, "headers_file": { "x-api-key": "token" } } }),
    );
    for token in ["first-token", "second-token"] {
        *valid.lock().unwrap() = token;
        std::fs::write(s.folder.path().join("token"), token).unwrap();
        assert!(
            results(&mut s, "files_read")
                .await
                .starts_with("[redacted]\n")
        );
    }
    let hits = s.hits("disk");
    assert_eq!(
        hits.iter()
            .filter(|hit| hit.body["method"] == "initialize")
            .count(),
        1
    );
}

#[tokio::test]
async fn a_session_that_is_refused_with_a_400_is_opened_again() {
    let mut s = Scenario::embedded().await;
    let sessions = Arc::new(Mutex::new(vec!["second", "first"]));
    let left = sessions.clone();
    let url = s.serve("disk", move |hit| {
        let current = *left.lock().unwrap().last().unwrap();
        let mut answer = mcp::server(hit, false);
        if hit.body["method"] == "initialize" {
            answer.headers.push(("mcp-session-id", current));
        } else if ![current, ""].contains(&hit.header("mcp-session-id")) {
            let error = json!({ "code": -32000, "message": "No valid session ID provided" });
            answer.parts =
                vec![json!({ "jsonrpc": "2.0", "id": null, "error": error }).to_string()];
            answer.status = Some(400);
        }
        answer
    });
    lead_with(&mut s, json!({ "http": { "url": url } }));
    for _ in 0..2 {
        assert!(
            results(&mut s, "files_read")
                .await
                .starts_with("files.read")
        );
        sessions.lock().unwrap().truncate(1);
    }
}
