//! What a tool gives, which may be a question for a person before its result.

use retinue_model::{CallResult, Content, Question};

/// How an attempt at a call has ended, unless it has failed.
#[derive(Debug)]
pub enum ToolOutput {
    /// With its result.
    Result(Content),
    /// With a question. The call is made again once that is settled.
    Inquiry(Inquiry),
    /// The call that had asked was held open by another process, or not for long enough. Or the
    /// workspace has refused a change, since the claim is over.
    Lost,
    /// With a result that the tool has made whole, whether it succeeded or failed.
    Whole(Box<CallResult>),
}

/// A tool's question.
#[derive(Debug)]
pub struct Inquiry {
    /// What the person is asked.
    pub question: Question,
    /// What the tool needs in order to go on, as text that only its adapter reads.
    pub state: String,
}

/// Where a call goes on from.
#[derive(Clone, Debug, PartialEq)]
pub struct Resumption {
    /// That of its last [`Inquiry`].
    pub state: String,
    /// `None` if that question was never settled.
    pub reply: Option<PersonsReply>,
}

/// What became of a tool's question.
#[derive(Clone, Debug, PartialEq)]
pub enum PersonsReply {
    /// It was answered.
    Answer(String),
    /// It was rejected, or expired.
    Declined,
}

impl From<String> for ToolOutput {
    fn from(text: String) -> Self {
        Self::Result(text.into())
    }
}
