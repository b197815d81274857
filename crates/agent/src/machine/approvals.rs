//! Calls that wait for a person: gated tools, questions, the caller's tools and unknown outcomes.

use retinue_config::{Gate, Mode, Stage, Tool};
use retinue_proto::{
    Code,
    api::{Approval, ApprovalKind, Decision, Question},
    ids,
    mesh::{ApprovalAsked, ApprovalSettled, Ask, CallResult, Withholding, entry::Kind},
    time::{self, Millis},
};
use serde_json::{Value, json};

use super::{
    Halt, Machine,
    calls::{Checked, Progress},
    guardrails::Subject,
    policy::Topic,
};
use crate::{
    Offered,
    conversation::{BY_RULE, Call, Phase},
    results,
};

impl Machine {
    /// Lets a call on once it needs no approval, or has the one that it needs. `ruled` says that a
    /// rule asks for one.
    pub(super) fn pass_approval(
        &mut self,
        checked: &Checked<'_>,
        offered: &Offered,
        ruled: bool,
    ) -> Result<(), Halt> {
        let tool = offered.definition();
        let kind = match (
            &checked.call.phase,
            tool.map_or(&Gate::Never, |tool| &tool.gate),
        ) {
            (Phase::Sent, _) => Some(ApprovalKind::OutcomeUnknown),
            (Phase::Decided(asked, decision), _) => {
                let seen = decision.arguments_json.is_some()
                    || asked.arguments_json == self.arguments_for_reviewer(checked, offered)?;
                (!seen || asked.fingerprint != fingerprint(offered)).then(|| asked.kind())
            }
            _ if ruled => Some(ApprovalKind::Tool),
            (_, Gate::Never) => None,
            (_, Gate::Always) => Some(ApprovalKind::Tool),
            (_, Gate::Once) => (self.log.approved.get(&offered.name)
                != Some(&fingerprint(offered)))
            .then_some(ApprovalKind::Tool),
            (_, Gate::When(condition)) => {
                let variables = json!({ "tool": offered.name, "args": checked.arguments.value });
                (self.evaluate(checked.topic("needs_approval"), condition, variables)? != false)
                    .then_some(ApprovalKind::Tool)
            }
        };
        kind.map_or(Ok(()), |kind| {
            self.ask_about_tool(checked, offered, kind).map(drop)
        })
    }

    pub(super) fn ask_about_tool(
        &mut self,
        checked: &Checked<'_>,
        offered: &Offered,
        kind: ApprovalKind,
    ) -> Progress {
        let mut approval = about(checked, kind);
        approval.arguments_json = self.arguments_for_reviewer(checked, offered)?;
        if kind != ApprovalKind::Caller {
            approval.input_schema_json = offered.input.json().to_string();
        }
        // Once a reviewer has approved the call, its result is for the client to supply.
        let was_approved = matches!(&checked.call.phase, Phase::Decided(asked, _) if asked.kind() == ApprovalKind::Tool);
        if let Some(tool) = offered.definition() {
            approval.expires_at = tool
                .approval_expiry
                .map(|wait| time::timestamp(self.now + wait.as_millis() as Millis));
            approval.roles.clone_from(&tool.approval_roles);
            approval.open_to_requester = kind == ApprovalKind::Caller && was_approved;
            approval.excludes_requester = kind != ApprovalKind::Caller && !tool.self_approval;
        }
        let (fingerprint, arguments_json) = (fingerprint(offered), approval.arguments_json.clone());
        self.ask(
            approval,
            ApprovalAsked {
                fingerprint,
                arguments_json,
                ..ApprovalAsked::default()
            },
        )?;
        Err(Halt::Wait)
    }

    /// `tool` is `None` if it is no longer defined.
    pub(super) fn ask_about_lost_call(&mut self, id: &str, tool: Option<&Tool>) -> Progress {
        let Call {
            name: tool_name,
            arguments: arguments_json,
            ..
        } = self.log.call(id).cloned().unwrap_or_default();
        let approval = Approval {
            kind: ApprovalKind::OutcomeUnknown.into(),
            tool_call_id: id.to_owned(),
            tool_name,
            arguments_json,
            roles: tool.map_or(Vec::new(), |tool| tool.approval_roles.clone()),
            excludes_requester: tool.is_some_and(|tool| !tool.self_approval),
            ..Approval::default()
        };
        self.ask(approval, ApprovalAsked::default())?;
        Err(Halt::Wait)
    }

    pub(super) fn ask_question(&mut self, checked: &Checked<'_>) -> Progress {
        let options = checked.arguments.value["options"]
            .as_array()
            .into_iter()
            .flatten();
        let options: Vec<_> = options
            .filter_map(Value::as_str)
            .map(str::to_owned)
            .collect();
        let question = Question {
            text: checked.text("question").unwrap_or_default().to_owned(),
            allow_free_text: options.is_empty()
                || checked.arguments.value["allowFreeText"] != false,
            options,
        };
        self.ask(
            Approval {
                question: Some(question),
                ..about(checked, ApprovalKind::Question)
            },
            ApprovalAsked::default(),
        )?;
        Err(Halt::Wait)
    }

    /// Raises an approval. Its `subagent_path` need only hold what lies beyond this task.
    pub(super) fn ask(&mut self, mut approval: Approval, asked: ApprovalAsked) -> Result<(), Halt> {
        approval.id = ids::approval(&self.run.id, self.task, self.log.turn.approvals + 1);
        approval.agent.clone_from(&self.log.turn.agent);
        approval.subagent_path.splice(
            0..0,
            self.brief.subagent.iter().flat_map(|place| place.path()),
        );
        approval.decision = self
            .decide_by_rule(&approval)?
            .or_else(|| self.decide_by_mode());
        let (call_id, approval_id) = (approval.tool_call_id.clone(), approval.id.clone());
        let call_path = self.call_path(self.log.call(&call_id).map_or(0, |call| call.number));
        self.record_now(Kind::ApprovalAsked(ApprovalAsked {
            call_id,
            approval_id,
            kind: approval.kind,
            ..asked
        }));
        // A decision for a remote goes there, and no model here reads it.
        let withholding = self.log.turn.remote.is_none().then(|| Withholding {
            words: self.guards(Stage::Input),
            edit: self.guards(Stage::Input)
                || self.is_guarded(&approval.tool_name, &approval.arguments_json),
        });
        self.draft.asks.push(Ask {
            approval: Some(approval),
            call_path,
            withholding,
        });
        Ok(())
    }

    fn decide_by_rule(&mut self, approval: &Approval) -> Result<Option<Decision>, Halt> {
        let may_decide = approval.kind() == ApprovalKind::Tool && !approval.needs_a_person();
        let Some(rule) = self
            .team
            .local(&self.run.agent)
            .and_then(|lead| lead.approve.clone())
            .filter(|_| may_decide)
        else {
            return Ok(None);
        };
        let variables = json!({
            "tool": approval.tool_name,
            "args": serde_json::from_str::<Value>(&approval.arguments_json).unwrap_or_default(),
            "agent": approval.agent,
            "subagent_path": approval.subagent_path,
        });
        // A call is asked about again only after a decision, and then its arguments or its tool may
        // have changed.
        let asked_before = self
            .log
            .call(&approval.tool_call_id)
            .map_or(0, |call| call.approvals);
        let verdict = self.evaluate(
            Topic::of_call(&approval.tool_call_id, &format!("approve.{asked_before}")),
            &rule,
            variables,
        )?;
        let approved = verdict == true || verdict == "approve";
        let decision = Decision {
            approved,
            decided_by: BY_RULE.to_owned(),
            ..Decision::default()
        };
        Ok((approved || verdict == "reject").then_some(decision))
    }

    fn decide_by_mode(&self) -> Option<Decision> {
        let (note, decided_by) = (
            "Nobody can be asked in this run (dont-ask mode).".to_owned(),
            "retinue:mode".to_owned(),
        );
        self.is_in_mode(Mode::DontAsk).then(|| Decision {
            note,
            decided_by,
            ..Decision::default()
        })
    }

    /// `unscreened` is the whole decision, if some of it is withheld from `settled`.
    pub(super) fn take_decision(
        &mut self,
        settled: ApprovalSettled,
        unscreened: Option<Box<Decision>>,
    ) {
        if self.pending_approval(&settled.call_id) != Some(&settled.approval_id) {
            return;
        }
        if let Some(mut decision) = unscreened {
            let logged_edit = settled
                .decision
                .as_ref()
                .and_then(|logged| logged.arguments_json.as_deref());
            if let Some(edit) = decision
                .arguments_json
                .take()
                .filter(|_| logged_edit == Some(""))
            {
                self.unscreened.hold_arguments(&settled.call_id, edit);
            }
            self.unscreened.hold_decision(&settled.call_id, *decision);
        }
        self.record(Kind::ApprovalSettled(settled));
    }

    /// The result that a decision gives a call without running it.
    pub(super) fn result_of_decision(
        &mut self,
        id: &str,
        call: &Call,
    ) -> Result<Option<CallResult>, Halt> {
        let Phase::Decided(asked, logged) = &call.phase else {
            return Ok(None);
        };
        let whole = self.unscreened.decision(id).filter(|_| logged.withheld);
        let mut decision = whole.unwrap_or(logged).clone();
        let words = |text: &str| {
            Subject::new(
                Stage::Input,
                Topic::of_call(id, "decision").part(call.approvals),
                text,
            )
        };
        if !decision.approved {
            let is_by_a_person = !decision.decided_by.starts_with("retinue:");
            if is_by_a_person && !decision.note.is_empty() {
                decision.note = self.screen_words(words(&decision.note).of_any_length())?;
            }
            return Err(rejection(asked.kind(), &decision).into());
        }
        let content = match (asked.kind(), decision.result) {
            (_, None) => return Ok(None),
            (ApprovalKind::Question, Some(answer)) => {
                json!({ "answer": self.screen_words(words(&answer))? }).to_string()
            }
            (_, Some(result)) => self.screen_words(words(&result).of_any_length())?,
        };
        Ok(Some(results::success(id, &call.name, content)))
    }

    pub(super) fn withdraw_approval(&mut self, call_id: &str) {
        self.draft
            .withdrawals
            .extend(self.pending_approval(call_id).cloned());
    }

    fn pending_approval(&self, call_id: &str) -> Option<&String> {
        match &self.log.call(call_id)?.phase {
            Phase::Asked(asked) => Some(&asked.approval_id),
            _ => None,
        }
    }
}

fn fingerprint(offered: &Offered) -> String {
    offered
        .definition()
        .map(|tool| tool.fingerprint.clone())
        .unwrap_or_default()
}

fn about(checked: &Checked<'_>, kind: ApprovalKind) -> Approval {
    Approval {
        kind: kind.into(),
        tool_call_id: checked.id.to_owned(),
        tool_name: checked.call.name.clone(),
        arguments_json: checked.arguments.json.clone(),
        ..Approval::default()
    }
}

pub(super) fn rejection(kind: ApprovalKind, decision: &Decision) -> retinue_proto::Failure {
    let what = match kind {
        ApprovalKind::Question => "The question was not answered.",
        ApprovalKind::OutcomeUnknown => {
            "The call was interrupted and may have taken effect. It was not repeated."
        }
        _ => "The call was rejected and did not run.",
    };
    let note = if decision.note.is_empty() {
        String::new()
    } else {
        format!(" Note: {}", decision.note)
    };
    Code::ToolRejected.because(format!("{what}{note}"))
}
