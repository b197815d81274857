//! Checking and deriving names.

use std::borrow::Cow;

use uuid::Uuid;

/// A session id for a caller that named none.
pub fn new_session(origin: &str) -> String {
    format!("{origin}_{}", Uuid::now_v7().simple())
}

/// Whether text can be a session id, or any other id that a caller names.
pub fn is_valid(id: &str) -> bool {
    (1..=128).contains(&id.len())
        && id
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

/// FNV-1a: no defence against anybody, but the same in every process and every later version.
pub fn digest<'a>(seed: u64, parts: impl IntoIterator<Item = &'a str>) -> u64 {
    let bytes = parts
        .into_iter()
        .flat_map(|part| part.bytes().chain([0xff]));
    bytes.fold(seed ^ 0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

/// A name that every provider accepts for a tool.
pub fn tool_name(name: &str) -> Cow<'_, str> {
    match name {
        "" => "unnamed".into(),
        name if name.len() <= 64 && is_valid(name) => name.into(),
        name => name
            .chars()
            .take(64)
            .map(|letter| {
                if letter.is_ascii_alphanumeric() || letter == '-' {
                    letter
                } else {
                    '_'
                }
            })
            .collect(),
    }
}
