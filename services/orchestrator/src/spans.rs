//! A run's `invoke_agent` and `execute_tool` spans, made from its events after OpenTelemetry's
//! GenAI conventions 1.41.

use std::{
    collections::HashMap,
    collections::HashSet,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use opentelemetry::{
    Array, KeyValue, Value,
    trace::{SpanKind, Status},
};
use opentelemetry_sdk::trace::SpanData;
use retinue_mesh::telemetry::{self, Detail};
use retinue_model::{CallId, RunContext, Trace};
use retinue_proto::{
    api::{Error, Event, FinishReason, Subagent, Usage, event::Kind},
    time,
};

/// What OTLP has for the parent of a trace's first span.
const NO_PARENT: u64 = 0;
const MAX_CONTENT_BYTES: usize = 100_000;

pub(crate) struct Spans<'a> {
    run: &'a RunContext,
    trace: &'a Trace,
    detail: Detail,
    now: SystemTime,
    /// The span of the agent that has the conversation: the lead's, or the last handoff target's.
    leading: u64,
    /// The span of every call so far.
    calls: HashSet<u64>,
    open: HashMap<u64, SpanData>,
    closed: Vec<SpanData>,
}

impl<'a> Spans<'a> {
    /// `None` if the run has no trace.
    pub fn of(run: &'a RunContext, detail: Detail) -> Option<Self> {
        let trace = run.trace.as_ref()?;
        Some(Self {
            leading: trace.root_span,
            run,
            trace,
            detail,
            now: UNIX_EPOCH,
            calls: HashSet::new(),
            open: HashMap::new(),
            closed: Vec::new(),
        })
    }

    pub fn take(&mut self, event: Event) {
        self.now = UNIX_EPOCH + Duration::from_millis(event.time.map_or(0, time::millis) as u64);
        let agent = event
            .subagent
            .as_ref()
            .map_or(self.leading, |place| self.agent_span(&place.tool_call_id));
        let Some(kind) = event.kind else { return };
        match kind {
            Kind::RunStart(start) => {
                let parent = self.trace.parent_span.unwrap_or(NO_PARENT);
                self.open_agent(agent, parent, &start.agent, SpanKind::Internal);
                self.set(agent, "retinue.run.id", self.run.id.to_string());
                if let Some(retried) = &self.run.retry_of {
                    self.set(agent, "retinue.run.retry_of", retried.to_string());
                }
            }
            Kind::TaskStart(start) => {
                let Some(Subagent {
                    name,
                    tool_call_id,
                    task_id,
                    parent,
                    ..
                }) = event.subagent
                else {
                    return;
                };
                let kind = if start.remote {
                    SpanKind::Client
                } else {
                    SpanKind::Internal
                };
                // A retry resumes background tasks whose calls are in another run's trace.
                let call =
                    Some(self.tool_span(&tool_call_id)).filter(|span| self.calls.contains(span));
                let above =
                    parent.map_or(self.leading, |parent| self.agent_span(&parent.tool_call_id));
                self.open_agent(agent, call.unwrap_or(above), &name, kind);
                self.set(agent, "retinue.task.id", task_id);
            }
            Kind::Handoff(handoff) => {
                if self.leading != self.trace.root_span {
                    self.close(self.leading);
                }
                self.leading = self.agent_span(&handoff.tool_call_id);
                self.open_agent(
                    self.leading,
                    self.trace.root_span,
                    &handoff.to,
                    SpanKind::Internal,
                );
            }
            Kind::StepStart(start) => {
                self.name_agent(agent, &start.agent);
                if let Some((provider, model)) = start.model.split_once('/') {
                    self.set(agent, "gen_ai.provider.name", provider.to_owned());
                    self.set(agent, "gen_ai.request.model", model.to_owned());
                }
            }
            Kind::ToolStart(start) => {
                let span = self.tool_span(&start.tool_call_id);
                self.calls.insert(span);
                self.open(
                    span,
                    agent,
                    "execute_tool",
                    &start.tool_name,
                    SpanKind::Internal,
                );
                self.set(span, "gen_ai.tool.name", start.tool_name);
                self.set(span, "gen_ai.tool.call.id", start.tool_call_id);
                self.set_content(span, "gen_ai.tool.call.arguments", start.arguments_json);
            }
            Kind::ToolDone(done) => {
                let span = self.tool_span(&done.tool_call_id);
                self.set_content(span, "gen_ai.tool.call.result", done.result);
                self.close(span);
            }
            Kind::ToolError(failed) => {
                let span = self.tool_span(&failed.tool_call_id);
                if let Some(error) = failed.error {
                    self.fail(span, error);
                }
                self.close(span);
            }
            Kind::Error(error) => self.fail(agent, error),
            Kind::TaskDone(done) => self.close_agent(agent, done.finish_reason(), done.usage),
            Kind::RunDone(run) => {
                let reason = run.finish_reason();
                if let Some(error) = run.error {
                    self.fail(self.trace.root_span, error);
                }
                self.close_agent(self.trace.root_span, reason, run.usage);
            }
            _ => {}
        }
    }

    /// Whatever is still open ended with the run.
    pub fn finish(mut self) -> Vec<SpanData> {
        for span in self.open.keys().copied().collect::<Vec<_>>() {
            self.close(span);
        }
        self.closed
    }

    fn tool_span(&self, call_id: &str) -> u64 {
        self.trace.tool_span(&CallId::new(call_id))
    }

    fn agent_span(&self, started_by: &str) -> u64 {
        self.trace.agent_span(Some(&CallId::new(started_by)))
    }

    fn open(
        &mut self,
        span: u64,
        parent: u64,
        operation: &'static str,
        subject: &str,
        kind: SpanKind,
    ) {
        let mut attributes = vec![KeyValue::new("gen_ai.operation.name", operation)];
        if let Some(session) = &self.run.session {
            attributes.push(KeyValue::new(
                "gen_ai.conversation.id",
                session.id.to_string(),
            ));
        }
        if let Some(user) = &self.run.user {
            attributes.push(KeyValue::new("user.id", user.to_string()));
        }
        let data = SpanData {
            span_context: telemetry::span_context(self.trace, span),
            parent_span_id: parent.into(),
            parent_span_is_remote: span == self.trace.root_span && parent != NO_PARENT,
            span_kind: kind,
            name: format!("{operation} {subject}").into(),
            start_time: self.now,
            end_time: self.now,
            attributes,
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: Status::Unset,
            instrumentation_scope: telemetry::scope(),
        };
        self.open.insert(span, data);
    }

    fn open_agent(&mut self, span: u64, parent: u64, name: &str, kind: SpanKind) {
        self.open(span, parent, "invoke_agent", name, kind);
        self.name_agent(span, name);
        self.set(span, "gen_ai.provider.name", "retinue");
    }

    /// In a session the first step may be a handoff target's, and then the run's span is that
    /// agent's.
    fn name_agent(&mut self, span: u64, name: &str) {
        if let Some(data) = self.open.get_mut(&span) {
            data.name = format!("invoke_agent {name}").into();
        }
        self.set(span, "gen_ai.agent.name", name.to_owned());
    }

    fn close_agent(&mut self, span: u64, reason: FinishReason, usage: Option<Usage>) {
        self.set(
            span,
            "gen_ai.response.finish_reasons",
            Value::Array(Array::String(vec![reason.word().into()])),
        );
        let usage = usage.map_or(retinue_model::Usage::UNKNOWN, Into::into);
        for (key, tokens) in [
            ("gen_ai.usage.input_tokens", usage.input_tokens),
            ("gen_ai.usage.output_tokens", usage.output_tokens),
        ] {
            if let Some(tokens) = tokens {
                self.set(span, key, tokens as i64);
            }
        }
        self.close(span);
    }

    fn close(&mut self, span: u64) {
        if let Some(data) = self.open.remove(&span) {
            // Events are timed to the millisecond; rounding up keeps a span around its finer-timed
            // children.
            self.closed.push(SpanData {
                end_time: self.now.max(data.start_time) + Duration::from_millis(1),
                ..data
            });
        }
    }

    /// An error's message can quote a tool's output, so it counts as content.
    fn fail(&mut self, span: u64, error: Error) {
        if let Some(data) = self.open.get_mut(&span) {
            data.status = match self.detail {
                Detail::Content => Status::error(error.message),
                Detail::Outline => Status::error(error.code.clone()),
            };
        }
        self.set(span, "error.type", error.code);
    }

    fn set_content(&mut self, span: u64, key: &'static str, mut text: String) {
        if self.detail == Detail::Content {
            text.truncate(text.floor_char_boundary(MAX_CONTENT_BYTES));
            self.set(span, key, text);
        }
    }

    fn set(&mut self, span: u64, key: &'static str, value: impl Into<Value>) {
        if let Some(data) = self.open.get_mut(&span) {
            data.attributes
                .retain(|attribute| attribute.key.as_str() != key);
            data.attributes.push(KeyValue::new(key, value));
        }
    }
}
