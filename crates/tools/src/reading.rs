//! Showing a model a long text, a part at a time.

use retinue_agent::ToolCall;
use retinue_model::{Code, Failure};
use serde::{Deserialize, de::DeserializeOwned};

/// Room for saying where to read on.
const FOOTER_CHARS: usize = 120;
const MIN_CHARS: usize = 100;

/// The part that a call asks for. Models write 0 for what they mean to leave out.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Range {
    line: usize,
    column: usize,
    lines: usize,
}

/// Those of a call that have passed their schema.
pub(crate) fn arguments<T: DeserializeOwned>(call: &ToolCall) -> Result<T, Failure> {
    serde_json::from_str(&call.arguments)
        .map_err(|error| Code::ToolArgumentsInvalid.because(format!("Invalid arguments: {error}")))
}

/// How many characters of one result the call's agent sees.
pub(crate) fn room(call: &ToolCall) -> usize {
    let limit = call.agent.local().map_or(0, |agent| agent.max_result_chars);
    let limit = (limit as usize).min(crate::MAX_OUTPUT_BYTES / 4);
    limit.saturating_sub(FOOTER_CHARS).max(MIN_CHARS)
}

impl Range {
    /// Whole lines in at most `room` characters, or a part of one that is longer than that.
    pub fn of(&self, text: &str, mut room: usize) -> String {
        let total = text.lines().count();
        let first = self.line.max(1);
        if first > total {
            return format!("[The file has {total} line(s).]");
        }
        let wanted = if self.lines == 0 { total } else { self.lines };
        let mut skipped = self.column.saturating_sub(1);
        let mut shown = String::new();
        let mut next = first;
        for line in text.split_inclusive('\n').skip(first - 1).take(wanted) {
            let letters = line.chars().skip(skipped);
            let length = letters.clone().take(room + 1).count();
            if length > room && next == first {
                shown.extend(letters.take(room));
                let column = skipped + room + 1;
                return format!("{shown}\n[This line goes on at line: {next}, column: {column}.]");
            }
            if length > room {
                break;
            }
            shown.extend(letters);
            room -= length;
            skipped = 0;
            next += 1;
        }
        if next <= total {
            shown += &format!("[The file has {total} lines. Read on at line: {next}.]");
        }
        shown
    }
}

pub(crate) fn invalid(cause: String) -> Failure {
    Code::ToolArgumentsInvalid.because(cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, line: usize, column: usize, lines: usize) -> String {
        let range = Range {
            line,
            column,
            lines,
        };
        range.of(text, 6)
    }

    #[test]
    fn each_part_says_where_the_next_begins() {
        let text = "ab\ncd\nééééééfg\nh";
        assert_eq!(
            read(text, 0, 0, 0),
            "ab\ncd\n[The file has 4 lines. Read on at line: 3.]"
        );
        assert_eq!(
            read(text, 3, 0, 0),
            "éééééé\n[This line goes on at line: 3, column: 7.]"
        );
        assert_eq!(read(text, 3, 7, 0), "fg\nh");
        assert_eq!(
            read(text, 2, 0, 1),
            "cd\n[The file has 4 lines. Read on at line: 3.]"
        );
        assert_eq!(read(text, 9, 0, 0), "[The file has 4 line(s).]");
    }
}
