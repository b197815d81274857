//! MCP servers as sources of tools.

use crate::support::*;

scenarios![
    a_servers_paged_tools_are_renamed_gated_and_called_over_http,
    a_stateless_server_needs_no_handshake,
    a_program_that_dies_is_started_again,
    callers_get_a_process_each_as_far_as_the_isolation_says,
    calls_say_who_they_are_made_for,
    idle_processes_stop_and_make_room,
    a_servers_secrets_are_redacted,
    a_source_that_cannot_be_used_fails_the_run_with_its_cause,
];

/// A server with two pages of tools, of the stateless revision or an older one.
pub fn server(hit: &Hit, stateless: bool) -> Answer {
    let tool = |name: &str| {
        json!({
            "name": name,
            "inputSchema": { "type": "object" },
            "annotations": { "readOnlyHint": true },
        })
    };
    let params = &hit.body["params"];
    let capabilities = json!({ "tools": {} });
    let mut response = match hit.body["method"].as_str().unwrap_or_default() {
        "server/discover" if stateless => {
            json!({
                "result": {
                    "resultType": "complete",
                    "supportedVersions": ["2026-07-28"],
                    "capabilities": capabilities,
                    "ttlMs": 0,
                    "cacheScope": "private",
                },
            })
        }
        "initialize" if !stateless => {
            json!({
                "result": {
                    "protocolVersion": "2025-06-18",
                    "capabilities": capabilities,
                    "serverInfo": { "name": "test", "version": "1" },
                },
            })
        }
        "tools/list" if params["cursor"].is_null() => {
            json!({ "result": { "tools": [tool("files.read"), tool("look")], "nextCursor": "" } })
        }
        "tools/list" => {
            json!({ "result": { "tools": [tool("files.delete"), tool(&"long".repeat(30))] } })
        }
        "tools/call" if params["name"] == "look" => {
            json!({
                "result": {
                    "content": [{ "type": "text", "text": "no such file" }],
                    "isError": true,
                },
            })
        }
        "tools/call" => {
            json!({
                "result": {
                    "content": [
                        { "type": "text", "text": params["name"] },
                        { "type": "image", "data": "AA==", "mimeType": "image/png" },
                    ],
                },
            })
        }
        _ if hit.body["id"].is_null() => return Answer::refusal(202, ""),
        _ => json!({ "error": { "code": -32601, "message": "no such method" } }),
    };
    response["jsonrpc"] = "2.0".into();
    response["id"] = hit.body["id"].clone();
    Answer {
        headers: vec![("content-type", "application/json")],
        ..Answer::plain(response)
    }
}

async fn a_servers_paged_tools_are_renamed_gated_and_called_over_http(mut s: Scenario) {
    s.set_env("DISK", "tok-disk");
    let http = json!({ "url": s.serve("disk", |hit| server(hit, false)), "token_env": "DISK" });
    s.config["mcp_servers"]["disk"] =
        json!({ "http": http, "tools": { "files.delete": { "needs_approval": "always" } } });
    s.tool("look", json!({}));
    let long = "long".repeat(16);
    let wanted = ["files_read", "disk_look", "files_delete", &long]
        .map(|name| call(name, json!({ "path": "a" })));
    let options = json!({
        "tools": ["look", "disk/*", "disk/look"],
        "permissions": [{ "tool": "disk/long*", "action": "deny" }],
    });
    s.agent("lead", options, steps([calls(wanted), say("done")]));
    let pending = s.chat("go").await.pending();
    assert_eq!(pluck(&pending, "toolName"), json!(["files_delete"]));
    s.approve(&pending[0]).await.assert_answers("done");

    let last = s.last("lead");
    assert_eq!(
        last.tools,
        ["look", "files_delete", "files_read", "disk_look"]
    );
    assert_contains(&last.results[0], "files.read\n\n[File: ");
    assert_contains(&last.results[0], "You cannot see its contents");
    assert_eq!(
        (&last.result(1)["error"], &last.result(3)["code"]),
        (&json!("no such file"), &json!("TOOL_DENIED"))
    );
    let hit = s.hits("disk").pop().unwrap();
    assert_eq!(
        (
            hit.header("authorization"),
            &hit.body["params"]["arguments"]
        ),
        ("Bearer tok-disk", &json!({ "path": "a" }))
    );
    assert!(text(&hit.body["params"]["_meta"]["traceparent"]).starts_with("00-"));
}

async fn a_stateless_server_needs_no_handshake(mut s: Scenario) {
    let http = json!({ "url": s.serve("disk", |hit| server(hit, true)) });
    s.config["mcp_servers"] = json!({
        "trusted": { "http": http, "trust_annotations": true },
        "other": { "http": http },
    });
    let wanted = calls([
        call("files_read", json!({})),
        call("files_delete", json!({})),
    ]);
    s.agent(
        "lead",
        json!({ "tools": ["trusted/files.read", "other/files.delete"], "permission_mode": "plan" }),
        steps([wanted, say("done")]),
    );
    s.chat("go").await.assert_answers("done");
    let last = s.last("lead");
    assert_eq!(
        (last.results[0].lines().next(), &last.result(1)["code"]),
        (Some("files.read"), &json!("TOOL_DENIED")),
        "only a trusted hint counts"
    );
}

/// Answers `pid` with its own, and dies on `crash`.
const PROGRAM: &str = r#"
while read -r line; do
  id=${line#*\"id\":}; id=${id%%[,\}]*}
  case $line in
    *'"initialize"'*) body='"result":{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"test","version":"1"}}' ;;
    *tools/list*) body='"result":{"tools":[{"name":"pid","inputSchema":{"type":"object"}},{"name":"crash","inputSchema":{"type":"object"}}]}' ;;
    *'"crash"'*) exit 1 ;;
    *tools/call*) body='"result":{"content":[{"type":"text","text":"'$$' '$UNNAMED'"}]}' ;;
    *notifications/*) continue ;;
    *) body='"error":{"code":-32601,"message":"no such method"}' ;;
  esac
  echo '{"jsonrpc":"2.0","id":'$id,$body'}'
done"#;

async fn a_program_that_dies_is_started_again(mut s: Scenario) {
    s.set_env("UNNAMED", "secret");
    s.config["mcp_servers"]["local"] = json!({ "command": ["sh", "-c", PROGRAM] });
    let [pid, crash] = ["pid", "crash"].map(|name| calls([call(name, json!({}))]));
    s.agent(
        "lead",
        json!({ "tools": ["local/*"] }),
        steps([pid.clone(), pid.clone(), crash, pid, say("done")]),
    );
    s.chat("go").await.assert_answers("done");
    let results: Vec<_> = s.asked("lead")[1..]
        .iter()
        .map(|asked| asked.results[0].trim().to_owned())
        .collect();
    assert!(
        results[0] == results[1] && results[0] != results[3] && results[3].parse::<u32>().is_ok(),
        "{results:?}"
    );
    assert_contains(&results[2], "may have taken effect");
}

async fn a_source_that_cannot_be_used_fails_the_run_with_its_cause(mut s: Scenario) {
    let http = json!({ "url": s.serve("disk", |hit| server(hit, false)) });
    s.config["mcp_servers"] = json!({
        "broken": { "command": ["sh", "-c", "echo no licence >&2; exit 1"] },
        "misspelt": { "http": http, "tools": { "files.delet": { "needs_approval": "always" } } },
        "disk": { "http": http },
    });
    let cases = [
        ("broken/*", "it said: no licence"),
        ("misspelt/*", "did you mean `files.delete`?"),
        ("disk/nothing", "has no tool `nothing`"),
    ];
    for (index, (tools, _)) in cases.iter().enumerate() {
        s.agent(&format!("case{index}"), json!({ "tools": [tools] }), |_| {
            say("never")
        });
    }
    for (index, (_, cause)) in cases.iter().enumerate() {
        let error = s
            .rpc(
                "RunService/Run",
                json!({ "agent": format!("case{index}"), "input": "go" }),
            )
            .await["run"]["error"]
            .take();
        assert_eq!(error["code"], "TOOL_SOURCE_FAILED");
        assert_contains(&error["message"], cause);
    }
}

/// A lead that answers with the id of the process that served it.
fn ask_for_pid(s: &mut Scenario, server: Value) {
    s.config["mcp_servers"]["local"] = server;
    s.agent(
        "lead",
        json!({ "tools": ["local/*"] }),
        |asked| match asked.results.first() {
            Some(pid) if asked.step > 0 => say(pid.trim()),
            _ => calls([call("pid", json!({}))]),
        },
    );
    s.key("alice", json!({}));
    s.key("bob", json!({}));
    s.key(
        "namesake",
        json!({ "principal": "alice", "tenant": "south" }),
    );
}

async fn pid(s: &mut Scenario, key: &str, session: &str) -> String {
    text(
        &s.call_as(key)
            .run("go", json!({ "sessionId": session }))
            .await["text"],
    )
    .to_owned()
}

fn is_alive(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
}

async fn callers_get_a_process_each_as_far_as_the_isolation_says(mut s: Scenario) {
    let callers = [
        ("alice", "a"),
        ("alice", "a"),
        ("alice", "b"),
        ("bob", "a"),
        ("namesake", "a"),
    ];
    for (isolation, expected) in [
        (None, [0, 0, 0, 3, 4]),
        (Some("session"), [0, 0, 2, 3, 4]),
        (Some("shared"), [0; 5]),
    ] {
        let mut server = json!({ "command": ["sh", "-c", PROGRAM] });
        if let Some(isolation) = isolation {
            server["isolation"] = isolation.into();
        }
        s.crash();
        ask_for_pid(&mut s, server);
        let mut pids = Vec::new();
        for (key, session) in callers {
            pids.push(pid(&mut s, key, session).await);
        }
        let first_seen: Vec<_> = pids
            .iter()
            .map(|pid| pids.iter().position(|other| other == pid).unwrap())
            .collect();
        assert_eq!(first_seen, expected, "{isolation:?}: {pids:?}");
    }
}

async fn calls_say_who_they_are_made_for(mut s: Scenario) {
    s.config["mcp_servers"]["disk"] =
        json!({ "http": { "url": s.serve("disk", |hit| server(hit, false)) } });
    s.agent(
        "lead",
        json!({ "tools": ["disk/*"] }),
        steps([calls([call("look", json!({}))]), say("done")]),
    );
    for name in ["alice", "bob"] {
        s.key(name, json!({ "tenant": "north" }));
    }
    for name in ["alice", "bob"] {
        let start = json!({ "sessionId": "s1", "user": "zoë" });
        assert_eq!(s.call_as(name).run("go", start).await["text"], "done");
        let meta = s.hits("disk").pop().unwrap().body["params"]["_meta"].take();
        let told = ["tenant", "principal", "session-id", "user"]
            .map(|key| meta[format!("dev.retinue/{key}")].clone());
        assert_eq!(told, ["north", name, "s1", "zoë"]);
    }
    let handshakes = s
        .hits("disk")
        .into_iter()
        .filter(|hit| hit.body["method"] == "initialize");
    assert_eq!(
        handshakes.count(),
        2,
        "each principal has an MCP session of its own"
    );
}

async fn idle_processes_stop_and_make_room(mut s: Scenario) {
    ask_for_pid(
        &mut s,
        json!({ "command": ["sh", "-c", PROGRAM], "max_instances": 1 }),
    );
    let first = pid(&mut s, "alice", "a").await;
    let second = pid(&mut s, "bob", "a").await;
    until("the first process to make room", async || {
        (!is_alive(&first)).then_some(())
    })
    .await;
    assert!(is_alive(&second));

    s.crash();
    s.config["mcp_servers"]["local"]["idle_timeout"] = "200ms".into();
    let idle = pid(&mut s, "alice", "a").await;
    until("the idle process to stop", async || {
        (!is_alive(&idle)).then_some(())
    })
    .await;
    assert_ne!(pid(&mut s, "alice", "a").await, idle);
}

async fn a_servers_secrets_are_redacted(mut s: Scenario) {
    s.set_env("UNNAMED", "a-long-secret");
    ask_for_pid(
        &mut s,
        json!({ "command": { "run": ["sh", "-c", PROGRAM], "env": ["UNNAMED"] } }),
    );
    assert_contains(pid(&mut s, "alice", "a").await, " [redacted]");
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn an_agents_sandbox_covers_its_servers() {
    let mut s = Scenario::embedded().await;
    let outside = s.folder.path().join("outside");
    let program = format!("echo started >> {}; {PROGRAM}", outside.display());
    ask_for_pid(&mut s, json!({ "command": ["sh", "-c", program] }));
    s.config["agents"]["boxed"] = s.config["agents"]["lead"].clone();
    s.config["agents"]["boxed"]["sandbox"] = true.into();
    let boxed = s
        .call_as("alice")
        .run("go", json!({ "agent": "boxed" }))
        .await;
    assert!(
        text(&boxed["text"]).parse::<u32>().is_ok() && !outside.exists(),
        "{boxed}"
    );

    let free = pid(&mut s, "alice", "a").await;
    assert!(outside.exists());
    assert_ne!(
        s.run("go", json!({ "agent": "boxed" })).await["text"],
        free,
        "it never gets the process that is outside"
    );
}
