//! Broken Unicode in what a server sends.
//!
//! A server in JavaScript or Python that cuts a text inside an emoji sends half of it as an escape.
//! Their parsers take that and ours does not, so the whole message would be lost.

use std::io;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use tokio::io::AsyncRead;
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};

/// The MCP library's own limit on a message.
pub(super) const MAX_MESSAGE_BYTES: usize = retinue_proto::limits::MAX_BYTES_WITH_FILES;

const ESCAPE_BYTES: usize = r"\ud83d".len();

/// Each line mended, and with its line end.
pub(super) fn mended_lines(input: impl AsyncRead) -> impl Stream<Item = io::Result<Bytes>> {
    let codec = AnyDelimiterCodec::new_with_max_length(vec![b'\n'], Vec::new(), MAX_MESSAGE_BYTES);
    FramedRead::new(input, codec)
        .map_ok(|line| Bytes::from(mend(String::from_utf8_lossy(&line).into_owned()) + "\n"))
        .map_err(io::Error::other)
}

/// JSON in which each half of a surrogate pair that stands alone is the replacement character.
pub(super) fn mend(mut json: String) -> String {
    let mut at = 0;
    while let Some(offset) = json.get(at..).and_then(|rest| rest.find('\\')) {
        at += offset;
        let next = at + ESCAPE_BYTES;
        at = match (code_at(&json, at), code_at(&json, next)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => next + ESCAPE_BYTES,
            (Some(0xd800..0xe000), _) => {
                json.replace_range(at..next, r"\ufffd");
                next
            }
            _ => json.ceil_char_boundary(at + 2),
        };
    }
    json
}

fn code_at(json: &str, at: usize) -> Option<u16> {
    let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(r"\u")?;
    u16::from_str_radix(digits, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_half_that_stands_alone_is_replaced() {
        let json = r#""\ud83d\ude00 \ud83d\ud83d\ude00 \ude00 \\ud83d \u00e9é \ud83d""#;
        let text: String = serde_json::from_str(&mend(json.to_owned())).unwrap();
        assert_eq!(text, "😀 \u{fffd}😀 \u{fffd} \\ud83d éé \u{fffd}");
    }
}
