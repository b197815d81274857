//! Output that may be longer than can be kept. Its start and its end are.
//!
//! Output that begins like a PDF or a picture is a file, and is kept whole or not at all.

use std::collections::VecDeque;

use retinue_model::media_signature;
use retinue_proto::limits::MAX_FILE_BYTES;

use crate::{MAX_OUTPUT_BYTES, given::Given, secrets::Secrets};

const TAIL_BYTES: usize = MAX_OUTPUT_BYTES / 4;
const SIGNATURE_BYTES: usize = 64;
const HEAD_BYTES: usize = MAX_OUTPUT_BYTES - TAIL_BYTES;

#[derive(Default)]
pub(crate) struct Output {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    left_out: u64,
}

impl Output {
    pub fn push(&mut self, bytes: &[u8]) {
        let limit = if is_file(&self.head) {
            MAX_FILE_BYTES + 1
        } else {
            HEAD_BYTES
        };
        let room = limit - self.head.len();
        let (head, tail) = bytes.split_at(room.min(bytes.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(tail);
        let excess = self.tail.len().saturating_sub(TAIL_BYTES);
        self.tail.drain(..excess);
        self.left_out += excess as u64;
    }

    pub fn into_given(mut self, secrets: &Secrets) -> Given {
        if !is_file(&self.head) {
            return self.into_text(secrets).into();
        }
        self.head.extend(self.tail);
        let mut given = Given::file(String::new(), self.head);
        given.withhold_files_with_secrets(|text| secrets.redact(text));
        given
    }

    pub fn into_text(mut self, secrets: &Secrets) -> String {
        if is_file(&self.head) {
            return "[A file is left out here.]".to_owned();
        }
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        if self.left_out == 0 {
            self.head.extend(self.tail);
            return secrets.redact(text(&self.head));
        }
        format!(
            "{}\n[Output cut: {} bytes are left out here.]\n{}",
            secrets.redact_head(text(&self.head)),
            self.left_out,
            secrets.redact_tail(text(self.tail.make_contiguous())),
        )
    }
}

/// Whether output that begins like this is a file.
pub(crate) fn is_file(start: &[u8]) -> bool {
    media_signature(&start[..start.len().min(SIGNATURE_BYTES)]).is_some()
}

/// The call did succeed, so too much output is cut and not refused.
pub(crate) fn within_limit(text: String) -> String {
    if text.len() <= MAX_OUTPUT_BYTES {
        return text;
    }
    let mut output = Output::default();
    output.push(text.as_bytes());
    output.into_text(&Secrets::default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_are_kept_and_neither_holds_a_part_of_a_secret() {
        let mut output = Output::default();
        output.push("h".repeat(HEAD_BYTES - 4).as_bytes());
        output.push(b"SECRET-1 and SECRET-1");
        output.push("t".repeat(TAIL_BYTES - 4).as_bytes());
        let text = output.into_text(&Secrets::new(vec!["SECRET-1".into()]));
        assert_eq!(
            text.trim_start_matches('h').trim_end_matches('t'),
            "\n[Output cut: 13 bytes are left out here.]\n"
        );
    }
}
