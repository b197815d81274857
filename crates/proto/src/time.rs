//! Time as the contracts carry it.

use std::time::{SystemTime, UNIX_EPOCH};

pub use prost_types::Timestamp;

/// Milliseconds since the Unix epoch.
pub type Millis = i64;

/// The machine's time.
pub fn now() -> Millis {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |elapsed| elapsed.as_millis() as Millis)
}

/// As protobuf has it.
pub fn timestamp(at: Millis) -> Timestamp {
    Timestamp {
        seconds: at.div_euclid(1000),
        nanos: at.rem_euclid(1000) as i32 * 1_000_000,
    }
}

/// The reverse of [`timestamp`].
pub fn millis(at: Timestamp) -> Millis {
    at.seconds
        .saturating_mul(1000)
        .saturating_add(Millis::from(at.nanos / 1_000_000))
}

/// The day in UTC, as `2027-01-31`.
pub fn date(at: Millis) -> String {
    let mut text = timestamp(at).to_string();
    text.truncate("2027-01-31".len());
    text
}
