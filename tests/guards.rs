//! Who may reach a port.

use reqwest::Method;
use tonic::Code;

use crate::support::*;

scenarios![
    a_web_page_cannot_drive_a_local_server,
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
        ("/retinue.v1.RunService/Run", r#"{"agent": "lead", "input": "x"}"#),
    ] {
        for (header, value, kind, status) in [
            ("host", "rebound.example", "application/json", 403),
            ("origin", "https://other.example", "application/json", 403),
            ("origin", "http://127.0.0.1:1", "application/json", 403),
            ("origin", "null", "application/json", 403),
            ("accept", "*/*", "text/plain", 415),
            ("origin", &own, "application/json; charset=utf-8", 200),
        ] {
            let request =
                s.request(Method::POST, path).await.header(header, value).header("content-type", kind).body(body);
            assert_eq!(
                Reply::read(request.send().await.unwrap()).await.status,
                status,
                "{path} with {header}: {value}"
            );
        }
    }
    assert_eq!(s.asked("lead").len(), 2);
}

async fn keys_give_scopes_and_keep_tenants_apart(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("lead", json!({ "tools": ["gate"] }), |_| calls([call("gate", json!({}))]));
    s.config["auth"]["api_keys"] = json!({
        "app": { "key_env": "APP", "tenant": "north" },
        "reviewer": { "key_env": "REVIEWER", "tenant": "north", "scopes": ["run", "approve"] },
        "stranger": { "key_env": "STRANGER", "tenant": "south", "scopes": ["run", "approve", "admin"] },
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
    s.try_rpc("ApprovalService/DecideApproval", decision).await.assert_refused(403, "PERMISSION_DENIED");
    s.try_rpc("AgentService/DeleteAgent", json!({ "name": "x" })).await.assert_refused(403, "PERMISSION_DENIED");

    s.headers = vec![("authorization", "Bearer key-2".to_owned())];
    assert!(s.inbox().await.is_empty());
    let theirs = s.rpc("RunService/Run", start).await["run"]["id"].take();
    assert_ne!(theirs, run["id"]);

    // Lists read ranges of an index, so each tenant must miss the one that sorts before it, or after.
    for (key, own) in [("key-3", &run["id"]), ("key-2", &theirs)] {
        s.headers = vec![("authorization", format!("Bearer {key}"))];
        for filter in [json!({}), json!({ "agent": "lead" }), json!({ "state": "RUN_STATE_PAUSED" })] {
            assert_eq!(pluck(items(&s.rpc("RunService/ListRuns", filter).await["runs"]), "id"), json!([own]));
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
    for service in contracts.services().filter(|service| service.package_name() == "retinue.mesh.v1") {
        for method in service.methods() {
            let path = format!("/{}/{}", service.full_name(), method.name());
            for server in &s.servers {
                let expected = if server.role == "gateway" { Code::Unimplemented } else { Code::Unavailable };
                assert_eq!(grpc_status(&server.url(), &path).await, expected, "{path} at the {}", server.role);
                tried += 1;
            }
        }
    }
    assert!(tried > 50, "{tried}");

    s.set_env("MESH", "another");
    s.add("gateway").await;
    until("a complaint", async || s.servers.last().unwrap().log().contains("mesh token").then_some(())).await;
}

/// The status of a gRPC call with an empty message and no credential.
async fn grpc_status(url: &str, path: &str) -> Code {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).http2_prior_knowledge().build().unwrap();
    let request = client.post(format!("{url}{path}")).header("content-type", "application/grpc").body(vec![0; 5]);
    request
        .send()
        .await
        .unwrap()
        .headers()
        .get("grpc-status")
        .map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()))
}

async fn every_rpc_and_route_refuses_strangers(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("lead", json!({ "tools": ["gate"] }), |_| calls([call("gate", json!({}))]));
    let scopes = ["run", "approve", "admin"];
    let without = |scope| scopes.into_iter().filter(|other| *other != scope).collect::<Vec<_>>();
    let keys = [("owner", "north", ""), ("stranger", "south", "")]
        .into_iter()
        .chain(scopes.map(|scope| (scope, "north", scope)));
    for (name, tenant, lacks) in keys {
        s.config["auth"]["api_keys"][name] = json!({ "key_env": name, "tenant": tenant, "scopes": without(lacks) });
        s.set_env(name, format!("key-of-{name}"));
    }
    let key = |name: &str| vec![("authorization", format!("Bearer key-of-{name}"))];
    s.headers = key("owner");
    s.rpc("AgentService/PutAgent", json!({ "name": "private", "definitionJson": r#"{"model": "lead/m"}"# })).await;
    let start = json!({ "agent": "lead", "input": "go", "sessionId": "hidden" });
    let run = s.rpc("RunService/Run", start).await["run"].take();
    let (run_id, approval_id) = (text(&run["id"]), text(&run["pendingApprovals"][0]["id"]));
    let owned = json!({
        "runId": run_id, "sessionId": "hidden", "approvalId": approval_id, "name": "private", "agent": "private",
        "input": "go", "approved": true, "definitionJson": "{}",
    });

    let mut requests = vec![
        ("/agents/private/chat".to_owned(), Some(json!({ "sessionId": "hidden", "input": "go" })), "run"),
        (format!("/agents/lead/chat/hidden/approvals/{approval_id}"), Some(json!({ "approved": true })), "approve"),
        ("/agents/lead/chat/hidden".to_owned(), None, "run"),
    ];
    for method in retinue_proto::json::served().flat_map(|service| service.methods().collect::<Vec<_>>()) {
        let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
        assert_eq!(grpc_status(&s.start().await, &path).await, Code::Unauthenticated, "{path}");
        let fields = method.input().fields().map(|field| field.json_name().to_owned()).collect::<Vec<_>>();
        let body = fields.into_iter().filter_map(|name| Some((name.clone(), owned.get(name)?.clone()))).collect();
        let scope = match method.name() {
            "PutAgent" | "DeleteAgent" => "admin",
            name if name.contains("Approval") => "approve",
            _ => "run",
        };
        requests.push((path, Some(body), scope));
    }
    assert!(requests.len() > 20);

    for (path, body, scope) in requests {
        let mut ask = async |headers| {
            s.headers = headers;
            match &body {
                Some(body) => s.open(&path, body.clone()).await,
                None => s.request(Method::GET, &path).await.send().await.unwrap(),
            }
        };
        for (headers, status) in [(Vec::new(), 401), (key("nobody"), 401), (key(scope), 403)] {
            assert_eq!(ask(headers).await.status(), status, "{path}");
        }
        // This stream never ends; below, it gets something of the stranger's own to stop at.
        if !path.ends_with("WatchApprovals") {
            let reply = Reply::read(ask(key("stranger")).await).await;
            let leaks = [run_id, approval_id, "hidden", "private"].iter().any(|id| reply.body.contains(id));
            let is_own_mistake = path.ends_with("PutAgent") && reply.status == 400;
            assert!(reply.status == 404 || is_own_mistake || (reply.status == 200 && !leaks), "{path}: {}", reply.body);
        }
    }
    s.headers = key("stranger");
    let own = s.rpc("RunService/Run", json!({ "agent": "lead", "input": "go" })).await["run"].take();
    let mut watch = s.open("/retinue.v1.ApprovalService/WatchApprovals", json!({})).await;
    let mut seen = String::new();
    while !seen.contains(text(&own["pendingApprovals"][0]["id"])) {
        seen += &String::from_utf8_lossy(&watch.chunk().await.unwrap().unwrap());
    }
    assert!(!seen.contains(approval_id), "{seen}");

    s.headers = key("owner");
    assert_eq!(s.get_run(run_id).await["state"], "RUN_STATE_PAUSED");
    s.rpc("AgentService/GetAgent", json!({ "name": "private" })).await;
    assert!(!s.everything_written().await.contains("key-of-"));
}

async fn every_hop_can_use_tls(mut s: Scenario) {
    let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    for (name, pem) in
        [("own.pem", own.cert.pem()), ("key.pem", own.signing_key.serialize_pem()), ("other.pem", other.cert.pem())]
    {
        std::fs::write(s.folder.path().join(name), pem).unwrap();
    }
    (s.mesh, s.flags) = (true, vec!["--tls-cert", "own.pem", "--tls-key", "key.pem", "--tls-ca", "own.pem"]);
    let trusted = reqwest::Certificate::from_der(own.cert.der()).unwrap();
    s.client = reqwest::Client::builder().no_proxy().tls_certs_only([trusted]).build().unwrap();
    s.agent("a", json!({}), |_| say("ok"));
    s.agent("lead", json!({ "subagents": ["a"] }), steps([calls([task("a", "x")]), say("done")]));
    s.chat("go").await.assert_answers("done");
    for server in &s.servers {
        assert!(s.client.get(format!("http://{}/health", server.address)).send().await.is_err(), "{}", server.role);
    }

    let url = s.start().await;
    assert_eq!(s.cli(&["run", "lead", "go", "--server", &url, "--tls-ca", "own.pem"], "").await.stdout, "done\n");
    let refused = s.cli(&["run", "lead", "go", "--server", &url, "--tls-ca", "other.pem"], "").await;
    refused.assert_one_line_error("certificate");
    s.cli(&["serve", "--listen", "127.0.0.1:0", "--tls-cert", "other.pem", "--tls-key", "key.pem"], "")
        .await
        .assert_one_line_error("cannot use key.pem with other.pem");
}

#[tokio::test]
async fn a_port_beyond_loopback_needs_authentication() {
    let s = Scenario::embedded().await;
    s.cli(&["serve", "--listen", "0.0.0.0:0"], "").await.assert_one_line_error("add `auth.api_keys`");
    s.cli(&["serve", "--listen", "0.0.0.0:0", "--role", "store"], "")
        .await
        .assert_one_line_error("set `auth.mesh_token_env`");
}
