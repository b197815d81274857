//! To and from protobuf. Nothing else knows which fields may be absent, or what an empty one means.
//!
//! Encoding is `From`. Decoding is `From` too, or `TryFrom` where a message can be [`Malformed`].

mod approval;
mod claim;
mod content;
mod entry;
mod file;
mod memory;
mod outcome;
mod reply;
mod run;
mod shortening;
mod task;

pub use approval::{describe_approval, encode_approval};
pub use content::{CarriesContent, StartsRun, check_images};
pub use memory::{
    SESSION_OWNER_PREFIX, USER_OWNER_PREFIX, owner_column, owner_prefix, scope_of_owner,
    session_of_owner, user_of_owner,
};
use prost::Message;
pub use run::{describe_events, describe_run, summarize_run};

use crate::{Code, Failure};

/// A message lacks something that every version of Retinue writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it lacks {0}")]
pub struct Malformed(&'static str);

impl From<Malformed> for Failure {
    fn from(malformed: Malformed) -> Self {
        Code::DataDamaged.because(format!(
            "a message cannot be read, since {malformed}; it is damaged, or a newer Retinue \
             wrote it"
        ))
    }
}

/// A value that is kept in a `data` column, as the message `Self::Row`.
pub trait Stored: Sized {
    /// The message.
    type Row: Message + Default + TryInto<Self, Error = Malformed>;

    /// Decodes and checks a column.
    fn from_row(data: &[u8]) -> Result<Self, Malformed> {
        decode_row::<Self>(data)?.try_into()
    }

    /// Whether a column has fields that this version does not know, and so would drop if it wrote
    /// the value back. Every version encodes a field alike, so only those can shorten it.
    fn has_unknown_fields(row: &Self::Row, data: &[u8]) -> bool {
        row.encoded_len() != data.len()
    }
}

/// Decodes a column, and leaves the checks to the caller.
pub fn decode_row<T: Stored>(data: &[u8]) -> Result<T::Row, Malformed> {
    T::Row::decode(data).map_err(|_| Malformed("a valid encoding"))
}

/// Checks a field that every version sets. `what` names it for the error.
pub fn required<M, T>(field: Option<M>, what: &'static str) -> Result<T, Malformed>
where
    M: TryInto<T>,
    Malformed: From<M::Error>,
{
    Ok(field.ok_or(Malformed(what))?.try_into()?)
}

/// Checks each item of a repeated field.
pub fn each<M, T>(items: Vec<M>) -> Result<Vec<T>, Malformed>
where
    M: TryInto<T, Error = Malformed>,
{
    items.into_iter().map(TryInto::try_into).collect()
}

/// Converts each item of a repeated field.
pub fn all<T: Into<M>, M>(items: Vec<T>) -> Vec<M> {
    items.into_iter().map(Into::into).collect()
}

/// Protobuf has no absent text, so empty text stands for it.
pub fn non_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

/// The reverse of [`non_empty`].
pub fn or_empty(text: Option<impl Into<String>>) -> String {
    text.map_or_else(String::new, Into::into)
}

impl From<std::convert::Infallible> for Malformed {
    fn from(never: std::convert::Infallible) -> Self {
        match never {}
    }
}

fn optional<M, T>(field: Option<M>) -> Result<Option<T>, Malformed>
where
    M: TryInto<T, Error = Malformed>,
{
    field.map(TryInto::try_into).transpose()
}

#[expect(clippy::boxed_local, reason = "both fields are boxed")]
fn rebox<T: Into<M>, M>(value: Box<T>) -> Box<M> {
    Box::new((*value).into())
}

/// Rows of format 1 have no field for their format.
fn format_of(field: u32) -> u32 {
    field.max(1)
}
