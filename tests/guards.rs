//! Who may reach a port.

use reqwest::Method;
use retinue_proto::mesh::{LoadAgentsRequest, store_service_client::StoreServiceClient};

use crate::support::*;

scenarios![
    a_web_page_cannot_drive_a_local_server,
    keys_give_scopes_and_keep_tenants_apart,
    services_can_require_the_mesh_token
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
        "stranger": { "key_env": "STRANGER", "tenant": "south", "scopes": ["run", "approve", "admin"] },
    });
    s.set_env("APP", "key-1");
    s.set_env("STRANGER", "key-2");
    s.chat("go").await.assert_refused(401, "UNAUTHENTICATED");
    assert_eq!(s.get("/health").await.status, 200);

    let start = json!({ "agent": "lead", "input": "go", "sessionId": "s1", "requestId": "r1" });
    s.headers = vec![("authorization", "Bearer key-1".to_owned())];
    let run = s.rpc("RunService/Run", start.clone()).await["run"].take();
    let decision = json!({ "approvalId": run["pendingApprovals"][0]["id"], "approved": true });
    s.try_rpc("ApprovalService/DecideApproval", decision.clone()).await.assert_refused(403, "PERMISSION_DENIED");
    s.try_rpc("AgentService/DeleteAgent", json!({ "name": "x" })).await.assert_refused(403, "PERMISSION_DENIED");

    s.headers = vec![("authorization", "Bearer key-2".to_owned())];
    for method in ["GetRun", "WatchRun", "CancelRun"] {
        s.try_rpc(&format!("RunService/{method}"), json!({ "runId": run["id"] }))
            .await
            .assert_refused(404, "RUN_NOT_FOUND");
    }
    s.try_rpc("ApprovalService/DecideApproval", decision).await.assert_refused(404, "APPROVAL_NOT_FOUND");
    s.try_rpc("SessionService/DeleteSession", json!({ "sessionId": "s1" }))
        .await
        .assert_refused(404, "SESSION_NOT_FOUND");
    assert!(s.inbox().await.is_empty());
    assert_ne!(s.rpc("RunService/Run", start).await["run"]["id"], run["id"]);
}

async fn services_can_require_the_mesh_token(mut s: Scenario) {
    s.mesh = true;
    s.agent("lead", json!({}), |_| say("done"));
    s.config["auth"]["mesh_token_env"] = "MESH".into();
    s.set_env("MESH", "between-us");
    s.chat("go").await.assert_answers("done");
    let mut outsider = StoreServiceClient::connect(s.servers[0].url()).await.unwrap();
    assert_contains(outsider.load_agents(LoadAgentsRequest::default()).await.unwrap_err().message(), "mesh token");
}

#[tokio::test]
async fn a_port_beyond_loopback_needs_authentication() {
    let s = Scenario::embedded().await;
    s.cli(&["serve", "--listen", "0.0.0.0:0"], "").await.assert_one_line_error("add `auth.api_keys`");
    s.cli(&["serve", "--listen", "0.0.0.0:0", "--role", "store"], "")
        .await
        .assert_one_line_error("set `auth.mesh_token_env`");
}
