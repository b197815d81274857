//! Permission rules and modes.

use std::task::ready;

use retinue_config::{Action, Hook, Mode, Permission};
use retinue_model::{Code, Failure};
use serde_json::{Value, json};

use crate::{
    Offered,
    arguments::Arguments,
    consult::{self, Key},
    context::Context,
    conversation::Call,
    progress::{Progress, done, halt},
};

/// A provider's own tools that only look things up.
const HOSTED_LOOKUPS: [&str; 3] = ["web_search", "web_fetch", "file_search"];

/// Whether a rule asks for approval. Each agent's first match counts, and of those the strictest.
/// `pass` tells a look at rewritten arguments from the first.
pub(crate) fn rules_ask(
    cx: &mut Context,
    call: &Call,
    pass: &str,
    tool: &Offered,
    arguments: &Arguments,
) -> Progress<bool> {
    let mut asks = false;
    for agent in cx.policies().agents() {
        let names = tool.aliases();
        let rules = agent
            .local()
            .into_iter()
            .flat_map(|local| local.policy.rules.iter().enumerate());
        for (index, rule) in rules.filter(|(_, rule)| rule.covers(&names)) {
            if let Some(condition) = &rule.when {
                let variables =
                    json!({ "tool": tool.name, "args": arguments.value, "agent": cx.agent_name() });
                let key = Key::of_arguments(call, pass).part(&agent.name).part(index);
                let value = ready!(consult::evaluate(cx, key, condition, variables));
                // A condition that cannot be evaluated restricts, and never permits.
                if !value.as_bool().unwrap_or(rule.action != Permission::Allow) {
                    continue;
                }
            }
            match rule.action {
                Permission::Allow => {}
                Permission::Ask => asks = true,
                Permission::Deny => {
                    return halt(Code::ToolDenied.because("A permission rule denies this call."));
                }
            }
            break;
        }
    }
    done(asks)
}

/// Whether the rules deny a call whatever its arguments are. A hook may answer it before they do.
pub(crate) fn is_always_denied(cx: &Context, tool: &Offered) -> bool {
    if cx.policies().have_hook(Hook::BeforeTool) {
        return false;
    }
    let mut with_rules = cx
        .policies()
        .all()
        .filter(|policy| !policy.rules.is_empty());
    with_rules.any(|policy| {
        let names = tool.aliases();
        let first = policy.rules.iter().find(|rule| rule.covers(&names));
        first.is_some_and(|rule| rule.action == Permission::Deny && rule.when.is_none())
    })
}

/// Delegating is allowed while planning, since a local sub-agent inherits the mode.
pub(crate) fn check_mode(cx: &Context, offered: &Offered) -> Result<(), Failure> {
    match offered.definition() {
        Some(tool) if !tool.read_only && !matches!(tool.action, Action::Delegate(_)) => {
            refuse_while_planning(cx)
        }
        _ => Ok(()),
    }
}

pub(crate) fn refuse_while_planning(cx: &Context) -> Result<(), Failure> {
    if !cx.policies().are_in_mode(Mode::Plan) {
        return Ok(());
    }
    Err(Code::ToolDenied.because("This run only plans, so nothing that can change things may run."))
}

/// A provider's own tools pass no rule or approval here, so a plan gets only its lookups.
pub(crate) fn may_use_hosted(cx: &Context, tool: &Value) -> bool {
    let kind = tool.as_str().or(tool["type"].as_str());
    let is_lookup =
        kind.is_some_and(|kind| HOSTED_LOOKUPS.iter().any(|name| kind.starts_with(name)));
    is_lookup || !cx.policies().are_in_mode(Mode::Plan)
}
