//! The public API's own behaviour: gRPC, JSON, event streams and registered agents.

use futures::{StreamExt, TryStreamExt};
use retinue_proto::{
    Code, Failure,
    api::{GetRunRequest, StreamRunRequest, event::Kind, run_service_client::RunServiceClient},
};
use tonic::transport::Endpoint;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest,
};

use crate::support::*;

scenarios![
    no_event_has_a_message_that_a_handoffs_target_masks,
    an_agents_routes_may_end_in_a_slash,
    hanging_up_cancels_ones_own_run_with_a_key_that_only_decides,
    events_carry_the_masked_message_and_what_a_pause_waits_for,
    a_session_is_read_whole_and_its_approval_decided_only_while_pending_there,
    grpc_streams_a_run_and_codes_its_errors,
    every_service_answers_health_and_reflection,
    a_chat_response_is_framed_for_its_clients_and_streams_live,
    any_gateway_watches_from_any_event,
    bad_requests_name_their_cause,
    agents_can_be_registered_and_a_run_keeps_the_ones_it_began_with,
    no_condition_is_deep_enough_to_crash_a_server,
];

async fn grpc_streams_a_run_and_codes_its_errors(mut s: Scenario) {
    s.agent("lead", json!({}), |_| say("done"));
    let mut client = RunServiceClient::connect(s.start().await).await.unwrap();
    let request = StreamRunRequest {
        agent: "lead".to_owned(),
        input: "go".to_owned(),
        ..StreamRunRequest::default()
    };
    let events = client
        .stream_run(request)
        .await
        .unwrap()
        .into_inner()
        .map_ok(|next| next.event.unwrap().kind.unwrap());
    let stored: Vec<_> = events
        .try_filter(|kind| std::future::ready(!matches!(kind, Kind::TextDelta(_))))
        .try_collect()
        .await
        .unwrap();
    assert!(
        matches!(&stored[..], [Kind::RunStart(_), Kind::StepStart(_), Kind::TextDone(_), Kind::StepDone(_), Kind::RunDone(run)] if run.text == "done")
    );
    let status = client
        .get_run(GetRunRequest {
            run_id: "run_0".to_owned(),
            include_messages: false,
        })
        .await
        .unwrap_err();
    assert_eq!(
        (status.code(), Failure::from(status).code),
        (tonic::Code::NotFound, Code::RunNotFound)
    );
}

async fn every_service_answers_health_and_reflection(mut s: Scenario) {
    s.mesh = true;
    s.start().await;
    let services = [
        "mesh.v1.StoreService",
        "mesh.v1.ReviewService",
        "mesh.v1.OrchestratorService",
        "mesh.v1.WorkerService",
        "v1.RunService",
    ];
    for (server, service) in s.servers.iter().zip(services) {
        let channel = Endpoint::from_shared(server.url())
            .unwrap()
            .connect()
            .await
            .unwrap();
        let health = HealthClient::new(channel.clone())
            .check(HealthCheckRequest {
                service: format!("retinue.{service}"),
            })
            .await;
        assert_eq!(health.unwrap().get_ref().status(), ServingStatus::Serving);
        let list = ServerReflectionRequest {
            host: String::new(),
            message_request: Some(MessageRequest::ListServices(String::new())),
        };
        let listed = ServerReflectionClient::new(channel)
            .server_reflection_info(futures::stream::iter([list]))
            .await;
        let listed = format!("{:?}", listed.unwrap().into_inner().next().await);
        assert!(
            listed.contains(service)
                && listed.matches("mesh.v1").count() == usize::from(server.role != "gateway"),
            "{listed}"
        );
    }
    assert_eq!(
        (
            s.get("/health").await.body,
            s.get("/agents/lead/health").await.body
        ),
        ("ok".to_owned(), "ok".to_owned())
    );
}

async fn a_chat_response_is_framed_for_its_clients_and_streams_live(mut s: Scenario) {
    let gate = Gate::default();
    s.agent(
        "a",
        json!({}),
        steps([Answer {
            held_after: 1,
            ..gate.then(say("firstlater"))
        }]),
    );
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls([task("a", "x")]), say("done")]),
    );
    let mut response = s.open_chat("go").await;
    let early = Reply::read_until(&mut response, r#""text":"first""#).await;
    gate.open();
    let body = early + &Reply::read(response).await.body;
    assert!(body.ends_with("\n\nevent: done\ndata: {}\n\n"));

    let events: Vec<Value> = body
        .split("\n\n")
        .filter_map(|frame| serde_json::from_str(frame.strip_prefix("data: ")?).ok())
        .collect();
    assert!(
        events
            .iter()
            .enumerate()
            .all(|(seq, event)| event["seq"] == seq
                && event["v"] == 1
                && event["runId"].is_string()
                && event["timestamp"].is_string())
    );
    let of_child: Vec<_> = events
        .iter()
        .filter(|event| !event["subagent"].is_null())
        .collect();
    assert_eq!(
        pluck(of_child.iter().copied(), "type"),
        json!([
            "step.start",
            "text.delta",
            "text.delta",
            "text.done",
            "step.done"
        ])
    );
    let place = json!({
        "name": "a",
        "depth": 1,
        "toolCallId": events[2]["toolCallId"],
        "description": "a small task",
        "taskId": "task_1",
    });
    assert_eq!(
        (&of_child[0]["subagent"], &events[0]["type"]),
        (&place, &json!("run.start"))
    );
}

async fn any_gateway_watches_from_any_event(mut s: Scenario) {
    s.mesh = true;
    s.agent("a", json!({}), |_| say("ok"));
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls(vec![task("a", "x"); 3]), say("done")]),
    );
    let live = s
        .try_rpc(
            "RunService/StreamRun",
            json!({ "agent": "lead", "input": "go" }),
        )
        .await
        .events;
    let live: Vec<_> = live
        .into_iter()
        .filter(|next| !next["event"]["number"].is_null())
        .collect();
    s.add("gateway").await;
    for after in 0..=live.len() + 1 {
        let watched = s
            .try_rpc(
                "RunService/WatchRun",
                json!({ "runId": live[0]["event"]["runId"], "afterEvent": after }),
            )
            .await
            .events;
        let stored: Vec<_> = watched
            .into_iter()
            .filter(|next| !next["event"]["number"].is_null())
            .collect();
        assert_eq!(stored, live[after.min(live.len())..]);
    }
}

async fn bad_requests_name_their_cause(mut s: Scenario) {
    s.agent("lead", json!({}), |_| say("done"));
    for (body, status, code, piece) in [
        (
            json!({ "agent": "led", "input": "x" }),
            404,
            "AGENT_NOT_FOUND",
            "the agents are: lead",
        ),
        (
            json!({ "agent": "lead", "inptu": "x" }),
            400,
            "INVALID_ARGUMENT",
            "inptu",
        ),
        (
            json!({ "agent": "lead", "input": " " }),
            400,
            "INVALID_ARGUMENT",
            "`input` is empty",
        ),
        (
            json!({ "agent": "lead", "input": "x", "sessionId": "a\0b" }),
            400,
            "INVALID_ARGUMENT",
            "`session_id` must be",
        ),
        (
            json!({ "agent": "lead", "input": "x", "requestId": "a\0b" }),
            400,
            "INVALID_ARGUMENT",
            "`request_id` must be",
        ),
        (
            json!({ "agent": "lead", "input": "x".repeat(5 << 20) }),
            413,
            "REQUEST_TOO_LARGE",
            "4 MiB",
        ),
    ] {
        assert_contains(
            &s.try_rpc("RunService/Run", body)
                .await
                .assert_refused(status, code)
                .body,
            piece,
        );
    }
    s.try_rpc("RunService/WatchRun", json!({ "runId": "run_0" }))
        .await
        .assert_refused(404, "RUN_NOT_FOUND");
    s.try_rpc("RunService/Nothing", json!({}))
        .await
        .assert_refused(404, "ROUTE_NOT_FOUND");
    s.post("/retinue.mesh.v1.StoreService/FindRuns", json!({}))
        .await
        .assert_refused(404, "ROUTE_NOT_FOUND");
    s.post("/agents/lead/chat", json!({ "input": "x" }))
        .await
        .assert_refused(400, "INVALID_ARGUMENT");
    s.get("/agents/lead/chat/nobody")
        .await
        .assert_refused(404, "SESSION_NOT_FOUND");
    assert!(s.asked("lead").is_empty());
}

async fn agents_can_be_registered_and_a_run_keeps_the_ones_it_began_with(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("lead", json!({}), |asked| {
        match (asked.system.lines().next().unwrap(), asked.step) {
            ("boss", 0) => calls([call("gate", json!({}))]),
            ("boss", 1) => calls([task("helper", "x")]),
            ("boss", _) => say(&asked.results[0]),
            (instructions, _) => say(instructions),
        }
    });
    let put = |name: &str, mut definition: Value| {
        definition["model"] = "lead/m".into();
        json!({ "name": name, "definitionJson": definition.to_string() })
    };
    s.rpc(
        "AgentService/PutAgent",
        put(
            "helper",
            json!({ "description": "Helps", "instructions": "first" }),
        ),
    )
    .await;
    s.rpc(
        "AgentService/PutAgent",
        put(
            "boss",
            json!({ "instructions": "boss", "tools": ["gate"], "subagents": ["helper"] }),
        ),
    )
    .await;
    for refused in [
        put("lead", json!({})),
        put("x", json!({ "tools": ["shell"] })),
        put("helper", json!({})),
    ] {
        s.try_rpc("AgentService/PutAgent", refused)
            .await
            .assert_refused(400, "CONFIG_INVALID");
    }
    s.try_rpc("AgentService/DeleteAgent", json!({ "name": "helper" }))
        .await
        .assert_refused(400, "CONFIG_INVALID");

    let run = s
        .rpc("RunService/Run", json!({ "agent": "boss", "input": "go" }))
        .await["run"]
        .take();
    s.rpc(
        "AgentService/PutAgent",
        put(
            "helper",
            json!({ "description": "Helps", "instructions": "second" }),
        ),
    )
    .await;
    s.crash();
    assert_eq!(
        pluck(
            items(&s.rpc("AgentService/ListAgents", json!({})).await["agents"]),
            "name"
        ),
        json!(["lead", "boss", "helper"])
    );
    assert_eq!(
        s.rpc("AgentService/GetAgent", json!({ "name": "boss" }))
            .await["agent"]["subagents"],
        json!(["helper"])
    );
    s.rpc("AgentService/DeleteAgent", json!({ "name": "boss" }))
        .await;
    s.rpc(
        "ApprovalService/DecideApproval",
        json!({ "approvalId": run["pendingApprovals"][0]["id"], "approved": true }),
    )
    .await;
    assert!(text(&s.finished(text(&run["id"])).await["text"]).starts_with("first\n"));
    s.try_rpc("RunService/Run", json!({ "agent": "boss", "input": "go" }))
        .await
        .assert_refused(404, "AGENT_NOT_FOUND");
}

async fn no_condition_is_deep_enough_to_crash_a_server(mut s: Scenario) {
    s.tool("look", json!({}));
    s.agent(
        "lead",
        json!({}),
        steps([calls([call("look", json!({}))]), say("done")]),
    );
    let deep = [
        ("(", ")", 990),
        ("[", "]", 990),
        ("(", ")", 40),
        ("!", "", 1990),
        ("1+", "", 990),
        ("", ".a", 990),
        ("1?1:", "", 490),
        ("1+", "", 5000),
    ];
    for (before, after, times) in deep {
        let rule = json!({
            "tool": "look",
            "action": "deny",
            "when": format!("{}args{}", before.repeat(times), after.repeat(times)),
        });
        let definition = json!({ "model": "lead/m", "tools": ["look"], "permissions": [rule] });
        let put = s
            .try_rpc(
                "AgentService/PutAgent",
                json!({ "name": "deep", "definitionJson": definition.to_string() }),
            )
            .await;
        match put.status {
            200 => assert_eq!(
                s.rpc("RunService/Run", json!({ "agent": "deep", "input": "go" }))
                    .await["run"]["text"],
                "done"
            ),
            _ => _ = put.assert_refused(400, "CONFIG_INVALID"),
        }
    }
    assert!(s.hits("look").is_empty());
}

fn pause_for_payment(s: &mut Scenario, mut lead: Value) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    lead["tools"] = json!(["pay"]);
    s.agent(
        "lead",
        lead,
        steps([calls([call("pay", json!({}))]), say("paid")]),
    );
}

async fn events_carry_the_masked_message_and_what_a_pause_waits_for(mut s: Scenario) {
    let mask = json!({ "on": "input", "regex": "[0-9]+", "replace": "#" });
    // Reading the notes puts the message and the first step in different commits.
    pause_for_payment(
        &mut s,
        json!({ "guardrails": [mask], "memory": { "notes": {} } }),
    );
    let paused = s.run("card 4242", json!({})).await;
    let approval = &paused["pendingApprovals"][0];
    let decision = json!({ "approvalId": approval["id"], "approved": true });
    s.rpc("ApprovalService/DecideApproval", decision).await;

    let events = s.events(text(&paused["id"])).await;
    let of_kind = |kind| events.iter().filter_map(move |event| event.get(kind));
    assert_eq!(
        pluck(of_kind("stepStart"), "input"),
        json!(["card #", null])
    );
    assert_eq!(
        pluck(of_kind("runPaused"), "pendingApprovals"),
        json!([[approval]])
    );
}

async fn a_session_is_read_whole_and_its_approval_decided_only_while_pending_there(
    mut s: Scenario,
) {
    pause_for_payment(&mut s, json!({}));
    let paused = s.run("go", json!({ "sessionId": "one" })).await;
    let request = json!({ "sessionId": "one", "includeMessages": true });
    let session = s.rpc("SessionService/GetSession", request).await;
    assert_eq!(session["messages"][0]["content"], "go");
    assert_eq!(session["pendingApprovals"], paused["pendingApprovals"]);

    let id = &paused["pendingApprovals"][0]["id"];
    let method = "ApprovalService/DecideApproval";
    let within =
        |session| json!({ "approvalId": id, "approved": true, "pendingInSession": session });
    s.try_rpc(method, within("other"))
        .await
        .assert_refused(404, "APPROVAL_NOT_FOUND");
    s.rpc(method, within("one")).await;
    s.try_rpc(method, within("one"))
        .await
        .assert_refused(404, "APPROVAL_NOT_FOUND");
    let events = s.events(text(&paused["id"])).await;
    assert_eq!(events[1]["stepStart"]["input"], "go");
}

async fn no_event_has_a_message_that_a_handoffs_target_masks(mut s: Scenario) {
    let mask = json!({ "on": "input", "regex": "SECRET", "replace": "#" });
    s.agent("desk", json!({ "guardrails": [mask] }), |_| say("done"));
    s.agent("lead", json!({ "handoffs": ["desk"] }), |_| {
        calls([call("transfer_to_desk", json!({}))])
    });
    let run = s.run("my SECRET", json!({})).await;
    assert_eq!(s.last("desk").input(), "my #");
    assert!(
        !json!(s.events(text(&run["id"])).await)
            .to_string()
            .contains("SECRET")
    );
}

async fn an_agents_routes_may_end_in_a_slash(mut s: Scenario) {
    s.agent("lead", json!({}), |_| say("done"));
    let turn = json!({ "sessionId": "one", "input": "go" });
    s.post("/agents/lead/chat/", turn)
        .await
        .assert_answers("done");
    assert_eq!(
        s.get("/agents/lead/chat/one/").await.json["sessionId"],
        "one"
    );
    assert_eq!(s.get("/agents/lead/health/").await.body, "ok");
}

async fn hanging_up_cancels_ones_own_run_with_a_key_that_only_decides(mut s: Scenario) {
    s.key("user", json!({}));
    s.key(
        "decider",
        json!({ "principal": "user", "scopes": ["approve"] }),
    );
    s.tool("pay", json!({ "needs_approval": "always" }));
    s.agent(
        "lead",
        json!({ "tools": ["pay"] }),
        steps([
            calls([call("pay", json!({}))]),
            Gate::default().then(say("never")),
        ]),
    );
    let paused = s
        .call_as("user")
        .run("go", json!({ "sessionId": "one" }))
        .await;
    let approval = text(&paused["pendingApprovals"][0]["id"]);
    let path = format!("/agents/lead/chat/one/approvals/{approval}");
    let mut response = s
        .call_as("decider")
        .open(&path, json!({ "approved": true }))
        .await;
    Reply::read_until(&mut response, "tool.done").await;
    drop(response);
    let run = s.call_as("user").finished(text(&paused["id"])).await;
    assert_eq!(run["finishReason"], "FINISH_REASON_ABORTED");
}
