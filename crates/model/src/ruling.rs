//! Stored answers of extensions and of the memory.

use retinue_proto::api;

use crate::Failure;
use crate::File;

/// The answer to something that the agent loop asked. Once it is stored, that is not asked again.
#[derive(Clone, Debug, PartialEq)]
pub struct Ruling {
    /// Names what was asked, within the turn.
    pub key: String,
    /// How long it holds.
    pub lifetime: Lifetime,
    /// The answer.
    pub answer: Answer,
}

/// How long a [`Ruling`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// Until the step ends.
    Step,
    /// Until the turn ends.
    Turn,
}

/// What an extension or the memory said.
#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// It has no objection and changes nothing.
    Proceed,
    /// It gave no answer.
    Failed(Failure),
    /// Why it denies or blocks something.
    Refused(String),
    /// Text in place of what was asked about: arguments, a result, a value or a definition.
    Text(String),
    /// A result for a call, which then does not run.
    Result(String),
    /// The messages that a filter kept.
    Filtered(Vec<api::Message>),
    /// The agents that a catalog lists.
    Listed(Vec<api::CatalogEntry>),
    /// A file that has been stored.
    File(Box<File>),
}
