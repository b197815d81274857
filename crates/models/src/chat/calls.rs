//! Putting tool calls together from fragments whose indexes and ids cannot be trusted.

use std::collections::HashMap;

use retinue_agent::ProposedCall;
use retinue_model::FinishReason;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::json_unless_empty;
use crate::{history::is_object, wire::Received};

/// Counted against the reply's size, so that an endless run of empty calls ends too.
const CALL_OVERHEAD_BYTES: usize = 64;

#[derive(Deserialize)]
pub(super) struct Fragment {
    index: Option<i64>,
    id: Option<String>,
    function: Option<Function>,
    #[serde(rename = "type")]
    _kind: Option<serde::de::IgnoredAny>,
    #[serde(flatten)]
    extra: Map<String, Value>,
}

#[derive(Default, Deserialize)]
struct Function {
    name: Option<String>,
    arguments: Option<Value>,
}

#[derive(Default)]
pub(super) struct CallAssembler {
    calls: Vec<Call>,
    by_index: HashMap<i64, usize>,
    by_id: HashMap<String, usize>,
}

#[derive(Default)]
struct Call {
    id: String,
    name: String,
    arguments: String,
    extra: Map<String, Value>,
    /// Whether the last fragment repeated the name without arguments, as the head of another call
    /// would.
    announced_again: bool,
}

impl CallAssembler {
    /// `after_another` says that it is not the first in its chunk, and so is no repeat of the one
    /// before it.
    pub fn take(&mut self, fragment: Fragment, after_another: bool, received: &mut Received) {
        let Function { name, arguments } = fragment.function.unwrap_or_default();
        let id = fragment.id.unwrap_or_default();
        let mut name = name.unwrap_or_default();
        let mut piece = match arguments {
            Some(Value::String(text)) => text,
            Some(parsed) => parsed.to_string(),
            None => String::new(),
        };
        let open = match fragment.index {
            Some(index) => self.by_index.get(&index).copied(),
            None => self.by_id.get(&id).copied(),
        };
        // A fragment without a name cannot begin a call, wherever it claims to belong.
        let mut open = open.or(self
            .calls
            .len()
            .checked_sub(1)
            .filter(|_| fragment.index.is_none() || (name.is_empty() && id.is_empty())));
        if let Some(call) = open.map(|slot| &mut self.calls[slot]) {
            let differs =
                |ours: &str, theirs: &str| !ours.is_empty() && !theirs.is_empty() && ours != theirs;
            let restarts = piece.trim_start().starts_with('{') && is_object(&call.arguments);
            if differs(&call.name, &name)
                && id.is_empty()
                && !call.id.is_empty()
                && call.arguments.is_empty()
                && !after_another
            {
                // The name itself comes in pieces.
                received.append(&mut call.name, &name);
            } else if differs(&call.name, &name)
                || (differs(&call.id, &id)
                    && !name.is_empty()
                    && (restarts || piece.is_empty() || call.arguments.is_empty()))
            {
                // Another name or id begins another call, though the server reuses the index.
                open = None;
            } else if restarts && !id.is_empty() && piece == call.arguments && !after_another {
                // Some servers repeat the whole call at the end. Running it twice would be the
                // worse mistake.
                piece.clear();
            } else if restarts && call.arguments == "{}" && name.is_empty() && !call.announced_again
            {
                // The empty object only announced the call, and these are its real arguments.
                call.arguments.clear();
            } else if restarts && (!name.is_empty() || call.announced_again) {
                // A second whole object is a second call to the same tool.
                open = None;
                name = call.name.clone();
            }
        }

        let slot = open.unwrap_or_else(|| {
            received.count(CALL_OVERHEAD_BYTES);
            self.calls.push(Call::default());
            self.calls.len() - 1
        });
        self.by_index
            .extend(fragment.index.map(|index| (index, slot)));
        let call = &mut self.calls[slot];
        call.announced_again = !name.is_empty() && piece.is_empty() && !call.arguments.is_empty();
        if call.id.is_empty() && !id.is_empty() {
            received.append(&mut call.id, &id);
            self.by_id.insert(id, slot);
        }
        if call.name.is_empty() {
            received.append(&mut call.name, &name);
        }
        received.append(&mut call.arguments, &piece);
        for (key, value) in fragment
            .extra
            .into_iter()
            .filter(|(_, value)| !value.is_null())
        {
            received.count(key.len() + value.to_string().len());
            call.extra.insert(key, value);
        }
    }

    pub fn finish(self, reason: FinishReason) -> Vec<ProposedCall> {
        let last = self.calls.len().saturating_sub(1);
        let finish = |(slot, call): (usize, Call)| {
            // No arguments mean none are needed, unless the reply was cut off before they began.
            let cut_off = slot == last && reason != FinishReason::Stop;
            ProposedCall {
                provider_id: call.id,
                name: call.name,
                arguments: if call.arguments.trim().is_empty() && !cut_off {
                    "{}".to_owned()
                } else {
                    call.arguments
                },
                provider_json: json_unless_empty(call.extra),
            }
        };
        self.calls.into_iter().enumerate().map(finish).collect()
    }
}
