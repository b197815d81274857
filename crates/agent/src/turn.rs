//! A turn from its beginning to its end, here or at a remote deployment.

pub(crate) mod ending;
pub(crate) mod local;
pub(crate) mod opening;
pub(crate) mod remote;
pub(crate) mod retry;

use std::sync::Arc;

use retinue_model::{Code, Failure};

use crate::{context::Context, team::Member};

/// The agent that has the conversation.
fn current_member(cx: &Context) -> Result<Arc<Member>, Failure> {
    let find = |name: &str| {
        cx.scope.team.member(name).ok_or_else(|| {
            Code::AgentNotFound.because(format!("agent `{name}` is not defined in this process"))
        })
    };
    // Going on without the definition of an agent above would be going on without its policy.
    for name in cx.policies().agent_names() {
        find(name)?;
    }
    find(cx.agent_name()).cloned()
}

fn changed_placement(member: &Member) -> Failure {
    let name = &member.agent.name;
    Code::AgentDrift.because(format!(
        "`{name}` changed between local and remote during its turn"
    ))
}
