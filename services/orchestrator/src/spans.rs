//! A run's `invoke_agent` and `execute_tool` spans, made from its events after OpenTelemetry's
//! GenAI conventions 1.41.
//!
//! A backend takes each span once, and shows a span without its parent as a tree of its own. So a
//! span that stays open goes out early, marked as unfinished. What it comes to then goes in a
//! second span below it.

use std::{
    collections::{HashMap, HashSet},
    mem,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use opentelemetry::{
    Array, Key, KeyValue, Value,
    trace::{SpanKind, Status},
};
use opentelemetry_sdk::trace::SpanData;
use retinue_mesh::telemetry::{self, Detail};
use retinue_model::{CallId, RunContext, Trace, TraceCursor};
use retinue_proto::{
    api::{Error, Event, FinishReason, Subagent, Usage, event::Kind},
    ids, time,
};

/// What OTLP has for the parent of a trace's first span.
const NO_PARENT: u64 = 0;

/// A span that has been open for this long goes out unfinished.
const LONG: Duration = Duration::from_secs(60);
/// So do all open spans of a run that has been paused for this long. A program decides sooner.
pub(crate) const PAUSED_FOR_A_PERSON: Duration = Duration::from_secs(2);

/// The spans of one run, as far as it has been given its events.
pub(crate) struct Spans {
    trace: Trace,
    detail: Detail,
    /// What every span has.
    attributes: Vec<KeyValue>,
    /// What the lead's has too.
    of_run: Vec<KeyValue>,
    /// The number of the last event, and its time.
    last_event: u32,
    now: SystemTime,
    paused_since: Option<SystemTime>,
    /// The span of the agent that has the conversation: the lead's, or the last handoff target's.
    leading: u64,
    /// The span of every call so far.
    calls: HashSet<u64>,
    open: HashMap<u64, Span>,
    closed: Vec<Span>,
}

struct Span {
    data: SpanData,
    /// The number of the event that it began with.
    first_event: u32,
}

impl Spans {
    /// `None` if the run has no trace.
    pub fn of(run: &RunContext, detail: Detail) -> Option<Self> {
        let trace = run.trace.clone()?;
        let mut of_run = vec![KeyValue::new("retinue.run.id", run.id.to_string())];
        if let Some(retried) = &run.retry_of {
            of_run.push(KeyValue::new("retinue.run.retry_of", retried.to_string()));
        }
        Some(Self {
            leading: trace.root_span,
            trace,
            detail,
            attributes: telemetry::attributes_of(run),
            of_run,
            last_event: 0,
            now: UNIX_EPOCH,
            paused_since: None,
            calls: HashSet::new(),
            open: HashMap::new(),
            closed: Vec::new(),
        })
    }

    pub fn last_event(&self) -> u32 {
        self.last_event
    }

    /// Takes the next events. Returns the spans that they end beyond the cursor, and moves that on.
    pub fn advance(&mut self, events: Vec<Event>, cursor: &mut TraceCursor) -> Vec<SpanData> {
        for event in events {
            let was_sent = event.number <= cursor.sent_event;
            self.take(event);
            if was_sent {
                self.closed.clear();
            }
        }
        cursor.sent_event = cursor.sent_event.max(self.last_event);
        self.take_closed(cursor)
    }

    /// Whatever is still open ended with the run.
    pub fn finish(mut self, cursor: &TraceCursor) -> Vec<SpanData> {
        // The cursor of a user who is being deleted is past every event.
        if cursor.sent_event > self.last_event {
            return Vec::new();
        }
        for span in self.open.keys().copied().collect::<Vec<_>>() {
            self.close(span);
        }
        self.take_closed(cursor)
    }

    /// Returns the open spans whose time to go out unfinished has come, and notes them in the
    /// cursor.
    pub fn show_open(&self, now: SystemTime, cursor: &mut TraceCursor) -> Vec<SpanData> {
        let due = self
            .unshown(*cursor)
            .filter(|span| self.show_at(span) <= now);
        let Some(latest) = due.map(|span| span.first_event).max() else {
            return Vec::new();
        };
        let shown = self
            .unshown(*cursor)
            .filter(|span| span.first_event <= latest);
        let shown = shown
            .map(|span| unfinished(span.data.clone(), now))
            .collect();
        cursor.shown_event = latest;
        shown
    }

    /// When [`Spans::show_open`] next has something, if no event comes.
    pub fn next_showing(&self, cursor: TraceCursor) -> Option<SystemTime> {
        self.unshown(cursor).map(|span| self.show_at(span)).min()
    }

    fn unshown(&self, cursor: TraceCursor) -> impl Iterator<Item = &Span> {
        self.open
            .values()
            .filter(move |span| span.first_event > cursor.shown_event)
    }

    fn show_at(&self, span: &Span) -> SystemTime {
        match self.paused_since {
            Some(since) => since.max(span.data.start_time) + PAUSED_FOR_A_PERSON,
            None => span.data.start_time + LONG,
        }
    }

    fn take_closed(&mut self, cursor: &TraceCursor) -> Vec<SpanData> {
        let finished = |span: Span| {
            if span.first_event <= cursor.shown_event {
                ending(&self.trace, span.data)
            } else {
                span.data
            }
        };
        mem::take(&mut self.closed)
            .into_iter()
            .map(finished)
            .collect()
    }

    fn take(&mut self, event: Event) {
        self.last_event = event.number;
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
                for attribute in mem::take(&mut self.of_run) {
                    self.set(agent, attribute.key, attribute.value);
                }
            }
            Kind::RunPaused(_) => self.paused_since = Some(self.now),
            Kind::RunResumed(_) => self.paused_since = None,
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
                self.name_model(agent, &start.model);
            }
            Kind::ProviderRetry(retry) => self.name_model(agent, &retry.model),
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
        let mut attributes = self.attributes.clone();
        attributes.push(KeyValue::new("gen_ai.operation.name", operation));
        let data = SpanData {
            span_context: telemetry::span_context(&self.trace, span),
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
        self.open.insert(
            span,
            Span {
                data,
                first_event: self.last_event,
            },
        );
    }

    fn open_agent(&mut self, span: u64, parent: u64, name: &str, kind: SpanKind) {
        self.open(span, parent, "invoke_agent", name, kind);
        self.name_agent(span, name);
        self.set(span, "gen_ai.provider.name", "retinue");
    }

    /// In a session the first step may be a handoff target's, and then the run's span is that
    /// agent's.
    fn name_agent(&mut self, span: u64, name: &str) {
        if let Some(Span { data, .. }) = self.open.get_mut(&span) {
            data.name = format!("invoke_agent {name}").into();
        }
        self.set(span, "gen_ai.agent.name", name.to_owned());
    }

    fn name_model(&mut self, span: u64, id: &str) {
        if let Some((provider, model)) = id.split_once('/') {
            self.set(span, "gen_ai.provider.name", provider.to_owned());
            self.set(span, "gen_ai.request.model", model.to_owned());
        }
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
        if let Some(mut span) = self.open.remove(&span) {
            // Events are timed to the millisecond; rounding up keeps a span around its finer-timed
            // children.
            span.data.end_time = self.now.max(span.data.start_time) + Duration::from_millis(1);
            self.closed.push(span);
        }
    }

    /// An error's message can quote a tool's output, so it counts as content.
    fn fail(&mut self, span: u64, error: Error) {
        if let Some(Span { data, .. }) = self.open.get_mut(&span) {
            data.status = match self.detail {
                Detail::Content => Status::error(telemetry::content(&error.message).to_owned()),
                Detail::Outline => Status::error(error.code.clone()),
            };
        }
        self.set(span, "error.type", error.code);
    }

    fn set_content(&mut self, span: u64, key: &'static str, text: String) {
        if self.detail == Detail::Content {
            self.set(span, key, telemetry::content(&text).to_owned());
        }
    }

    fn set(&mut self, span: u64, key: impl Into<Key>, value: impl Into<Value>) {
        let attribute = KeyValue::new(key, value);
        if let Some(Span { data, .. }) = self.open.get_mut(&span) {
            data.attributes.retain(|other| other.key != attribute.key);
            data.attributes.push(attribute);
        }
    }
}

fn unfinished(mut span: SpanData, now: SystemTime) -> SpanData {
    span.end_time = now.max(span.start_time);
    span.attributes
        .push(KeyValue::new("retinue.unfinished", true));
    span
}

/// The whole of a span that has gone out unfinished, as its child.
fn ending(trace: &Trace, mut span: SpanData) -> SpanData {
    let first = span.span_context.span_id();
    let id = ids::digest(u64::from_be_bytes(first.to_bytes()), ["end"]).max(1);
    span.span_context = telemetry::span_context(trace, id);
    span.parent_span_id = first;
    span.parent_span_is_remote = false;
    span.name = format!("end of {}", span.name).into();

    span
}

#[cfg(test)]
mod tests {
    use retinue_model::{Caller, Principal, RunId, Tenant};
    use retinue_proto::api::{RunStart, ToolDone, ToolStart};

    use super::*;

    fn event(number: u32, seconds: i64, kind: Kind) -> Event {
        Event {
            number,
            time: Some(time::timestamp(seconds * 1000)),
            kind: Some(kind),
            ..Event::default()
        }
    }

    fn names(spans: Vec<SpanData>) -> Vec<String> {
        spans
            .into_iter()
            .map(|span| span.name.into_owned())
            .collect()
    }

    #[test]
    fn a_span_goes_out_unfinished_after_a_minute_and_only_once() {
        let caller = Caller {
            tenant: Tenant::new("t"),
            principal: Principal::new("p"),
            roles: Vec::new(),
        };
        let mut run = RunContext::new(RunId::new("run_1"), caller, "lead".to_owned());
        run.trace = Some(Trace {
            id: 1,
            parent_span: None,
            root_span: 2,
            sampled: true,
            state: String::new(),
            exported: true,
            has_content: false,
        });
        let start = RunStart {
            agent: "lead".to_owned(),
            ..RunStart::default()
        };
        let call = ToolStart {
            tool_name: "look".to_owned(),
            ..ToolStart::default()
        };
        let mut events = vec![
            event(1, 0, Kind::RunStart(start)),
            event(2, 30, Kind::ToolStart(call)),
        ];
        let at = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
        let mut cursor = TraceCursor::default();
        let mut spans = Spans::of(&run, Detail::Outline).unwrap();
        assert!(spans.advance(events.clone(), &mut cursor).is_empty());
        assert!(spans.show_open(at(59), &mut cursor).is_empty());
        assert_eq!(
            names(spans.show_open(at(60), &mut cursor)),
            ["invoke_agent lead"]
        );
        assert_eq!(spans.next_showing(cursor), Some(at(90)));

        // Another process goes on from the cursor alone.
        events.push(event(3, 70, Kind::ToolDone(ToolDone::default())));
        let mut spans = Spans::of(&run, Detail::Outline).unwrap();
        assert_eq!(
            names(spans.advance(events, &mut cursor)),
            ["execute_tool look"]
        );
        assert!(spans.show_open(at(100), &mut cursor).is_empty());
        assert_eq!(names(spans.finish(&cursor)), ["end of invoke_agent lead"]);
    }
}
