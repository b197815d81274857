//! Calls that wait for a person: gated tools, questions, the caller's tools and unknown outcomes.

use retinue_config::{Gate, Tool};
use retinue_proto::{
    Code,
    api::{Approval, ApprovalKind, Decision, Question},
    ids,
    mesh::{ApprovalAsked, ApprovalSettled, Ask, CallResult, entry::Kind},
    time::{self, Millis},
};
use serde_json::{Value, json};

use super::{
    Machine,
    calls::{Checked, Progress},
};
use crate::{
    conversation::{Call, Phase},
    results::{self, Refusal},
};

impl Machine {
    /// What must be asked before a call to one of the agent's own tools may go on.
    pub(super) fn approval_needed(&self, checked: &Checked<'_>, tool: &Tool) -> Option<ApprovalKind> {
        let gated = match (&checked.call.phase, &tool.gate) {
            (Phase::Sent, _) => return Some(ApprovalKind::OutcomeUnknown),
            // What the reviewer saw is no longer what would run.
            (Phase::Decided(asked, _), _) => return (asked.fingerprint != tool.fingerprint).then(|| asked.kind()),
            (_, Gate::Never) => false,
            (_, Gate::Always) => true,
            (_, Gate::Once) => self.log.approved.get(&tool.name) != Some(&tool.fingerprint),
            (_, Gate::When(condition)) => {
                condition.holds(&self.variables(json!({ "args": checked.arguments }))).unwrap_or(true)
            }
        };
        gated.then_some(ApprovalKind::Tool)
    }

    pub(super) fn ask_about_tool(&mut self, checked: &Checked<'_>, tool: &Tool, kind: ApprovalKind) -> Progress {
        let editable = kind != ApprovalKind::Caller;
        let approval = Approval {
            input_schema_json: if editable { tool.input.json().to_string() } else { String::new() },
            roles: if editable { tool.approval_roles.clone() } else { Vec::new() },
            expires_at: tool.approval_expiry.map(|wait| time::timestamp(self.now + wait.as_millis() as Millis)),
            ..about(checked, kind)
        };
        self.ask(approval, ApprovalAsked { fingerprint: tool.fingerprint.clone(), ..ApprovalAsked::default() });
        Ok(None)
    }

    pub(super) fn ask_question(&mut self, checked: &Checked<'_>) -> Progress {
        let options = checked.arguments["options"].as_array().into_iter().flatten();
        let options: Vec<_> = options.filter_map(Value::as_str).map(str::to_owned).collect();
        let question = Question {
            text: checked.text("question").unwrap_or_default().to_owned(),
            allow_free_text: options.is_empty() || checked.arguments["allowFreeText"] != false,
            options,
        };
        self.ask(
            Approval { question: Some(question), ..about(checked, ApprovalKind::Question) },
            ApprovalAsked::default(),
        );
        Ok(None)
    }

    /// Raises an approval. Its `subagent_path` need only hold what lies beyond this task.
    pub(super) fn ask(&mut self, mut approval: Approval, asked: ApprovalAsked) {
        approval.id = ids::approval(&self.run.id, self.task, self.log.turn.approvals + 1);
        approval.agent.clone_from(&self.log.turn.agent);
        approval.subagent_path.splice(0..0, self.brief.subagent.iter().flat_map(|place| place.path()));
        approval.decision = self.decide_by_rule(&approval);
        let (call_id, approval_id) = (approval.tool_call_id.clone(), approval.id.clone());
        let call_path = self.call_path(self.log.call(&call_id).map_or(0, |call| call.number));
        self.record_now(Kind::ApprovalAsked(ApprovalAsked { call_id, approval_id, kind: approval.kind, ..asked }));
        self.draft.asks.push(Ask { approval: Some(approval), call_path });
    }

    fn decide_by_rule(&self, approval: &Approval) -> Option<Decision> {
        let rule = self.team.local(&self.run.agent)?.approve.as_ref()?;
        if approval.kind() != ApprovalKind::Tool || !approval.roles.is_empty() {
            return None;
        }
        let verdict = rule.evaluate(&self.variables(json!({
            "tool": approval.tool_name,
            "args": serde_json::from_str::<Value>(&approval.arguments_json).ok()?,
            "agent": approval.agent,
            "subagent_path": approval.subagent_path,
        })))?;
        let approved = verdict == true || verdict == "approve";
        let decision = Decision { approved, decided_by: "retinue:rule".to_owned(), ..Decision::default() };
        (approved || verdict == "reject").then_some(decision)
    }

    pub(super) fn take_decision(&mut self, settled: ApprovalSettled) {
        if self.pending_approval(&settled.call_id) == Some(&settled.approval_id) {
            self.record(Kind::ApprovalSettled(settled));
        }
    }

    /// The result that a decision gives a call without running it.
    pub(super) fn result_of_decision(&self, id: &str, call: &Call) -> Result<Option<CallResult>, Refusal> {
        let Phase::Decided(asked, decision) = &call.phase else { return Ok(None) };
        if !decision.approved {
            return Err(rejection(asked.kind(), decision).into());
        }
        let content = match asked.kind() {
            ApprovalKind::Question => Some(json!({ "answer": decision.result }).to_string()),
            _ => decision.result.clone(),
        };
        Ok(content.map(|content| results::success(id, &call.name, content)))
    }

    pub(super) fn withdraw_approval(&mut self, call_id: &str) {
        self.draft.withdrawals.extend(self.pending_approval(call_id).cloned());
    }

    fn pending_approval(&self, call_id: &str) -> Option<&String> {
        match &self.log.call(call_id)?.phase {
            Phase::Asked(asked) => Some(&asked.approval_id),
            _ => None,
        }
    }
}

fn about(checked: &Checked<'_>, kind: ApprovalKind) -> Approval {
    Approval {
        kind: kind.into(),
        tool_call_id: checked.id.to_owned(),
        tool_name: checked.call.name.clone(),
        arguments_json: checked.arguments.to_string(),
        ..Approval::default()
    }
}

pub(super) fn rejection(kind: ApprovalKind, decision: &Decision) -> retinue_proto::Failure {
    let what = match kind {
        ApprovalKind::Question => "The question was not answered.",
        ApprovalKind::OutcomeUnknown => "The call was interrupted and may have taken effect. It was not repeated.",
        _ => "The call was rejected and did not run.",
    };
    let note = if decision.note.is_empty() { String::new() } else { format!(" Note: {}", decision.note) };
    Code::ToolRejected.because(format!("{what}{note}"))
}
