//! Making each step's deltas add up to its text, although deltas can be late, lost or from a dead
//! attempt.

use std::collections::HashMap;

use retinue_proto::{
    api::{Delta, Event, event::Kind},
    mesh::LiveDelta,
};

/// The model calls under way, by the call that started their agent.
#[derive(Default)]
pub(super) struct Texts(HashMap<String, Attempt>);

#[derive(Default)]
struct Attempt {
    step: u32,
    /// The stored event that began it.
    began_at: u32,
    sent_bytes: usize,
}

fn author(event: &Event) -> &str {
    event
        .subagent
        .as_ref()
        .map_or("", |place| &place.tool_call_id)
}

impl Texts {
    /// Takes note of a stored event. Returns a delta to send first, if some of its text was never
    /// streamed.
    pub fn follow(&mut self, event: &Event) -> Option<Event> {
        let begin = |step| Attempt {
            step,
            began_at: event.number,
            sent_bytes: 0,
        };
        match event.kind.as_ref()? {
            Kind::StepStart(start) => {
                self.0.insert(author(event).to_owned(), begin(start.step));
            }
            Kind::ProviderRetry(_) => {
                let attempt = self.0.entry(author(event).to_owned()).or_default();
                *attempt = begin(attempt.step);
            }
            Kind::ToolStart(_) | Kind::StepDone(_) => {
                self.0.remove(author(event));
            }
            Kind::TextDone(done) => {
                let Attempt {
                    step, sent_bytes, ..
                } = self.0.remove(author(event)).unwrap_or_default();
                let rest = done
                    .text
                    .get(sent_bytes..)
                    .filter(|rest| !rest.is_empty())?;
                let delta = Delta {
                    text: rest.to_owned(),
                    offset: sent_bytes as u32,
                    step,
                };
                let run_id = event.run_id.clone();
                let subagent = event.subagent.clone();
                return Some(Event {
                    cut: false,
                    run_id,
                    number: 0,
                    time: event.time,
                    subagent,
                    kind: Some(Kind::TextDelta(delta)),
                });
            }
            _ => {}
        }
        None
    }

    /// Passes a delta on if it continues the current attempt.
    pub fn admit(&mut self, live: LiveDelta) -> Option<Event> {
        let event = live.event?;
        let attempt = self
            .0
            .get_mut(author(&event))
            .filter(|attempt| live.after_event >= attempt.began_at)?;
        if let Some(Kind::TextDelta(delta)) = &event.kind {
            if delta.offset as usize != attempt.sent_bytes {
                return None;
            }
            attempt.sent_bytes += delta.text.len();
        }
        Some(event)
    }
}
