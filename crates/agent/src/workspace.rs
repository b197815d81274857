//! The loop's part in the workspace: the order of a step's calls, and what is put there unasked.

use std::{collections::BTreeMap, task::Poll};

use retinue_config::{Action, LocalAgent, Tool, builtin_tools};
use retinue_model::{Answer, CallId, WorkspacePath};

use crate::{
    ConsultRequest, Keepsake, WorkspaceAccess,
    consult::{Key, consult},
    context::Context,
    conversation::Phase,
    steps,
    team::Member,
};

/// Models write a file and use it in one step. So a call waits for the earlier ones of its step
/// that change the workspace, and one that changes it also for those that read it.
#[derive(Default)]
pub(crate) struct Order {
    /// The most that an unfinished call so far does.
    earlier: WorkspaceAccess,
}

impl Order {
    pub fn allows(&self, member: &Member, tool_name: &str) -> bool {
        let action = member.own_tool(tool_name).map(|tool| &tool.action);
        let delegates =
            tool_name == builtin_tools::TASK || matches!(action, Some(Action::Delegate(_)));
        match (self.earlier, access_by_name(member, tool_name)) {
            (WorkspaceAccess::None, _) => true,
            (WorkspaceAccess::Read, own) => own != WorkspaceAccess::Change,
            (WorkspaceAccess::Change, own) => own == WorkspaceAccess::None && !delegates,
        }
    }

    pub fn note_unfinished(&mut self, member: &Member, tool_name: &str) {
        self.earlier = self.earlier.max(access_by_name(member, tool_name));
    }
}

fn access_by_name(member: &Member, tool_name: &str) -> WorkspaceAccess {
    match (member.own_tool(tool_name), member.agent.local()) {
        (Some(tool), Some(agent)) => access(tool, agent),
        _ => WorkspaceAccess::None,
    }
}

pub(crate) fn access(tool: &Tool, agent: &LocalAgent) -> WorkspaceAccess {
    if !tool.uses_workspace(agent) {
        WorkspaceAccess::None
    } else if tool.read_only {
        WorkspaceAccess::Read
    } else {
        WorkspaceAccess::Change
    }
}

fn is_available(cx: &Context) -> bool {
    cx.agent().is_some_and(|agent| agent.workspace)
}

/// Ready once the files of the conversation are in the workspace, as far as there is room.
pub(crate) fn keep_attachments(cx: &mut Context) -> Poll<()> {
    if !is_available(cx) {
        return Poll::Ready(());
    }
    let log = cx.log();
    let mut due = Vec::new();
    for file in log.view.files_from(0).filter(|file| file.path.is_none()) {
        let path = file.place_in_workspace();
        if let Some(key) = log.workspace.key_to_attach(&path) {
            due.push((
                key,
                ConsultRequest::Keep(path, Keepsake::File(file.clone())),
            ));
        }
    }
    let mut progress = Poll::Ready(());
    for (key, request) in due {
        if consult(cx, Key::of_turn(key), |_| request).is_pending() {
            progress = Poll::Pending;
        }
    }
    progress
}

/// Ready once the open step's results that must be cut are whole in the workspace.
pub(crate) fn keep_long_results(cx: &mut Context, member: &Member) -> Poll<()> {
    if !is_available(cx) {
        return Poll::Ready(());
    }
    let mut progress = Poll::Ready(());
    for id in steps::cuts(cx).keys() {
        let tool = cx
            .log()
            .call(id)
            .and_then(|call| member.own_tool(&call.name));
        if tool.is_some_and(|tool| matches!(tool.action, Action::Workspace(_))) {
            continue;
        }
        let text = |cx: &Context| match cx.log().phase(id) {
            Some(Phase::Ended(result)) => result.content.text().to_owned(),
            _ => String::new(),
        };
        if keep_text(cx, id, id, text).is_pending() {
            progress = Poll::Pending;
        }
    }
    progress
}

/// Keeps the result of the call `of` for the open call `by`. `None` if the agent has no workspace,
/// or that is full.
pub(crate) fn keep_text(
    cx: &mut Context,
    by: &CallId,
    of: &CallId,
    text: impl FnOnce(&Context) -> String,
) -> Poll<Option<WorkspacePath>> {
    if !is_available(cx) {
        return Poll::Ready(None);
    }
    let path = WorkspacePath::of_result(of);
    let request = |cx: &Context| ConsultRequest::Keep(path.clone(), Keepsake::Text(text(cx)));
    consult(cx, key(by, of), request).map(|answer| (answer == Answer::Proceed).then_some(path))
}

/// Where those of these calls' results are that [`keep_long_results`] has kept.
pub(crate) fn kept_results<'a>(
    cx: &Context,
    calls: impl Iterator<Item = &'a CallId>,
) -> BTreeMap<CallId, WorkspacePath> {
    let is_kept = |id: &&CallId| {
        let ruling = cx.log().turn.rulings.get(key(id, id).as_str());
        ruling.is_some_and(|ruling| ruling.answer == Answer::Proceed)
    };
    calls
        .filter(is_kept)
        .map(|id| (id.clone(), WorkspacePath::of_result(id)))
        .collect()
}

fn key(by: &CallId, of: &CallId) -> Key {
    Key::of_call(by, "kept").part(of)
}
