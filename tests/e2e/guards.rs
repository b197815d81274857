//! Who may reach a port.

use reqwest::Method;
use tonic::Code;

use crate::support::*;

scenarios![
    a_web_page_cannot_drive_a_local_server,
    a_proxy_does_not_make_its_callers_local,
    keys_give_scopes_and_keep_tenants_apart,
    services_can_require_the_mesh_token,
    every_rpc_and_route_refuses_strangers,
    every_hop_can_use_tls,
];

async fn a_web_page_cannot_drive_a_local_server(mut s: Scenario) {
    s.agent("lead", json!({}), |_| say("done"));
    let own = s.start().await;
    for (path, body) in [
        ("/agents/lead/chat", r#"{"sessionId": "s", "input": "x"}"#),
        (
            "/retinue.v1.RunService/Run",
            r#"{"agent": "lead", "input": "x"}"#,
        ),
    ] {
        for (header, value, kind, status) in [
            ("host", "rebound.example", "application/json", 403),
            ("origin", "https://other.example", "application/json", 403),
            ("origin", "http://127.0.0.1:1", "application/json", 403),
            ("origin", "null", "application/json", 403),
            ("accept", "*/*", "text/plain", 415),
            ("origin", &own, "application/json; charset=utf-8", 200),
        ] {
            let request = s
                .request(Method::POST, path)
                .await
                .header(header, value)
                .header("content-type", kind)
                .body(body);
            assert_eq!(
                Reply::read(request.send().await.unwrap()).await.status,
                status,
                "{path} with {header}: {value}"
            );
        }
    }
    assert_eq!(s.asked("lead").len(), 2);
}

async fn a_proxy_does_not_make_its_callers_local(mut s: Scenario) {
    s.agent("lead", json!({}), |_| say("done"));
    for header in [
        "x-forwarded-for",
        "x-forwarded-host",
        "forwarded",
        "x-real-ip",
        "via",
        "cf-connecting-ip",
    ] {
        s.headers = vec![(header, "203.0.113.9".to_owned())];
        s.try_rpc("RunService/ListRuns", json!({}))
            .await
            .assert_refused(403, "PERMISSION_DENIED");
        s.chat("go").await.assert_refused(403, "PERMISSION_DENIED");
        assert_eq!(s.get("/metrics").await.status, 401);
    }
    s.headers.clear();
    let as_nginx_sends_it = s
        .request(Method::GET, "/agents/lead/chat/s1")
        .await
        .version(reqwest::Version::HTTP_10);
    assert_eq!(as_nginx_sends_it.send().await.unwrap().status(), 403);

    s.crash();
    s.key("app", json!({}));
    s.call_as("app")
        .headers
        .push(("x-forwarded-for", "203.0.113.9".to_owned()));
    s.chat("go").await.assert_answers("done");
}

async fn keys_give_scopes_and_keep_tenants_apart(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("lead", json!({ "tools": ["gate"] }), |_| {
        calls([call("gate", json!({}))])
    });
    s.config["auth"]["api_keys"] = json!({
        "app": { "key_env": "APP", "tenant": "north" },
        "reviewer": { "key_env": "REVIEWER", "tenant": "north", "scopes": ["inspect", "approve"] },
        "stranger": {
            "key_env": "STRANGER",
            "tenant": "south",
            "scopes": ["run", "approve", "admin"],
        },
    });
    s.set_env("APP", "key-1");
    s.set_env("STRANGER", "key-2");
    s.set_env("REVIEWER", "key-3");
    s.chat("go").await.assert_refused(401, "UNAUTHENTICATED");
    assert_eq!(s.get("/health").await.status, 200);

    let start = json!({ "agent": "lead", "input": "go", "sessionId": "s1", "requestId": "r1" });
    s.headers = vec![("authorization", "Bearer key-1".to_owned())];
    let run = s.rpc("RunService/Run", start.clone()).await["run"].take();
    let decision = json!({ "approvalId": run["pendingApprovals"][0]["id"], "approved": true });
    s.try_rpc("ApprovalService/DecideApproval", decision)
        .await
        .assert_refused(403, "PERMISSION_DENIED");
    s.try_rpc("AgentService/DeleteAgent", json!({ "name": "x" }))
        .await
        .assert_refused(403, "PERMISSION_DENIED");

    s.headers = vec![("authorization", "Bearer key-2".to_owned())];
    assert!(s.inbox().await.is_empty());
    let theirs = s.rpc("RunService/Run", start).await["run"]["id"].take();
    assert_ne!(theirs, run["id"]);

    // Lists read ranges of an index, so each tenant must miss the one that sorts before it, or
    // after.
    for (key, own) in [("key-3", &run["id"]), ("key-2", &theirs)] {
        s.headers = vec![("authorization", format!("Bearer {key}"))];
        for filter in [
            json!({}),
            json!({ "agent": "lead" }),
            json!({ "state": "RUN_STATE_PAUSED" }),
        ] {
            assert_eq!(
                pluck(
                    items(&s.rpc("RunService/ListRuns", filter).await["runs"]),
                    "id"
                ),
                json!([own])
            );
        }
        assert_eq!(pluck(&s.inbox().await, "runId"), json!([own]));
    }
}

async fn services_can_require_the_mesh_token(mut s: Scenario) {
    s.mesh = true;
    s.agent("lead", json!({}), |_| say("done"));
    s.config["auth"]["mesh_token_env"] = "MESH".into();
    s.set_env("MESH", "between-us");
    s.chat("go").await.assert_answers("done");
    let contracts = prost_reflect::DescriptorPool::decode(retinue_proto::MESH_DESCRIPTORS).unwrap();
    let mut tried = 0;
    for service in contracts
        .services()
        .filter(|service| service.package_name() == "retinue.mesh.v1")
    {
        for method in service.methods() {
            let path = format!("/{}/{}", service.full_name(), method.name());
            for server in &s.servers {
                let expected = if server.role == "gateway" {
                    Code::Unimplemented
                } else {
                    Code::Unavailable
                };
                assert_eq!(
                    grpc_status(&server.url(), &path).await,
                    expected,
                    "{path} at the {}",
                    server.role
                );
                tried += 1;
            }
        }
    }
    assert!(tried > 50, "{tried}");

    s.set_env("MESH", "another");
    s.add("gateway").await;
    until("a complaint", async || {
        s.servers
            .last()
            .unwrap()
            .log()
            .contains("mesh token")
            .then_some(())
    })
    .await;
}

/// The status of a gRPC call with an empty message and no credential.
async fn grpc_status(url: &str, path: &str) -> Code {
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .http2_prior_knowledge()
        .build()
        .unwrap();
    let request = client
        .post(format!("{url}{path}"))
        .header("content-type", "application/grpc")
        .body(vec![0; 5]);
    request
        .send()
        .await
        .unwrap()
        .headers()
        .get("grpc-status")
        .map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()))
}

/// A request to each route, about what `owner` has: its path, its body unless it is a GET, and the
/// scopes that open it.
fn every_route(owned: &Value) -> Vec<(String, Option<Value>, &'static [&'static str])> {
    let agent = text(&owned["agent"]);
    let a2a = |method: &str, params: Value| {
        Some(json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }))
    };
    let message = json!({
        "message": { "messageId": "m", "role": "ROLE_USER", "parts": [{ "text": "go" }] },
    });
    let run = owned["runId"].as_str().unwrap_or("");
    let file = format!("file_{}", retinue_mesh::sha256_hex(b"confidential"));
    let decision = format!(
        "/agents/lead/chat/hidden/approvals/{}",
        text(&owned["approvalId"])
    );
    let mut routes: Vec<(_, _, &[_])> = vec![
        (
            format!("/agents/{agent}/chat"),
            Some(json!({ "sessionId": "new", "input": "go" })),
            &["run"],
        ),
        (
            decision,
            Some(json!({ "approved": true })),
            &["run", "approve"],
        ),
        ("/agents/lead/chat/hidden".to_owned(), None, &["run"]),
        (format!("/files/{file}"), None, &["run"]),
        (
            format!("/runs/{run}/files/{file}"),
            None,
            &["run", "inspect", "approve"],
        ),
        (
            format!("/runs/{run}/workspace/a"),
            None,
            &["run", "inspect", "approve"],
        ),
        (
            format!("/agents/{agent}/.well-known/agent-card.json"),
            None,
            &["run"],
        ),
        (
            format!("/agents/{agent}/a2a"),
            a2a("SendMessage", message),
            &["run"],
        ),
        (
            "/agents/lead/a2a".to_owned(),
            a2a("GetTask", json!({ "id": owned["runId"] })),
            &["run"],
        ),
        (
            "/agents/lead/a2a".to_owned(),
            a2a("CancelTask", json!({ "id": owned["runId"] })),
            &["run"],
        ),
        (
            "/agents/lead/a2a".to_owned(),
            a2a("ListTasks", json!({})),
            &["run"],
        ),
        ("/mcp".to_owned(), a2a("tools/list", json!({})), &["run"]),
        (
            "/mcp".to_owned(),
            a2a(
                "tools/call",
                json!({ "name": agent, "arguments": { "prompt": "go" } }),
            ),
            &["run"],
        ),
        (
            "/mcp".to_owned(),
            a2a(
                "tools/call",
                json!({ "name": "retinue_continue", "arguments": { "run_id": owned["runId"] } }),
            ),
            &["run"],
        ),
    ];
    for method in
        retinue_proto::json::served().flat_map(|service| service.methods().collect::<Vec<_>>())
    {
        let fields = method
            .input()
            .fields()
            .map(|field| field.json_name().to_owned())
            .collect::<Vec<_>>();
        let mut body: Value = fields
            .into_iter()
            .filter_map(|name| Some((name.clone(), owned.get(name)?.clone())))
            .collect();
        match method.name() {
            "UploadFile" => body["file"] = inline("own.txt", "own"),
            "DeleteUpload" | "DownloadFile" => body["id"] = file.as_str().into(),
            _ => {}
        }
        let scopes: &[_] = match method.name() {
            "GetIdentity" => &[],
            "Run" | "StreamRun" | "StartRun" | "ForkSession" | "UploadFile" | "DeleteUpload" => {
                &["run"]
            }
            "PutAgent" | "DeleteAgent" => &["admin"],
            "DeleteSession" | "DeleteMemories" | "DeleteUser" | "RetryRun" => &["run", "admin"],
            "DecideApproval" => &["run", "approve"],
            "GetAgent" | "ListAgents" => &["run", "inspect", "admin"],
            "GetRun" | "WatchRun" | "ListApprovals" | "WatchApprovals" | "ListFiles"
            | "DownloadFile" => &["run", "inspect", "approve"],
            _ => &["run", "inspect"],
        };
        routes.push((
            format!("/{}/{}", method.parent_service().full_name(), method.name()),
            Some(body),
            scopes,
        ));
    }
    routes
}

async fn ask(s: &mut Scenario, path: &str, body: &Option<Value>) -> reqwest::Response {
    s.headers
        .push(("accept", "application/json, text/event-stream".to_owned()));
    match body {
        Some(body) => s.open(path, body.clone()).await,
        None => s.request(Method::GET, path).await.send().await.unwrap(),
    }
}

async fn every_rpc_and_route_refuses_strangers(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("clerk", json!({}), |_| say("started directly"));
    let options = json!({
        "tools": ["gate"],
        "subagents": ["clerk"],
        "memory": { "notes": { "scope": "principal" } },
    });
    let wanted = [
        call("remember_notes", json!({ "text": "confidential" })),
        call("gate", json!({ "for": "confidential" })),
    ];
    s.agent("lead", options, steps([calls(wanted)]));
    let scopes = ["run", "approve", "inspect", "admin"];
    s.key("owner", json!({ "tenant": "north", "scopes": scopes }));
    s.key("stranger", json!({ "tenant": "south", "scopes": scopes }));
    s.key("colleague", json!({ "tenant": "north" }));
    for (_, _, needed) in every_route(&json!({ "agent": "", "approvalId": "" })) {
        let others: Vec<_> = scopes
            .into_iter()
            .filter(|scope| !needed.contains(scope))
            .collect();
        s.key(
            &format!("lacks_{}", needed.join("_")),
            json!({ "tenant": "north", "scopes": others }),
        );
    }
    let private =
        json!({ "name": "private", "definitionJson": r#"{"model": "lead/m", "entry": false}"# });
    s.call_as("owner")
        .rpc("AgentService/PutAgent", private)
        .await;
    let run = s
        .run(
            "confidential",
            json!({
                "sessionId": "hidden",
                "user": "ann",
                "files": [inline("confidential.txt", "confidential")],
            }),
        )
        .await;
    let run_id = text(&run["id"]);
    let approval_id = text(&run["pendingApprovals"][0]["id"]);

    // Another tenant asks for a registered agent, and another principal of the same tenant for one
    // that is no entry.
    for (outsider, agent) in [("stranger", "private"), ("colleague", "clerk")] {
        let routes = every_route(&json!({
            "runId": run_id, "sessionId": "hidden", "approvalId": approval_id,
            "name": "private", "agent": agent,
            "input": "go", "approved": true, "definitionJson": "{}", "slot": "notes", "user": "ann",
        }));
        assert!(routes.len() > 30);
        for (path, body, needed) in routes {
            if path.starts_with("/retinue.v1.") {
                assert_eq!(
                    grpc_status(&s.start().await, &path).await,
                    Code::Unauthenticated,
                    "{path}"
                );
            }
            s.headers.clear();
            assert_eq!(ask(&mut s, &path, &body).await.status(), 401, "{path}");
            assert_eq!(
                ask(s.call_as("nobody"), &path, &body).await.status(),
                401,
                "{path}"
            );
            if !needed.is_empty() {
                let lacking = format!("lacks_{}", needed.join("_"));
                assert_eq!(
                    ask(s.call_as(&lacking), &path, &body).await.status(),
                    403,
                    "{path}"
                );
            }
            // These streams never end; below, they get something of the outsider's own to stop at.
            if path.ends_with("WatchApprovals") || path.ends_with("WatchRuns") {
                continue;
            }
            let reply = Reply::read(ask(s.call_as(outsider), &path, &body).await).await;
            let is_listing = body
                .as_ref()
                .is_some_and(|body| body["method"] == "tools/list");
            let leaks = ["confidential", "RUN_STATE", "TASK_STATE", approval_id]
                .iter()
                .any(|piece| reply.body.contains(piece));
            let shows_agent = ((is_listing || path.contains(agent)) && reply.body.contains(agent))
                || reply.body.contains(r#""private""#);
            let is_refused =
                reply.status == 404 || (needed == ["admin"] && [400, 403].contains(&reply.status));
            assert!(
                is_refused || (reply.status == 200 && !leaks && !shows_agent),
                "{outsider} at {path}: {}",
                reply.body
            );
        }
        let own = s.call_as(outsider).run("go", json!({})).await;
        let mut watch = s
            .open("/retinue.v1.ApprovalService/WatchApprovals", json!({}))
            .await;
        let seen = Reply::read_until(&mut watch, text(&own["pendingApprovals"][0]["id"])).await;
        assert!(!seen.contains(approval_id), "{seen}");
        let mut feed = s
            .open("/retinue.v1.RunService/WatchRuns", json!({ "cursor": "0" }))
            .await;
        let seen = Reply::read_until(&mut feed, text(&own["id"])).await;
        assert!(!seen.contains(run_id), "{seen}");
    }

    assert!(s.asked("clerk").is_empty());
    assert_eq!(
        s.call_as("owner").get_run(run_id).await["state"],
        "RUN_STATE_PAUSED"
    );
    s.rpc("AgentService/GetAgent", json!({ "name": "private" }))
        .await;
    let notes = s
        .rpc(
            "MemoryService/ListMemories",
            json!({ "principal": "owner" }),
        )
        .await;
    assert_eq!(items(&notes["memories"]).len(), 1);
    assert!(!s.everything_written().await.contains("key-of-"));
}

async fn every_hop_can_use_tls(mut s: Scenario) {
    let [own, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    for (name, pem) in [
        ("own.pem", own.cert.pem()),
        ("key.pem", own.signing_key.serialize_pem()),
        ("other.pem", other.cert.pem()),
    ] {
        std::fs::write(s.folder.path().join(name), pem).unwrap();
    }
    s.mesh = true;
    s.flags = vec![
        "--tls-cert",
        "own.pem",
        "--tls-key",
        "key.pem",
        "--tls-ca",
        "own.pem",
    ];
    let trusted = reqwest::Certificate::from_der(own.cert.der()).unwrap();
    s.client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([trusted])
        .build()
        .unwrap();
    s.agent("a", json!({}), |_| say("ok"));
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls([task("a", "x")]), say("done")]),
    );
    s.chat("go").await.assert_answers("done");
    for server in &s.servers {
        assert!(
            s.client
                .get(format!("http://{}/health", server.address))
                .send()
                .await
                .is_err(),
            "{}",
            server.role
        );
    }

    let url = s.start().await;
    assert_eq!(
        s.cli(
            &["run", "lead", "go", "--server", &url, "--tls-ca", "own.pem"],
            ""
        )
        .await
        .stdout,
        "done\n"
    );
    let refused = s
        .cli(
            &[
                "run",
                "lead",
                "go",
                "--server",
                &url,
                "--tls-ca",
                "other.pem",
            ],
            "",
        )
        .await;
    refused.assert_one_line_error("certificate");
    s.cli(
        &[
            "serve",
            "--listen",
            "127.0.0.1:0",
            "--tls-cert",
            "other.pem",
            "--tls-key",
            "key.pem",
        ],
        "",
    )
    .await
    .assert_one_line_error("cannot use key.pem with other.pem");
}

#[tokio::test]
async fn a_port_beyond_loopback_needs_authentication() {
    let s = Scenario::embedded().await;
    s.cli(&["serve", "--listen", "0.0.0.0:0"], "")
        .await
        .assert_one_line_error("add `auth.api_keys`");
    s.cli(&["serve", "--listen", "0.0.0.0:0", "--role", "store"], "")
        .await
        .assert_one_line_error("set `auth.mesh_token_env`");
}
