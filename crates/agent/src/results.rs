//! Results of calls: their shape, and the caps on how much of them a model sees.

use std::{borrow::Cow, collections::BTreeMap};

use retinue_config::Mismatch;
use retinue_proto::{Code, Failure, mesh::CallResult};
use serde_json::{Map, Value};

const MAX_ERROR_CHARS: usize = 4000;
const MAX_NAME_CHARS: usize = 200;

/// Room for the notice that announces a cut.
const NOTICE_CHARS: usize = 100;

/// A failure, with details that help the model to correct its call.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub failure: Failure,
    details: Map<String, Value>,
}

impl Refusal {
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.details.insert(key.to_owned(), value.into());
        self
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self {
            failure,
            details: Map::new(),
        }
    }
}

impl From<Mismatch> for Refusal {
    fn from(mismatch: Mismatch) -> Self {
        let mut refusal = Self::from(
            Code::ToolArgumentsInvalid.because(format!("Invalid arguments: {}", mismatch.message)),
        );
        if !mismatch.property.is_empty() {
            refusal = refusal.with("property", clip(&mismatch.property, MAX_NAME_CHARS));
        }
        match mismatch.allowed {
            Some(allowed) => refusal.with("allowed", allowed),
            None => refusal,
        }
    }
}

pub(crate) fn success(call_id: &str, tool_name: &str, content: String) -> CallResult {
    CallResult {
        call_id: call_id.to_owned(),
        tool_name: tool_name.to_owned(),
        content,
        ..CallResult::default()
    }
}

pub(crate) fn failure(call_id: &str, tool_name: &str, refusal: Refusal) -> CallResult {
    let failure = refusal
        .failure
        .code
        .because(clip(&refusal.failure.message, MAX_ERROR_CHARS));
    let mut content = Map::new();
    content.insert("error".to_owned(), failure.message.as_str().into());
    content.insert("code".to_owned(), failure.code.name().into());
    content.insert("toolName".to_owned(), tool_name.into());
    content.extend(refusal.details);
    CallResult {
        error: Some(failure.into()),
        ..success(call_id, tool_name, Value::Object(content).to_string())
    }
}

/// Bounds a name or label that a model or a remote made up.
pub(crate) fn label(text: &str) -> String {
    clip(text, MAX_NAME_CHARS).into_owned()
}

/// At most `chars` characters of `text`, with an ellipsis if there were more.
pub fn clip(text: &str, chars: usize) -> Cow<'_, str> {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// Cuts `text` to about `limit` characters, says so, and keeps its last `footer_bytes`.
pub(crate) fn cut(text: &str, footer_bytes: usize, limit: usize) -> String {
    let (body, footer) = text
        .split_at_checked(text.len().saturating_sub(footer_bytes))
        .unwrap_or((text, ""));
    let total = body.chars().count();
    let room = limit.saturating_sub(footer.chars().count());
    if total <= room.max(NOTICE_CHARS) {
        return text.to_owned();
    }
    let kept = room.saturating_sub(NOTICE_CHARS);
    let head: String = body.chars().take(kept).collect();
    format!("{head}\n[Result cut: this is the first {kept} of its {total} characters.]{footer}")
}

/// The largest share that keeps `sizes` within `total`, so that short results stay whole.
pub(crate) fn fair_share(mut sizes: Vec<usize>, mut total: usize) -> usize {
    sizes.sort_unstable();
    for (taken, size) in sizes.iter().enumerate() {
        let share = total / (sizes.len() - taken);
        if *size > share {
            return share;
        }
        total -= size;
    }
    usize::MAX
}

/// The limit for each of a step's results that must be cut, by call id.
pub(crate) fn cuts(results: &[&CallResult], each: usize, step: usize) -> BTreeMap<String, u32> {
    // A character is at least a byte, so most steps need no counting.
    if results
        .iter()
        .map(|result| result.content.len())
        .sum::<usize>()
        <= each.min(step)
    {
        return BTreeMap::new();
    }
    let own_cap = |result: &CallResult| if result.capped { usize::MAX } else { each };
    let sizes: Vec<_> = results
        .iter()
        .map(|result| result.content.chars().count())
        .collect();
    let share = fair_share(
        results
            .iter()
            .zip(&sizes)
            .map(|(result, size)| own_cap(result).min(*size))
            .collect(),
        step,
    );
    let limit = |(result, size): (&&CallResult, &usize)| {
        let limit = own_cap(result).min(share);
        (*size > limit).then(|| (result.call_id.clone(), limit as u32))
    };
    results.iter().zip(&sizes).filter_map(limit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_counts_characters_and_keeps_the_footer() {
        let text = format!("{}\n\n[footer]", "é".repeat(1000));
        let shown = cut(&text, "\n\n[footer]".len(), 300);
        assert!(shown.chars().count() <= 300);
        assert!(
            shown.ends_with("the first 190 of its 1000 characters.]\n\n[footer]"),
            "{shown}"
        );
        assert_eq!(cut(&text, 10, 1010), text);
    }

    #[test]
    fn a_steps_cap_falls_on_its_longest_results() {
        let results = [("short", 10), ("long", 700), ("longer", 5000)]
            .map(|(id, size)| success(id, "t", "x".repeat(size)));
        let results: Vec<_> = results.iter().collect();
        assert_eq!(
            cuts(&results, 800, 10_000),
            BTreeMap::from([("longer".to_owned(), 800)])
        );
        assert_eq!(
            cuts(&results, 800, 1010),
            BTreeMap::from([("long".to_owned(), 500), ("longer".to_owned(), 500)])
        );
    }
}
