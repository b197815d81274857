//! One run as one trace.

use std::collections::HashMap;

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    trace::v1::Span,
};
use prost::Message;
use tonic::transport::{Server, server::TcpIncoming};

use crate::support::*;

scenarios![
    each_sub_agents_span_is_under_its_tools_span_across_processes,
    a_crash_and_a_pause_leave_no_span_without_its_parent,
    content_is_recorded_only_when_asked_for,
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
    spans.retain(|_, (span, _)| is_gen_ai(span));
    spans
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
    until("the first model calls' spans", async || {
        (exported(&s).len() == 3).then_some(())
    })
    .await;
    s.crash();
    s.approve(&pending[0]).await.assert_answers("done");
    let paths = paths(&s, 11).await;
    assert_eq!(
        (
            paths.len(),
            paths
                .iter()
                .filter(|path| path.ends_with("execute_tool gate"))
                .count()
        ),
        (11, 1)
    );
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
async fn the_spans_of_agents_models_and_tools_name_the_user() {
    let mut s = Scenario::embedded().await;
    collect(&mut s);
    s.tool("look", json!({}));
    s.agent(
        "lead",
        json!({ "tools": ["look"] }),
        steps([calls([call("look", json!({}))]), say("done")]),
    );
    s.run("go", json!({ "user": "ann@example.com" })).await;
    assert_eq!(paths(&s, 4).await.len(), 4);
    for (span, _) in exported(&s).values() {
        let user = span.attributes.iter().find(|pair| pair.key == "user.id");
        assert_contains(format!("{user:?}"), "ann@example.com");
    }
}
