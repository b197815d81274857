//! Which of an agent's tools its model is shown.
//!
//! One that could only be refused, or lead round in circles, is left out. A call to it is still
//! checked like any other.

use std::sync::Arc;

use retinue_config::{Action, Mode, builtin_tools::ASK_QUESTION};

use crate::{
    Offered,
    context::Context,
    handoffs, permissions,
    team::{Member, ToolKind},
};

pub(crate) fn to_model<'a>(
    cx: &'a Context,
    member: &'a Member,
) -> impl Iterator<Item = &'a Arc<Offered>> {
    let tools = member.tools.values();
    tools.filter(|tool| tool.is_available(&cx.scope) && is_of_use(cx, tool))
}

fn is_of_use(cx: &Context, tool: &Offered) -> bool {
    let can_work = match &tool.kind {
        ToolKind::Transfer(handoff) => handoffs::is_worth_offering(cx, &handoff.agent),
        ToolKind::Own(tool) => match &tool.action {
            Action::Delegate(delegate) => cx.scope.spec.depth() < delegate.max_depth,
            _ => true,
        },
        ToolKind::Builtin(_) => {
            tool.name != ASK_QUESTION || !cx.policies().are_in_mode(Mode::DontAsk)
        }
    };
    can_work && !permissions::is_always_denied(cx, tool)
}
