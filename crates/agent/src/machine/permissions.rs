//! Permission rules and modes.

use retinue_config::{Action, Mode, Permission};
use retinue_proto::{Code, api::PermissionMode};
use serde_json::{Value, json};

use super::{Halt, Machine, calls::Checked, policy::Topic};
use crate::Offered;

impl Machine {
    /// Returns whether a rule asks for approval. Each agent's first match counts, and of those the
    /// strictest.
    pub(super) fn apply_rules(
        &mut self,
        topic: Topic,
        checked: &Checked<'_>,
        tool: &Offered,
    ) -> Result<bool, Halt> {
        let mut asks = false;
        for overseer in self.overseers() {
            let names = tool.aliases();
            let rules = overseer
                .local()
                .into_iter()
                .flat_map(|agent| agent.policy.rules.iter().enumerate());
            for (index, rule) in rules.filter(|(_, rule)| rule.covers(&names)) {
                if let Some(condition) = &rule.when {
                    let variables = json!({ "tool": tool.name, "args": checked.arguments.value, "agent": self.log.turn.agent });
                    let value = self.evaluate(
                        topic.part(&overseer.name).part(index),
                        condition,
                        variables,
                    )?;
                    // A condition that cannot be evaluated restricts, and never permits.
                    if !value.as_bool().unwrap_or(rule.action != Permission::Allow) {
                        continue;
                    }
                }
                if rule.action == Permission::Deny {
                    return Err(Code::ToolDenied
                        .because("A permission rule denies this call.")
                        .into());
                }
                asks |= rule.action == Permission::Ask;
                break;
            }
        }
        Ok(asks)
    }

    pub(super) fn is_in_mode(&self, mode: Mode) -> bool {
        let asked_for = match self.run.permission_mode() {
            PermissionMode::Unspecified => None,
            PermissionMode::Plan => Some(Mode::Plan),
            PermissionMode::DontAsk => Some(Mode::DontAsk),
        };
        asked_for == Some(mode) || self.policies().any(|policy| policy.mode == Some(mode))
    }

    /// Delegating is allowed while planning, since a local sub-agent inherits the mode.
    pub(super) fn apply_mode(&self, offered: &Offered) -> Result<(), Halt> {
        let acts = offered
            .definition()
            .is_some_and(|tool| !tool.read_only && !matches!(tool.action, Action::Delegate(_)));
        if acts {
            self.refuse_while_planning()
        } else {
            Ok(())
        }
    }

    pub(super) fn refuse_while_planning(&self) -> Result<(), Halt> {
        match self.is_in_mode(Mode::Plan) {
            true => Err(Code::ToolDenied
                .because("This run only plans, so nothing that can change things may run.")
                .into()),
            false => Ok(()),
        }
    }

    /// A provider's own tools pass no rule or approval here, so a plan gets only those that just
    /// look things up.
    pub(super) fn may_use_hosted(&self, tool: &Value) -> bool {
        let kind = tool.as_str().or(tool["type"].as_str()).unwrap_or_default();
        !self.is_in_mode(Mode::Plan)
            || ["web_search", "web_fetch", "file_search"]
                .iter()
                .any(|lookup| kind.starts_with(lookup))
    }
}
