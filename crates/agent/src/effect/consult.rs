//! What the loop asks of extensions and of the memory.

use retinue_config::{Expression, Function};
use retinue_model::{
    Answer, CallId, Dependency, File, Lifetime, MemorySlot, Ruling, WaitKind, WorkspacePath,
};
use retinue_proto::api;
use serde_json::Value;

/// One consultation.
#[derive(Debug)]
pub struct Consult {
    /// Names it within the turn.
    pub key: String,
    pub(crate) lifetime: Lifetime,
    /// The tool call that it is about, if any.
    pub call_id: Option<CallId>,
    /// Who is asked what.
    pub request: ConsultRequest,
}

/// Who is asked what.
#[derive(Debug)]
pub enum ConsultRequest {
    /// A function of an extension.
    Extension(Function, Box<ExtensionRequest>),
    /// The newest notes of a slot, up to this many. They come as text, one to a line.
    Recall(MemorySlot, u32),
    /// A condition that may be slow, with its variables. Its value comes as JSON, if it has one.
    Evaluate(Expression, Value),
    /// Creates a file in the workspace, unless one is at this path already.
    Keep(WorkspacePath, Keepsake),
    /// The contents of a text file.
    ReadText(File),
    /// Stores a copy of a text file, with these contents.
    StoreCopy(File, String),
}

/// What the loop puts in the workspace.
#[derive(Debug)]
pub enum Keepsake {
    /// A result that is too long for the model.
    Text(String),
    /// A file of the conversation.
    File(File),
}

/// A request of `ExtensionService`. Its `context` and `name` are for the sender to fill in.
#[derive(Debug)]
#[expect(missing_docs, reason = "each is the RPC of that name")]
pub enum ExtensionRequest {
    BeforeModel(api::BeforeModelRequest),
    AfterModel(api::AfterModelRequest),
    BeforeTool(api::BeforeToolRequest),
    AfterTool(api::AfterToolRequest),
    OnHandoff(api::OnHandoffRequest),
    OnRunEnd(api::OnRunEndRequest),
    FilterInput(api::FilterInputRequest),
    CheckGuardrail(api::CheckGuardrailRequest),
    EvaluateCondition(api::EvaluateConditionRequest),
    ListCatalog(api::ListCatalogRequest),
    ResolveAgent(api::ResolveAgentRequest),
    WriteInstructions(api::WriteInstructionsRequest),
}

impl ConsultRequest {
    /// What a task waits for if nobody answers. The others need nothing but the store.
    pub fn dependency(&self) -> Option<Dependency> {
        match self {
            Self::Extension(function, _) => Some(Dependency::new(
                WaitKind::Extension,
                function.extension.as_str(),
            )),
            Self::Recall(slot, _) => Some(Dependency::new(WaitKind::Memory, slot.name.as_str())),
            Self::Evaluate(..) | Self::Keep(..) | Self::ReadText(_) | Self::StoreCopy(..) => None,
        }
    }
}

impl Consult {
    /// What to give the machine for this answer.
    pub fn ruling(&self, answer: Answer) -> Ruling {
        Ruling {
            key: self.key.clone(),
            lifetime: self.lifetime,
            answer,
        }
    }
}
