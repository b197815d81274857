//! A task that another deployment runs: one request, and one more after each pause there.

use std::sync::Arc;

use retinue_config::{Agent, Stage, TASK_TOOLS};
use retinue_proto::{
    Code,
    api::{Approval, ApprovalKind, FinishReason},
    ids,
    mesh::{ApprovalAsked, CallSent, Conclusion, Reply, entry::Kind},
};
use serde_json::json;

use super::{Halt, Machine, approvals::rejection, ending::because};
use crate::{
    Effect, RemoteAsk, RemoteCall, RemoteEnd, RemoteReply, RemoteRequest, conversation::Phase,
    results, team::Member,
};

/// With an `approve` rule, a remote that pauses for ever would otherwise be answered for ever.
const MAX_PAUSES: u32 = 200;

impl Machine {
    pub(super) fn advance_remote(&mut self, member: &Member) -> Result<(), Halt> {
        let (Some((call, request)), Some(_)) =
            (self.log.turn.remote.clone(), member.agent.remote())
        else {
            let cause = format!(
                "`{}` changed between local and remote during its turn",
                member.agent.name
            );
            return Err(Code::AgentDrift.because(cause).into());
        };
        if let Some(reason) = self
            .log
            .turn
            .remote_answer
            .as_ref()
            .map(Reply::finish_reason)
        {
            self.screen_output()?;
            return Err(Halt::End(because(reason)));
        }
        match call.phase {
            Phase::Asked(_) => {}
            _ if self.calls_in_flight.contains(&self.starting_call()) => {}
            _ if call.phase == Phase::Sent || self.remote_ask.is_some() => {
                let (approval, asked) = self
                    .remote_ask
                    .clone()
                    .map_or_else(|| self.whether_to_resend(), |ask| self.on_behalf(ask));
                self.ask(approval, asked)?;
                self.remote_ask = None;
            }
            Phase::Decided(asked, decision) if asked.remote_id.is_empty() && !decision.approved => {
                self.fail(
                    Code::RemoteRequestFailed.because(rejection(asked.kind(), &decision).message),
                );
            }
            Phase::Decided(asked, decision)
                if asked.remote_id.is_empty() && decision.result.is_some() =>
            {
                self.accept_remote_answer(decision.result.unwrap_or_default());
            }
            _ if self.draining => {}
            _ => {
                if !matches!(request, RemoteRequest::Follow { .. }) {
                    self.record_now(Kind::CallSent(CallSent {
                        call_id: self.starting_call(),
                    }));
                }
                self.call_remote(member.agent.clone(), request);
            }
        }
        if self.log.turn.conclusion.is_some() || self.log.turn.remote_answer.is_some() {
            Ok(())
        } else {
            Err(Halt::Wait)
        }
    }

    fn call_remote(&mut self, agent: Arc<Agent>, request: RemoteRequest) {
        let pause = if let RemoteRequest::Decision { remote_id, .. } = &request {
            remote_id
        } else {
            ""
        };
        let id = format!(
            "{}_{:x}",
            self.starting_call(),
            ids::digest(0, [self.run.id.as_str(), pause])
        );
        let (session, attached) = (self.brief.conversation.clone(), self.log.attached.clone());
        self.effects.push(Effect::CallRemote(RemoteCall {
            agent,
            session,
            attached,
            id,
            request,
        }));
        self.calls_in_flight.insert(self.starting_call());
    }

    /// Like a model call, a wait for a remote is dropped when the process leaves, since the next
    /// can take it up.
    pub(super) fn stop_following(&mut self) {
        if matches!(
            self.log.turn.remote,
            Some((_, RemoteRequest::Follow { .. }))
        ) && self.log.turn.conclusion.is_none()
        {
            self.calls_in_flight.remove(&self.starting_call());
        }
    }

    pub(super) fn take_remote_reply(
        &mut self,
        RemoteReply {
            end,
            usage,
            attached,
        }: RemoteReply,
    ) {
        if !self.calls_in_flight.remove(&self.starting_call()) || self.log.turn.conclusion.is_some()
        {
            return;
        }
        attached
            .into_iter()
            .for_each(|attached| self.record_now(Kind::RemoteAttached(attached)));
        let model = format!("remote/{}", self.log.turn.agent);
        let mut reply = Reply {
            model,
            usage: usage.map(|so_far| so_far.since(&self.log.turn.usage)),
            ..Reply::default()
        };
        let pause = match end {
            Ok(RemoteEnd::Answered {
                text,
                reason,
                object_json,
            }) => {
                (reply.text, reply.finish_reason) = (text, reason.into());
                self.charge(&mut reply);
                return self.end_with_answer(reply, object_json);
            }
            Ok(RemoteEnd::Accepted) => return,
            Ok(RemoteEnd::Paused(_)) if self.log.turn.approvals >= MAX_PAUSES => {
                Err(Code::RemoteRequestFailed.because(format!(
                    "the remote run paused more than {MAX_PAUSES} times"
                )))
            }
            Ok(RemoteEnd::Paused(ask)) => Ok(ask),
            Err(failure) => Err(failure),
        };
        if reply.usage.is_some() {
            self.charge(&mut reply);
            self.record_now(Kind::Replied(reply));
        }
        match pause {
            Ok(ask) => self.remote_ask = Some(ask),
            Err(failure) => self.fail(failure),
        }
    }

    /// Takes an answer that came some other way: from a reviewer, or from a process that had lost
    /// the task.
    pub(super) fn accept_remote_answer(&mut self, text: String) {
        self.end_with_answer(
            Reply {
                text,
                finish_reason: FinishReason::Stop.into(),
                ..Reply::default()
            },
            None,
        );
    }

    /// Under an output guardrail the turn ends only once the text has passed, and the text is all
    /// that is kept.
    fn end_with_answer(&mut self, mut reply: Reply, object_json: Option<String>) {
        if self.guards(Stage::Output) {
            let text = std::mem::take(&mut reply.text);
            self.unscreened
                .hold_reply_text(Some(object_json.unwrap_or(text)));
            self.record_now(Kind::Replied(Reply {
                withheld: true,
                ..reply
            }));
        } else {
            let reason = reply.finish_reason();
            self.record_now(Kind::Replied(reply));
            self.conclude(Conclusion {
                object_json,
                ..because(reason)
            });
        }
    }

    /// A remote that is paused, or has a task of its own, holds no request to abort. So it is told.
    /// Returns whether that is under way.
    pub(super) fn release_remote(&mut self) -> bool {
        let (Some((call, _)), Some(conclusion)) =
            (&self.log.turn.remote, &self.log.turn.conclusion)
        else {
            return false;
        };
        let remote_id = match &call.phase {
            _ if conclusion.finish_reason().answered() => return false,
            _ if !self.log.attached.task_id.is_empty() => self.log.attached.task_id.clone(),
            Phase::Asked(asked) | Phase::Decided(asked, _) => asked.remote_id.clone(),
            _ => return false,
        };
        let agent = self
            .team
            .member(&self.log.turn.agent)
            .filter(|_| !remote_id.is_empty() && !self.draining);
        if let Some(agent) = agent
            .map(|member| member.agent.clone())
            .filter(|_| self.cancels_sent.insert(remote_id.clone()))
        {
            self.call_remote(agent, RemoteRequest::Abandon { remote_id });
        }
        !self.calls_in_flight.is_empty()
    }

    fn on_behalf(&self, ask: RemoteAsk) -> (Approval, ApprovalAsked) {
        let approval = Approval {
            kind: ask.kind.into(),
            tool_call_id: self.starting_call(),
            tool_name: results::label(&ask.tool_name),
            arguments_json: ask.arguments_json,
            question: ask.question,
            subagent_path: ask.subagent_path,
            roles: ask.roles,
            ..Approval::default()
        };
        (
            approval,
            ApprovalAsked {
                remote_id: ask.remote_id,
                ..ApprovalAsked::default()
            },
        )
    }

    /// The request may have reached the remote, which may have acted on it.
    fn whether_to_resend(&self) -> (Approval, ApprovalAsked) {
        let approval = Approval {
            kind: ApprovalKind::OutcomeUnknown.into(),
            tool_call_id: self.starting_call(),
            tool_name: TASK_TOOLS[0].to_owned(),
            arguments_json: json!({ "agent": self.log.turn.agent, "prompt": self.log.turn.input })
                .to_string(),
            ..Approval::default()
        };
        (approval, ApprovalAsked::default())
    }

    fn starting_call(&self) -> String {
        self.started_by().unwrap_or_default().to_owned()
    }
}
