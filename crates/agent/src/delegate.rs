//! Delegate tools: a sub-agent behind a tool of its own name and schema.

use retinue_config::Delegate;
use retinue_model::{CallResult, Code, Opening, Prefix, TaskId};

use crate::{
    arguments::{CheckedCall, is_plain_prompt},
    context::Context,
    files,
    progress::{Progress, halt},
    tasks::{self, NewTask, Tasks},
};

pub(crate) fn call(
    cx: &mut Context,
    tasks: &mut Tasks,
    checked: &CheckedCall<'_>,
    delegate: &Delegate,
) -> Progress<CallResult> {
    let depth = cx.scope.spec.depth();
    if depth >= delegate.max_depth {
        return halt(Code::SubagentDepthExceeded.because(format!(
            "Delegation is already {depth} levels deep (max_depth). Do this yourself."
        )));
    }
    let message = match is_plain_prompt(&checked.arguments.value) {
        true => tasks::prompt_of(checked)?,
        false => &checked.arguments.json,
    };
    // The commit that creates the child is the next record, and the child's history includes it.
    let base = delegate.full_history.then(|| Prefix {
        conversation: cx.scope.spec.conversation.clone(),
        length: cx.outbox.length() + 1,
    });
    let new = NewTask {
        agent: delegate.agent.clone(),
        task_id: TaskId::of_delegate(&checked.call.id),
        description: checked.call.name.clone(),
        in_background: false,
        max_steps: delegate.max_steps,
        opening: Opening {
            base,
            ..Opening::with(files::prompt_with_files(cx, message))
        },
        resumes: None,
        supplied: None,
    };
    tasks.start(cx, checked, new)
}
