//! Questions that the loop asks of extensions and of the memory.

use retinue_config::{Expression, Function, MemoryScope};
use retinue_proto::{
    api::{self, *},
    mesh::{RecallRequest, Ruling, RunContext, Shelf, ruling::Answer},
};
use serde_json::Value;

#[derive(Debug)]
pub struct Consult {
    pub key: String,
    pub(crate) lasting: bool,
    /// The tool call that it is about, if any.
    pub call_id: Option<String>,
    /// Who is asked; `None` is Retinue itself.
    pub function: Option<Function>,
    /// Its `context` and `name` are for the sender to fill in.
    pub question: Question,
}

#[derive(Debug)]
pub enum Question {
    BeforeModel(BeforeModelRequest),
    AfterModel(AfterModelRequest),
    BeforeTool(BeforeToolRequest),
    AfterTool(AfterToolRequest),
    OnHandoff(OnHandoffRequest),
    OnRunEnd(OnRunEndRequest),
    FilterInput(FilterInputRequest),
    CheckGuardrail(CheckGuardrailRequest),
    EvaluateCondition(EvaluateConditionRequest),
    ListCatalog(ListCatalogRequest),
    ResolveAgent(ResolveAgentRequest),
    /// Answered with text, an item to a line.
    Recall(RecallRequest),
    /// A condition that may be slow, with its variables. Answered with its value as JSON, if it has
    /// one.
    Evaluate(Expression, Value),
}

impl Consult {
    pub fn ruling(&self, answer: Option<Answer>) -> Ruling {
        Ruling {
            key: self.key.clone(),
            lasting: self.lasting,
            answer,
        }
    }
}

/// Where a run keeps a slot's items. A run without a session has no place for a session's.
pub fn shelf(run: &RunContext, slot: &str, scope: MemoryScope) -> Option<Shelf> {
    let (owner, principal) = match scope {
        MemoryScope::Session if run.session_id.is_empty() => return None,
        MemoryScope::Session => (
            Shelf::owner_of_session(&run.session_id),
            run.owner_of_session(),
        ),
        MemoryScope::Principal => (Shelf::owner_of_principal(run.principal()), run.principal()),
        MemoryScope::Tenant => (Shelf::owner_prefix(api::MemoryScope::Tenant).to_owned(), ""),
    };
    Some(Shelf {
        tenant: run.tenant().to_owned(),
        owner,
        slot: slot.to_owned(),
        principal: principal.to_owned(),
    })
}
