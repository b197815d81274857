//! Keeping an event within what gRPC clients accept by default.

use prost::Message;
use prost_reflect::{DynamicMessage, Value};

use crate::{api::Event, json, limits::MAX_PLAIN_BYTES};

/// The metadata by which a caller says that it accepts events of any size.
pub const WHOLE_EVENTS: &str = "retinue-whole-events";

/// Leaves room for the response around the event.
const MAX_EVENT_BYTES: usize = MAX_PLAIN_BYTES - 1024;

/// Ids, names and codes are shorter than this, and stay whole.
const SHORTEST_CUT: usize = 256;

/// A list of this many items is the last thing to be cut.
const SHORT_LIST: usize = 100;

impl Event {
    /// Itself if it fits. Otherwise its longest texts and lists are cut short, and it says so.
    pub fn fitted(self) -> Self {
        if self.encoded_len() <= MAX_EVENT_BYTES {
            return self;
        }
        let mut message = json::to_dynamic(&self).expect("an event is a public message");
        let mut longest = MAX_EVENT_BYTES;
        while message.encoded_len() > MAX_EVENT_BYTES {
            longest = longest * 3 / 4;
            shorten(&mut message, longest);
        }
        Self {
            cut: true,
            ..message.transcode_to().expect("it was an event")
        }
    }
}

/// A list is cut only once cutting texts has not been enough.
fn shorten(message: &mut DynamicMessage, longest: usize) {
    for (_, value) in message.fields_mut() {
        shorten_value(value, longest);
    }
}

fn shorten_value(value: &mut Value, longest: usize) {
    match value {
        Value::String(text) => text.truncate(text.floor_char_boundary(longest.max(SHORTEST_CUT))),
        Value::Message(message) => shorten(message, longest),
        Value::List(items) => {
            if longest == 0 || (longest < SHORTEST_CUT && items.len() > SHORT_LIST) {
                items.truncate(items.len() * 3 / 4);
            }
            for item in items {
                shorten_value(item, longest);
            }
        }
        Value::Map(entries) if longest == 0 => entries.clear(),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Run, Task, event::Kind};

    fn fitted(run: Run) -> Run {
        let event = Event {
            kind: Some(Kind::RunDone(Box::new(run))),
            ..Event::default()
        };
        let event = event.fitted();
        assert!(event.cut && event.encoded_len() <= MAX_EVENT_BYTES);
        let Some(Kind::RunDone(run)) = event.kind else {
            panic!("its kind has changed")
        };
        *run
    }

    #[test]
    fn the_longest_texts_are_cut_and_the_rest_stays() {
        let run = fitted(Run {
            id: "run_1".to_owned(),
            text: "é".repeat(2 << 20),
            object_json: Some("x".repeat(1 << 20)),
            ..Run::default()
        });
        assert_eq!(run.id, "run_1");
        assert_eq!(run.object_json.unwrap().len(), 1 << 20);
        assert!(run.text.len() > 2 << 20);
    }

    #[test]
    fn a_list_of_small_things_is_cut_too() {
        let task = Task {
            description: "x".repeat(SHORTEST_CUT),
            ..Task::default()
        };
        let run = fitted(Run {
            background_tasks: vec![task; 20_000],
            ..Run::default()
        });
        assert!(run.background_tasks.len() > 10_000);
    }
}
