//! One run as one trace.

use std::collections::HashMap;

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::any_value,
    trace::v1::Span,
};
use prost::Message;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig, server::TcpIncoming};

use crate::support::*;

scenarios![
    each_sub_agents_span_is_under_its_tools_span_across_processes,
    a_crash_and_a_pause_leave_no_span_without_its_parent,
    content_is_recorded_only_when_asked_for,
    deleting_a_user_sends_nothing_of_their_run_again,
    a_long_run_goes_out_in_pages_after_the_collector_is_back,
    commits_rpcs_and_waits_have_spans_under_those_whose_work_they_are,
];

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER: &str = "00f067aa0ba902b7";

fn collect(s: &mut Scenario) {
    s.set_env(
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        s.serve("otlp", |_| Answer::plain("")),
    );
    s.set_env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf");
    s.set_env("OTEL_BSP_SCHEDULE_DELAY", "20");
    s.headers = vec![
        ("traceparent", format!("00-{TRACE}-{CALLER}-01")),
        ("tracestate", "vendor=1".to_owned()),
    ];
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether a span is one of agents, tools and models, and not of the mesh's own work.
fn is_gen_ai(span: &Span) -> bool {
    span.attributes
        .iter()
        .any(|attribute| attribute.key == "gen_ai.operation.name")
}

/// Each span by its id, with the service that exported it.
fn spans(
    exports: impl IntoIterator<Item = ExportTraceServiceRequest>,
) -> HashMap<String, (Span, String)> {
    let of_resource = exports
        .into_iter()
        .flat_map(|export| export.resource_spans)
        .flat_map(|batch| {
            let resource = format!("{:?}", batch.resource);
            batch
                .scope_spans
                .into_iter()
                .flat_map(|scope| scope.spans)
                .map(move |span| (hex(&span.span_id), (span, resource.clone())))
        });
    of_resource.collect()
}

fn exported(s: &Scenario) -> HashMap<String, (Span, String)> {
    let mut spans = all_exported(s);
    spans.retain(|_, (span, _)| is_gen_ai(span) && !span.name.starts_with("end of "));
    spans
}

fn attribute(span: &Span, key: &str) -> String {
    let found = span.attributes.iter().find(|pair| pair.key == key);
    match found.and_then(|pair| pair.value.clone()?.value) {
        Some(any_value::Value::StringValue(text)) => text,
        Some(any_value::Value::BoolValue(flag)) => flag.to_string(),
        other => format!("{other:?}"),
    }
}

/// How many spans have arrived, counting each time that one did.
fn copies(s: &Scenario) -> usize {
    let hits = s
        .hits("otlp")
        .into_iter()
        .filter(|hit| hit.path.ends_with("/traces"));
    hits.map(|hit| spans([Message::decode(hit.bytes).unwrap()]).len())
        .sum()
}

fn all_exported(s: &Scenario) -> HashMap<String, (Span, String)> {
    spans(
        s.hits("otlp")
            .into_iter()
            .filter(|hit| !hit.path.ends_with("/metrics"))
            .map(|hit| Message::decode(hit.bytes).unwrap()),
    )
}

/// Each span as the names from the caller down to it, once there are `count`.
async fn paths(s: &Scenario, count: usize) -> Vec<String> {
    let spans = until("the spans", async || {
        Some(exported(s)).filter(|spans| spans.len() >= count)
    })
    .await;
    let path = |mut id: String| {
        let mut names = Vec::new();
        while id != CALLER {
            let (span, _) = spans
                .get(&id)
                .unwrap_or_else(|| panic!("{names:?} has no parent"));
            assert_eq!(hex(&span.trace_id), TRACE);
            names.insert(0, span.name.as_str());
            id = hex(&span.parent_span_id);
        }
        names.join(" > ")
    };
    let mut paths: Vec<_> = spans.keys().cloned().map(path).collect();
    paths.sort();
    paths
}

async fn each_sub_agents_span_is_under_its_tools_span_across_processes(mut s: Scenario) {
    s.mesh = true;
    collect(&mut s);
    s.tool("look", json!({}));
    s.agent("desk", json!({}), |_| say("done"));
    s.agent(
        "a",
        json!({ "tools": ["look"] }),
        steps([calls([call("look", json!({}))]), say("ok")]),
    );
    s.agent("b", json!({}), |_| say("ok"));
    let lead = steps([
        calls([task("a", "x"), task("b", "x")]),
        calls([call("transfer_to_desk", json!({}))]),
    ]);
    s.agent(
        "lead",
        json!({ "subagents": ["a", "b"], "handoffs": ["desk"] }),
        lead,
    );
    s.chat("go").await.assert_answers("done");

    let below_the_lead = [
        "",
        " > chat m",
        " > chat m",
        " > execute_tool task",
        " > execute_tool task",
        " > execute_tool task > invoke_agent a",
        " > execute_tool task > invoke_agent a > chat m",
        " > execute_tool task > invoke_agent a > chat m",
        " > execute_tool task > invoke_agent a > execute_tool look",
        " > execute_tool task > invoke_agent b",
        " > execute_tool task > invoke_agent b > chat m",
        " > execute_tool transfer_to_desk",
        " > invoke_agent desk",
        " > invoke_agent desk > chat m",
    ];
    assert_eq!(
        paths(&s, 14).await,
        below_the_lead.map(|rest| format!("invoke_agent lead{rest}"))
    );
    let spans = exported(&s);
    assert_eq!(
        spans
            .values()
            .filter(|(_, resource)| resource.contains("retinue-worker"))
            .count(),
        3
    );
    let (tool_span, _) = spans
        .iter()
        .find(|(_, (span, _))| span.name == "execute_tool look")
        .unwrap();
    let hit = &s.hits("look")[0];
    assert_eq!(
        (hit.header("traceparent"), hit.header("tracestate")),
        (&*format!("00-{TRACE}-{tool_span}-01"), "vendor=1")
    );
}

async fn a_crash_and_a_pause_leave_no_span_without_its_parent(mut s: Scenario) {
    collect(&mut s);
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("early", json!({}), |_| say("ok"));
    s.agent(
        "late",
        json!({ "tools": ["gate"] }),
        steps([calls([call("gate", json!({}))]), say("ok")]),
    );
    s.agent(
        "lead",
        json!({ "subagents": ["early", "late"] }),
        steps([calls([task("early", "x"), task("late", "x")]), say("done")]),
    );
    let pending = s.chat("go").await.pending();
    let while_paused = [
        "",
        " > chat m",
        " > execute_tool task",
        " > execute_tool task",
        " > execute_tool task > invoke_agent early",
        " > execute_tool task > invoke_agent early > chat m",
        " > execute_tool task > invoke_agent late",
        " > execute_tool task > invoke_agent late > chat m",
        " > execute_tool task > invoke_agent late > execute_tool gate",
    ];
    assert_eq!(
        paths(&s, 9).await,
        while_paused.map(|rest| format!("invoke_agent lead{rest}"))
    );
    let shown = "SELECT count(*) FROM deliveries WHERE shown_event > 0";
    until("the cursor", async || {
        (s.read_number(shown).await == 1).then_some(())
    })
    .await;
    s.crash();
    s.approve(&pending[0]).await.assert_answers("done");
    assert_eq!(paths(&s, 11).await.len(), 11);

    let spans = until("the run's end", async || {
        let spans = all_exported(&s);
        let has_ended = spans
            .values()
            .any(|(span, _)| span.name == "end of invoke_agent lead");
        has_ended.then_some(spans)
    })
    .await;
    let mut ended = Vec::new();
    for (span, _) in spans.values() {
        if let Some(name) = span.name.strip_prefix("end of ") {
            let (first, _) = &spans[&hex(&span.parent_span_id)];
            assert_eq!(first.name, name);
            assert_eq!(attribute(first, "retinue.unfinished"), "true");
            ended.push(name);
        }
    }
    ended.sort();
    assert_eq!(
        ended,
        [
            "execute_tool gate",
            "execute_tool task",
            "invoke_agent late",
            "invoke_agent lead"
        ]
    );
    assert_eq!(copies(&s), spans.len(), "no span goes out twice");
}

async fn content_is_recorded_only_when_asked_for(mut s: Scenario) {
    collect(&mut s);
    s.tool_with("look", json!({}), |_| Answer::refusal(500, "needle"));
    s.agent(
        "a",
        json!({ "tools": ["look"] }),
        steps([
            calls([call("look", json!({ "q": "needle" }))]),
            say("needle"),
        ]),
    );
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls([task("a", "needle")]), say("needle")]),
    );
    let with_content = |s: &Scenario| {
        exported(s)
            .values()
            .filter(|(span, _)| format!("{span:?}").contains("needle"))
            .count()
    };
    s.chat("needle").await;
    paths(&s, 8).await;
    assert_eq!(with_content(&s), 0);
    s.crash();
    s.set_env("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true");
    s.chat("needle").await;
    paths(&s, 16).await;
    assert_eq!(with_content(&s), 6);
}

struct Collector(tokio::sync::mpsc::UnboundedSender<ExportTraceServiceRequest>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<tonic::Response<ExportTraceServiceResponse>> {
        self.0.send(request.into_inner()).unwrap();
        Ok(ExportTraceServiceResponse::default().into())
    }
}

#[tokio::test]
async fn a_single_run_exports_over_grpc_before_it_exits() {
    let (sender, mut exports) = tokio::sync::mpsc::unbounded_channel();
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let mut s = Scenario::embedded().await;
    s.set_env(
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        format!("http://{}", incoming.local_addr().unwrap()),
    );
    s.set_env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
    tokio::spawn(
        Server::builder().serve_with_incoming(TraceServiceServer::new(Collector(sender)), incoming),
    );
    s.agent("lead", json!({}), |_| say("done"));
    assert_eq!(s.cli(&["run", "lead", "go"], "").await.code, 0);
    let mut names: Vec<_> = spans(std::iter::from_fn(|| exports.try_recv().ok()))
        .into_values()
        .filter(|(span, _)| is_gen_ai(span))
        .map(|(span, _)| span.name)
        .collect();
    names.sort();
    assert_eq!(names, ["chat m", "invoke_agent lead"]);
}

async fn commits_rpcs_and_waits_have_spans_under_those_whose_work_they_are(mut s: Scenario) {
    s.mesh = true;
    s.flags = vec!["--slots", "1"];
    collect(&mut s);
    s.agent("a", json!({}), |_| say("ok"));
    s.agent("b", json!({}), |_| say("ok"));
    let lead = steps([
        calls([
            call("remember_notes", json!({ "text": "x" })),
            task("a", "x"),
            task("b", "x"),
        ]),
        say("done"),
    ]);
    s.agent(
        "lead",
        json!({ "subagents": ["a", "b"], "memory": { "notes": {} } }),
        lead,
    );
    s.chat("go").await.assert_answers("done");

    let wanted = [
        ("invoke_agent lead", "commit"),
        ("invoke_agent a", "commit"),
        ("invoke_agent b", "queue task"),
        (
            "execute_tool remember_notes",
            "retinue.mesh.v1.StoreService/Remember",
        ),
    ];
    for (parent, child) in wanted {
        until(child, async || {
            let spans = all_exported(&s);
            let parent_of = |span: &Span| Some(&spans.get(&hex(&span.parent_span_id))?.0.name);
            let mut children = spans.values().filter(|(span, _)| span.name == child);
            children
                .any(|(span, _)| parent_of(span).is_some_and(|name| name == parent))
                .then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn spans_name_the_caller_and_the_provider_that_answered() {
    let mut s = Scenario::embedded().await;
    collect(&mut s);
    s.set_env("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true");
    s.tool("look", json!({}));
    let choices = [json!({ "message": { "content": "done" }, "finish_reason": "stop" })];
    let answer = Answer::events([json!({ "id": "chatcmpl-7", "choices": choices })]);
    s.agent("spare", json!({}), move |_| answer.clone());
    let options = json!({ "tools": ["look"], "fallback_models": ["spare/m"] });
    s.agent("lead", options, |_| Answer::refusal(401, "bad key"));
    s.run("go", json!({ "user": "ann@example.com" })).await;
    assert_eq!(
        paths(&s, 2).await,
        ["invoke_agent lead", "invoke_agent lead > chat m"]
    );
    for (span, _) in exported(&s).values() {
        assert_eq!(attribute(span, "user.id"), "ann@example.com");
        assert_eq!(attribute(span, "retinue.tenant"), "default");
        assert_eq!(attribute(span, "gen_ai.provider.name"), "spare");
        if span.name == "chat m" {
            assert_eq!(attribute(span, "gen_ai.response.id"), "chatcmpl-7");
            assert_eq!(attribute(span, "server.address"), "127.0.0.1");
            assert_contains(
                attribute(span, "gen_ai.tool.definitions"),
                r#""name":"look""#,
            );
        }
    }
}

async fn a_long_run_goes_out_in_pages_after_the_collector_is_back(mut s: Scenario) {
    const CALLS: usize = 300;
    collect(&mut s);
    s.set_env("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true");
    s.serve("otlp", |_| Answer::refusal(401, "who are you"));
    s.tool_with("look", json!({}), |_| Answer::plain("x".repeat(20_000)));
    let wanted = (0..CALLS).map(|index| call("look", json!({ "page": index })));
    let options = json!({ "tools": ["look"], "max_result_chars": 100 });
    s.agent("lead", options, steps([calls(wanted), say("done")]));
    s.chat("go").await.assert_answers("done");
    s.crash();
    s.write_row("UPDATE deliveries SET due_at = length($1)", b"now")
        .await;
    s.forget_hits();
    s.serve("otlp", |_| Answer::plain(""));
    s.start().await;
    assert_eq!(paths(&s, CALLS + 1).await.len(), CALLS + 1);
    assert_eq!(copies(&s), CALLS + 1);
    assert!(s.hits("otlp").iter().all(|hit| hit.bytes.len() < 4 << 20));
}

#[tokio::test]
async fn what_the_collector_refuses_of_one_run_costs_no_other_its_spans() {
    let mut s = Scenario::embedded().await;
    collect(&mut s);
    s.set_env("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true");
    s.headers.clear();
    s.tool_with("look", json!({}), |_| Answer::plain("x".repeat(90_000)));
    let look = steps([calls([call("look", json!({}))]), say("done")]);
    s.agent(
        "large",
        json!({ "tools": ["look"], "max_result_chars": 100 }),
        look,
    );
    for name in ["lead", "invalid", "fatal"] {
        s.agent(name, json!({}), |_| say("done"));
    }
    // The collector is away until all four wait, so that they come in one batch.
    s.serve("otlp", |_| Answer::refusal(401, "who are you"));
    for agent in ["invalid", "large", "fatal", "lead"] {
        s.run("go", json!({ "agent": agent })).await;
    }
    s.crash();
    s.write_row("UPDATE deliveries SET due_at = length($1)", b"now")
        .await;
    let (taken, arrivals) = std::sync::mpsc::channel();
    s.serve("otlp", move |hit| {
        let body = String::from_utf8_lossy(&hit.bytes);
        if body.contains("invoke_agent invalid") {
            Answer::refusal(400, "no")
        } else if body.contains("invoke_agent fatal") {
            Answer::refusal(500, "oops")
        } else if hit.bytes.len() > 50_000 {
            Answer::refusal(413, "too large")
        } else {
            taken.send(Message::decode(hit.bytes.clone()).unwrap()).ok();
            Answer::plain("")
        }
    });
    s.start().await;
    let left = "SELECT count(*) FROM deliveries";
    until("all but the run that may do later", async || {
        (s.read_number(left).await == 1).then_some(())
    })
    .await;
    let arrived = spans(arrivals.try_iter());
    let mut names: Vec<_> = arrived.values().map(|(span, _)| &span.name).collect();
    names.sort();
    assert_eq!(
        names,
        [
            "execute_tool look",
            "invoke_agent large",
            "invoke_agent lead"
        ]
    );
}

#[tokio::test]
async fn export_follows_no_redirect_and_compresses_when_told_to() {
    let mut s = Scenario::embedded().await;
    collect(&mut s);
    s.set_env("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip");
    s.serve("elsewhere", |_| Answer::plain(""));
    s.serve("otlp", |_| Answer {
        headers: vec![("location", "/elsewhere")],
        ..Answer::refusal(307, "")
    });
    s.agent("lead", json!({}), |_| say("done"));
    s.chat("go").await;
    assert_eq!(
        s.until_hit("otlp", 3).await[0].header("content-encoding"),
        "gzip"
    );
    assert!(s.hits("elsewhere").is_empty());
}

#[tokio::test]
async fn the_collectors_authority_and_our_certificate_come_from_the_standard_variables() {
    let mut s = Scenario::embedded().await;
    let [server, client] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    for (name, pem) in [
        ("CERTIFICATE", server.cert.pem()),
        ("CLIENT_CERTIFICATE", client.cert.pem()),
        ("CLIENT_KEY", client.signing_key.serialize_pem()),
    ] {
        std::fs::write(s.folder.path().join(name), pem).unwrap();
        s.set_env(&format!("OTEL_EXPORTER_OTLP_{name}"), name);
    }
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(
            server.cert.pem(),
            server.signing_key.serialize_pem(),
        ))
        .client_ca_root(Certificate::from_pem(client.cert.pem()));
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    s.set_env(
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        format!("https://{}", incoming.local_addr().unwrap()),
    );
    let (paths, mut asked) = tokio::sync::mpsc::unbounded_channel();
    let routes = axum::Router::new().fallback(async move |uri: http::Uri| {
        paths.send(uri.path().to_owned()).unwrap();
    });
    tokio::spawn(
        Server::builder()
            .tls_config(tls)
            .unwrap()
            .serve_with_incoming(routes, incoming),
    );
    s.agent("lead", json!({}), |_| say("done"));
    for (protocol, ending) in [
        ("http/protobuf", "/v1/traces"),
        ("grpc", "TraceService/Export"),
    ] {
        s.set_env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        assert_eq!(s.cli(&["run", "lead", "go"], "").await.code, 0);
        let mut paths = std::iter::from_fn(|| asked.try_recv().ok());
        assert!(paths.any(|path| path.ends_with(ending)), "{protocol}");
    }
}

#[tokio::test]
async fn without_a_collector_a_tool_goes_on_with_the_callers_trace_or_is_not_sampled() {
    let mut s = Scenario::embedded().await;
    s.tool("look", json!({}));
    s.agent(
        "lead",
        json!({ "tools": ["look"] }),
        steps([calls([call("look", json!({}))]), say("done")]),
    );
    s.run("go", json!({})).await;
    let callers = format!("00-{TRACE}-{CALLER}-01");
    s.headers = vec![("traceparent", callers.clone())];
    s.run("go", json!({})).await;
    let hits = s.hits("look");
    assert!(hits[0].header("traceparent").ends_with("-00"));
    assert_eq!(hits[1].header("traceparent"), callers);
}

#[tokio::test]
async fn a_command_that_ends_at_a_pause_leaves_a_whole_tree() {
    let mut s = Scenario::embedded().await;
    collect(&mut s);
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("lead", json!({ "tools": ["gate"] }), |_| {
        calls([call("gate", json!({}))])
    });
    assert_eq!(s.cli(&["run", "lead", "go"], "").await.code, 3);
    let mut names: Vec<_> = exported(&s)
        .into_values()
        .map(|(span, _)| span.name)
        .collect();
    names.sort();
    assert_eq!(names, ["chat m", "execute_tool gate", "invoke_agent lead"]);
}

async fn deleting_a_user_sends_nothing_of_their_run_again(mut s: Scenario) {
    collect(&mut s);
    s.tool("look", json!({}));
    s.tool("gate", json!({ "needs_approval": "always" }));
    let lead = steps([
        calls([call("look", json!({}))]),
        calls([call("gate", json!({}))]),
    ]);
    s.agent("lead", json!({ "tools": ["look", "gate"] }), lead);
    s.run("go", json!({ "user": "ann" })).await;
    paths(&s, 5).await;
    s.rpc("UserService/DeleteUser", json!({ "user": "ann" }))
        .await;
    // What was due before this run has gone out by the time that its spans have.
    s.run("go", json!({})).await;
    until("the second run's spans", async || {
        let gates = exported(&s)
            .into_values()
            .filter(|(span, _)| span.name == "execute_tool gate");
        (gates.count() == 2).then_some(())
    })
    .await;
    let mut looks = 0;
    for hit in s.hits("otlp") {
        looks += String::from_utf8_lossy(&hit.bytes)
            .matches("execute_tool look")
            .count();
    }
    assert_eq!(looks, 2);
}
