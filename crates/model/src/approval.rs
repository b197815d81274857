//! Calls that wait for a person, and how that wait ends.

use retinue_proto::ids::digest;

use crate::{
    ApprovalId, ApprovalKind, CallId, Millis, Principal, Question, TaskNumber, Withholding,
};

/// What an agent asks of a person.
#[derive(Clone, Debug, PartialEq)]
pub struct ApprovalRequest {
    /// Its id.
    pub id: ApprovalId,
    /// What it asks for.
    pub kind: ApprovalKind,
    /// The agent that made the call.
    pub agent: String,
    /// The sub-agents that the call is inside, outermost first.
    pub subagent_path: Vec<String>,
    /// The call.
    pub call_id: CallId,
    /// The tool's name.
    pub tool_name: String,
    /// The arguments that the call would run with.
    pub arguments_json: String,
    /// The JSON Schema that an edit must match; `None` if the arguments cannot be edited.
    pub input_schema_json: Option<String>,
    /// The question, for that kind.
    pub question: Option<Question>,
    /// Who may decide.
    pub reviewers: Reviewers,
    /// When it is rejected if nobody has decided.
    pub expires_at: Option<Millis>,
}

/// Who may decide an approval. The default is any reviewer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reviewers {
    /// A reviewer needs one of these, unless there are none.
    pub roles: Vec<String>,
    /// What goes for the principal that started the run.
    pub requester: RequesterRights,
}

/// Whether the principal that started a run may decide its approval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RequesterRights {
    /// As any other principal may.
    #[default]
    Ordinary,
    /// Never.
    Excluded,
    /// Even without the roles, since only the result of an approved call is wanted.
    Admitted,
}

/// An approval of a run.
#[derive(Clone, Debug, PartialEq)]
pub struct Approval {
    /// What is asked.
    pub request: ApprovalRequest,
    /// The task that asked.
    pub task: TaskNumber,
    /// The call's place in the call order of the whole tree.
    pub call_path: Vec<u32>,
    /// Which parts of its decision go to guardrails before anybody else sees them.
    pub withholding: Withholding,
    /// When it was raised.
    pub created_at: Millis,
    /// `None` while it is pending.
    pub settlement: Option<Settlement>,
}

/// How an approval was settled.
#[derive(Clone, Debug, PartialEq)]
pub struct Settlement {
    /// The decision, without what is withheld.
    pub decision: Decision,
    /// The number of the event that tells of it.
    pub event: u32,
    /// Of the whole decision, if some is withheld. It tells a repeat from a contradiction.
    pub checksum: Option<u32>,
}

/// A decision on an approval.
#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    /// Whether the call was approved or the question answered.
    pub approved: bool,
    /// The reviewer's note. On a rejection the agent reads it.
    pub note: String,
    /// Arguments in place of the model's.
    pub edit: Option<Edit>,
    /// The answer to a question, or the supplied result of a call.
    pub result: Option<String>,
    /// Who or what decided.
    pub decided_by: Decider,
    /// When the store accepted it.
    pub decided_at: Option<Millis>,
    /// Whether some of its text is left out here, and went only to the agent's guardrails.
    pub withheld: bool,
}

/// A reviewer's edit of a call's arguments.
#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    /// The arguments, as JSON.
    Arguments(String),
    /// There is one, and the guardrails must see it first.
    Withheld,
}

/// Who or what settled an approval.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decider {
    /// A reviewer.
    Person(Principal),
    /// The lead's `approve` rule.
    Rule,
    /// The run's mode, in which nobody can be asked.
    Mode,
    /// Nobody decided in time.
    Expiry,
    /// The agent no longer needed a decision.
    Withdrawal,
}

/// An approval was decided or expired.
#[derive(Clone, Debug, PartialEq)]
pub struct ApprovalSettled {
    /// The call that waited.
    pub call_id: CallId,
    /// The approval.
    pub approval_id: ApprovalId,
    /// The decision, without what is withheld.
    pub decision: Decision,
}

impl ApprovalRequest {
    /// A request with no arguments and no expiry, which any reviewer may decide.
    pub fn new(id: ApprovalId, kind: ApprovalKind, call_id: CallId) -> Self {
        Self {
            id,
            kind,
            agent: String::new(),
            subagent_path: Vec::new(),
            call_id,
            tool_name: String::new(),
            arguments_json: String::new(),
            input_schema_json: None,
            question: None,
            reviewers: Reviewers::default(),
            expires_at: None,
        }
    }
}

impl Reviewers {
    /// Whether only certain people may decide, and so no rule may.
    pub fn is_restricted(&self) -> bool {
        !self.roles.is_empty() || self.requester == RequesterRights::Excluded
    }
}

impl Decision {
    /// A plain yes.
    pub fn approval(decided_by: Decider) -> Self {
        Self {
            approved: true,
            ..Self::rejection(decided_by, "")
        }
    }

    /// A no.
    pub fn rejection(decided_by: Decider, note: &str) -> Self {
        Self {
            approved: false,
            note: note.to_owned(),
            edit: None,
            result: None,
            decided_by,
            decided_at: None,
            withheld: false,
        }
    }

    /// The same with those parts emptied, or `None` if it has none of them.
    pub fn withhold(&self, parts: Withholding) -> Option<Self> {
        let mut public = self.clone();
        if parts.words {
            // A note can stand for the answer. Otherwise only a rejection's reaches the model.
            if !self.approved || self.result.as_ref() == Some(&self.note) {
                public.note.clear();
            }
            if let Some(result) = &mut public.result {
                result.clear();
            }
        }
        if parts.edit && self.edit.is_some() {
            public.edit = Some(Edit::Withheld);
        }
        (public != *self).then_some(Self {
            withheld: true,
            ..public
        })
    }

    /// Enough to tell it from another decision, and far too short to work its text out from.
    pub fn checksum(&self) -> u32 {
        let edit = self.edit.as_ref().map(Edit::as_str);
        let parts = format!("{} {edit:?} {:?}", self.approved, self.result);
        (digest(0, [parts.as_str()]) % 65_521) as u32
    }
}

impl Edit {
    /// The arguments, or nothing while they are withheld.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Arguments(json) => json,
            Self::Withheld => "",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: Withholding = Withholding {
        words: true,
        edit: true,
    };

    fn reviewer() -> Decider {
        Decider::Person(Principal::new("reviewer"))
    }

    #[test]
    fn only_text_that_reaches_a_model_is_withheld() {
        let noted = Decision {
            note: "for the record".to_owned(),
            ..Decision::approval(reviewer())
        };
        assert_eq!(noted.withhold(ALL), None);

        let edited = Decision {
            edit: Some(Edit::Arguments("{}".to_owned())),
            ..noted
        };
        let public = edited.withhold(ALL).unwrap();
        assert_eq!(public.edit, Some(Edit::Withheld));
        assert_eq!(public.note, "for the record");

        let rejected = Decision::rejection(reviewer(), "my card is 4111");
        assert_eq!(rejected.withhold(ALL).unwrap().note, "");
    }
}
