//! A turn that another deployment runs: one request, and one more after each pause there.

use std::{
    mem,
    sync::Arc,
    task::{Poll, ready},
};

use retinue_config::{Agent, Stage, builtin_tools};
use retinue_model::{
    ApprovalKind, CallId, CallResult, Code, Conclusion, EntryKind, FinishReason, Reply,
};
use retinue_proto::ids;
use serde_json::json;

use crate::{
    RemoteAsk, RemoteCall, RemoteEnd, RemoteReply, RemoteRequest,
    approvals::{self, NewApproval},
    context::Context,
    conversation::Phase,
    progress::{Progress, done, halt},
    results, screening,
    spending::charge,
};

/// With an `approve` rule, a remote that pauses for ever would otherwise be answered for ever.
const MAX_PAUSES: u32 = 200;

#[derive(Debug)]
pub(crate) struct RemoteTurn {
    /// The parent's call that started it. Its approvals are raised under this id.
    call_id: CallId,
    /// What the remote has paused for, until it is raised here.
    pause: Option<RemoteAsk>,
}

impl RemoteTurn {
    pub fn new(call_id: CallId) -> Self {
        Self {
            call_id,
            pause: None,
        }
    }

    /// Ready when there is more to do at once.
    pub fn advance(&mut self, cx: &mut Context) -> Progress<()> {
        let member = super::current_member(cx)?;
        let (Some(exchange), Some(_)) = (cx.log().turn.remote.clone(), member.agent.remote())
        else {
            return halt(super::changed_placement(&member));
        };
        if let Some(answer) = exchange.withheld_answer {
            ready!(screening::output::screen_reply(cx))?;
            return halt(Conclusion::because(answer.finish_reason));
        }
        if cx.outbox.has_request() || matches!(exchange.phase, Phase::Asked(_)) {
            return Poll::Pending;
        }
        if let Some(pause) = self.pause.clone() {
            match self.on_behalf_of_remote(cx, pause).raise(cx) {
                Poll::Ready(()) => self.pause = None,
                Poll::Pending => cx.outbox.keep_claim(),
            }
            return Poll::Pending;
        }
        match exchange.phase {
            Phase::Sent => return self.whether_to_resend(cx).raise_and_wait(cx),
            Phase::Decided(asked, decision) if asked.remote_id.is_none() => {
                if !decision.approved {
                    let cause = approvals::rejection(asked.kind, &decision).message;
                    return halt(Code::RemoteRequestFailed.because(cause));
                }
                if let Some(text) = decision.result {
                    return take_supplied_answer(cx, text).map_or(done(()), halt);
                }
            }
            _ => {}
        }
        if !cx.outbox.is_draining() {
            if !matches!(exchange.request, RemoteRequest::Follow { .. }) {
                cx.record_now(EntryKind::CallSent(self.call_id.clone()));
            }
            send(cx, &self.call_id, member.agent.clone(), exchange.request);
        }
        Poll::Pending
    }

    /// Returns how the turn ends, if it does now.
    pub fn take_reply(&mut self, cx: &mut Context, news: RemoteReply) -> Option<Conclusion> {
        if !cx.outbox.finish_remote_request() {
            return None;
        }
        if let Some(handle) = news.handle {
            cx.record_now(EntryKind::RemoteAttached(handle));
        }
        let mut reply = Reply {
            model: format!("remote/{}", cx.agent_name()),
            usage: news.usage.map(|so_far| so_far.since(&cx.log().turn.usage)),
            ..Reply::default()
        };
        let failure = match news.end {
            Ok(RemoteEnd::Accepted) => return None,
            Ok(RemoteEnd::Answered {
                text,
                reason,
                object_json,
                files,
            }) => {
                reply.files = files;
                reply.text = text;
                reply.finish_reason = reason;
                charge(cx, &mut reply);
                return take_answer(cx, reply, object_json);
            }
            Ok(RemoteEnd::Paused(_)) if cx.log().approvals.raised_in_turn() >= MAX_PAUSES => {
                let cause = format!("the remote run paused more than {MAX_PAUSES} times");
                Some(Code::RemoteRequestFailed.because(cause))
            }
            Ok(RemoteEnd::Paused(pause)) => {
                self.pause = Some(pause);
                None
            }
            Err(failure) => Some(failure),
        };
        if reply.usage.is_some() {
            charge(cx, &mut reply);
            cx.record_now(EntryKind::Replied(reply));
        }
        failure.map(Conclusion::failed)
    }

    /// The same for an answer that reached a process after it had lost this task.
    pub fn take_late_result(
        &mut self,
        cx: &mut Context,
        mut result: CallResult,
    ) -> Option<Conclusion> {
        approvals::withdraw(cx, &self.call_id);
        cx.outbox.finish_remote_request();
        take_supplied_answer(cx, result.content.take_text())
    }

    fn on_behalf_of_remote(&self, cx: &Context, pause: RemoteAsk) -> NewApproval {
        let tool_name = results::label(&pause.tool_name);
        let mut new = NewApproval::new(
            cx,
            pause.kind,
            &self.call_id,
            &tool_name,
            &pause.arguments_json,
        );
        new.request.question = pause.question;
        new.request.subagent_path.extend(pause.subagent_path);
        new.request.reviewers.roles = pause.roles;
        new.for_remote(pause.remote_id)
    }

    /// The request may have reached the remote, which may have acted on it.
    fn whether_to_resend(&self, cx: &Context) -> NewApproval {
        let arguments =
            json!({ "agent": cx.agent_name(), "prompt": cx.log().turn.input }).to_string();
        NewApproval::new(
            cx,
            ApprovalKind::OutcomeUnknown,
            &self.call_id,
            builtin_tools::TASK,
            &arguments,
        )
    }
}

/// A remote that is paused, or has a task of its own, holds no request that could be aborted. So it
/// is told that a turn has ended without its answer.
pub(super) fn abandon(cx: &mut Context) {
    let log = cx.log();
    let (Some(exchange), Some(call_id)) = (&log.turn.remote, cx.scope.spec.started_by()) else {
        return;
    };
    let of_approval = match &exchange.phase {
        Phase::Asked(asked) | Phase::Decided(asked, _) => asked.remote_id.as_ref(),
        _ => None,
    };
    let remote_id = log.remote_handle.task_id.as_ref().or(of_approval).cloned();
    if let (Some(remote_id), Some(member)) = (remote_id, cx.scope.team.member(cx.agent_name())) {
        send(
            cx,
            &call_id.clone(),
            member.agent.clone(),
            RemoteRequest::Abandon { remote_id },
        );
    }
}

fn send(cx: &mut Context, call_id: &CallId, agent: Arc<Agent>, request: RemoteRequest) {
    let pause = match &request {
        RemoteRequest::Decision { remote_id, .. } => remote_id.as_str(),
        _ => "",
    };
    let view = &cx.log().view;
    let files = match (&request, view.last_user_message()) {
        (RemoteRequest::Message(_), Some(place)) => view.files_from(place).rev().cloned().collect(),
        _ => Vec::new(),
    };
    cx.outbox.call_remote(RemoteCall {
        agent,
        files,
        conversation: cx.scope.spec.conversation.clone(),
        handle: cx.log().remote_handle.clone(),
        id: format!(
            "{call_id}_{:x}",
            ids::digest(0, [cx.scope.run.id.as_str(), pause])
        ),
        request,
    });
}

/// An answer from a reviewer, or from a process that had lost the task.
fn take_supplied_answer(cx: &mut Context, text: String) -> Option<Conclusion> {
    take_answer(
        cx,
        Reply {
            text,
            finish_reason: FinishReason::Stop,
            ..Reply::default()
        },
        None,
    )
}

/// Under an output guardrail the turn ends only once the text has passed, and only text is kept.
fn take_answer(
    cx: &mut Context,
    mut reply: Reply,
    object_json: Option<String>,
) -> Option<Conclusion> {
    if cx.policies().have_guardrail(Stage::Output) {
        let text = mem::take(&mut reply.text);
        cx.withheld
            .set_reply_text(Some(object_json.unwrap_or(text)));
        cx.record_now(EntryKind::Replied(Reply {
            withheld: true,
            ..reply
        }));
        return None;
    }
    let conclusion = Conclusion {
        object_json,
        ..Conclusion::because(reply.finish_reason)
    };
    cx.record_now(EntryKind::Replied(reply));
    Some(conclusion)
}
