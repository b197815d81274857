//! A task that another deployment runs: one request, and one more after each pause there.

use retinue_config::TASK_TOOLS;
use retinue_proto::{
    Code,
    api::{Approval, ApprovalKind, FinishReason},
    mesh::{ApprovalAsked, CallSent, Conclusion, Reply, entry::Kind},
};
use serde_json::json;

use super::{Machine, approvals::rejection, ending::because};
use crate::{Effect, RemoteAsk, RemoteCall, RemoteEnd, RemoteReply, conversation::Phase, results, team::Member};

impl Machine {
    /// Returns whether the turn has concluded.
    pub(super) fn advance_remote(&mut self, member: &Member) -> bool {
        let (Some((call, request)), Some(_)) = (self.log.turn.remote.clone(), member.agent.remote()) else {
            let cause = format!("`{}` changed between local and remote during its turn", member.agent.name);
            self.fail(Code::AgentDrift.because(cause));
            return true;
        };
        match call.phase {
            Phase::Asked(_) => {}
            Phase::Sent if self.calls_in_flight.is_empty() => self.ask_whether_to_resend(),
            Phase::Sent => {}
            Phase::Decided(asked, decision) if asked.remote_id.is_empty() && !decision.approved => {
                self.fail(Code::RemoteRequestFailed.because(rejection(asked.kind(), &decision).message));
            }
            Phase::Decided(asked, decision) if asked.remote_id.is_empty() && decision.result.is_some() => {
                self.record(Kind::Replied(Reply { text: decision.result.unwrap_or_default(), ..Reply::default() }));
                self.conclude(because(FinishReason::Stop));
            }
            _ if self.draining => {}
            _ => {
                self.record_now(Kind::CallSent(CallSent { call_id: self.starting_call() }));
                self.calls_in_flight.insert(self.starting_call());
                let session = self.brief.conversation.clone();
                self.effects.push(Effect::CallRemote(RemoteCall { agent: member.agent.clone(), session, request }));
            }
        }
        self.log.turn.conclusion.is_some()
    }

    pub(super) fn take_remote_reply(&mut self, RemoteReply { end, usage }: RemoteReply) {
        if !self.calls_in_flight.remove(&self.starting_call()) {
            return;
        }
        let (text, conclusion) = match end {
            Ok(RemoteEnd::Paused(ask)) => return self.ask_for_remote(ask),
            Ok(RemoteEnd::Answered { reason, text, object_json }) => {
                (text, Conclusion { object_json, ..because(reason) })
            }
            Err(failure) if usage.is_none() => return self.fail(failure),
            Err(failure) => (String::new(), super::ending::failed(failure)),
        };
        // A remote reports its run's usage so far, so only its last word counts.
        let mut reply = Reply { model: format!("remote/{}", self.log.turn.agent), text, usage, ..Reply::default() };
        self.charge(&mut reply);
        self.record(Kind::Replied(reply));
        self.conclude(conclusion);
    }

    fn ask_for_remote(&mut self, ask: RemoteAsk) {
        let approval = Approval {
            kind: ask.kind.into(),
            tool_call_id: self.starting_call(),
            tool_name: results::label(&ask.tool_name),
            arguments_json: ask.arguments_json,
            question: ask.question,
            subagent_path: ask.subagent_path,
            ..Approval::default()
        };
        self.ask(approval, ApprovalAsked { remote_id: ask.remote_id, ..ApprovalAsked::default() });
    }

    /// The request may have reached the remote, which may have acted on it.
    fn ask_whether_to_resend(&mut self) {
        let approval = Approval {
            kind: ApprovalKind::OutcomeUnknown.into(),
            tool_call_id: self.starting_call(),
            tool_name: TASK_TOOLS[0].to_owned(),
            arguments_json: json!({ "agent": self.log.turn.agent, "prompt": self.log.turn.input }).to_string(),
            ..Approval::default()
        };
        self.ask(approval, ApprovalAsked::default());
    }

    fn starting_call(&self) -> String {
        self.started_by().unwrap_or_default().to_owned()
    }
}
