//! What an agent has only once somebody has been asked: served tools, a catalog, memory slots and
//! conditional handoffs.

use std::{
    collections::HashSet,
    mem,
    sync::Arc,
    task::{Poll, ready},
};

use indexmap::{IndexMap, IndexSet};
use retinue_config::{Action, LocalAgent, Selection, Tool};
use retinue_model::{Code, Dependency, Failure, WaitKind};

use crate::{
    Discovery, catalog,
    context::Context,
    handoffs, instructions, memory,
    outbox::Request,
    progress::{Progress, done},
    team::Member,
    waits::{self, Attempt},
};

const MAX_NAMES_IN_ERROR: usize = 50;

/// Tool lists are not in the log: they are large, and an approval covers only the tool as it was.
#[derive(Debug, Default)]
pub(crate) struct Toolbox {
    discovered: Option<Result<Vec<Arc<Tool>>, Failure>>,
    equipped: Option<Arc<Member>>,
    /// Whether an MCP server has been called since, which may have changed its tools.
    may_be_stale: bool,
}

impl Toolbox {
    /// The agent with all that it has in this turn.
    pub fn equip(
        &mut self,
        cx: &mut Context,
        base: &Arc<Member>,
        agent: &LocalAgent,
    ) -> Progress<Arc<Member>> {
        let has_caller_tools = agent.caller_tools && !cx.scope.run.caller_tools.is_empty();
        let needs_asking = has_caller_tools
            || !agent.selections.is_empty()
            || agent.catalog.is_some()
            || agent.instructions_template.is_some()
            || !agent.memory.is_empty()
            || agent
                .handoffs
                .iter()
                .any(|handoff| handoff.enabled.is_some());
        if !needs_asking {
            return done(base.clone());
        }
        if let Some(member) = self.equipped(cx) {
            return done(member);
        }
        let mut member = Member::clone(base);
        if let Some(function) = agent.catalog.as_ref().filter(|_| cx.scope.may_delegate()) {
            member.add_builtins(&ready!(catalog::list(cx, function))?);
        }
        if let Some(template) = &agent.instructions_template {
            member.instructions_for_turn = ready!(instructions::for_turn(cx, template))?;
        }
        // Only the run's own lead has its slots, and not an agent that it hands off to.
        if cx.scope.is_lead() && member.agent.name == cx.scope.run.agent {
            ready!(memory::equip(cx, &mut member, agent))?;
        }
        if cx.scope.is_lead() {
            for handoff in &agent.handoffs {
                if !ready!(handoffs::is_enabled(cx, handoff)) {
                    member.tools.shift_remove(&handoff.tool_name);
                }
            }
        }
        if has_caller_tools {
            for tool in Tool::all_of_caller(&cx.scope.run.caller_tools)? {
                member.add_found(&Arc::new(tool));
            }
        }
        if !agent.selections.is_empty() {
            let discovered = ready!(self.discover(cx, &agent.selections))?;
            add_selected(&mut member, &agent.selections, &discovered)?;
        }
        done(self.equipped.insert(Arc::new(member)).clone())
    }

    /// What [`Toolbox::equip`] has put together for the current agent, if it has.
    pub fn equipped(&self, cx: &Context) -> Option<Arc<Member>> {
        self.equipped
            .clone()
            .filter(|member| member.agent.name == cx.agent_name())
    }

    pub fn note_result(&mut self, tool_name: &str) {
        let tool = self
            .equipped
            .as_ref()
            .and_then(|member| member.own_tool(tool_name));
        if let Some(Action::Served(source, _)) = tool.map(|tool| &tool.action) {
            self.may_be_stale |= !source.is_extension();
        }
    }

    /// A step's calls are checked against the tools that its model was shown, so those change only
    /// here.
    pub fn begin_step(&mut self) {
        if mem::take(&mut self.may_be_stale) {
            self.equipped = None;
        }
    }

    pub fn take_discovered(&mut self, cx: &mut Context, found: Result<Vec<Arc<Tool>>, Failure>) {
        if cx.outbox.finish_request(Request::Discovery) {
            self.discovered = Some(found);
        }
    }

    fn discover(
        &mut self,
        cx: &mut Context,
        selections: &[Selection],
    ) -> Poll<Result<Vec<Arc<Tool>>, Failure>> {
        if let Some(discovered) = self.discovered.take() {
            return Poll::Ready(discovered);
        }
        if !cx.outbox.is_draining() && !cx.outbox.has_request() {
            let sources: IndexMap<_, _> = selections
                .iter()
                .map(|selection| (&selection.source.name, &selection.source))
                .collect();
            for name in sources.keys() {
                let list = || Dependency::new(WaitKind::ToolList, name.as_str());
                if !waits::may_try(cx, list, || Attempt::Discovery) {
                    return Poll::Pending;
                }
            }
            cx.outbox.discover(Discovery {
                sources: sources.into_values().cloned().collect(),
                sandboxed: cx.policies().require_sandbox(),
            });
        }
        Poll::Pending
    }
}

fn add_selected(
    member: &mut Member,
    selections: &[Selection],
    discovered: &[Arc<Tool>],
) -> Result<(), Failure> {
    let mut added = HashSet::new();
    let mut sections = IndexSet::new();
    for selection in selections {
        let source = &selection.source.name;
        let is_of_source = |tool: &&Arc<Tool>| match &tool.action {
            Action::Served(by, _) => by.name == *source,
            _ => false,
        };
        let mut tools: Vec<_> = discovered.iter().filter(is_of_source).collect();
        if tools.is_empty() && selection.source.is_optional() {
            continue;
        }
        if let Some(name) = &selection.tool {
            let Some(named) = tools.iter().find(|tool| tool.name == *name) else {
                let known = tools
                    .iter()
                    .take(MAX_NAMES_IN_ERROR)
                    .map(|tool| tool.name.as_str());
                let known = known.collect::<Vec<_>>().join(", ");
                let cause = format!("`{source}` has no tool `{name}`; it has: {known}");
                return Err(Code::ToolSourceFailed.because(cause));
            };
            tools = vec![named];
        }
        if let Some(text) = tools
            .first()
            .and_then(|tool| tool.source_instructions.as_ref())
        {
            sections.insert(format!(
                "## What the MCP server `{source}` says of its tools\n{text}"
            ));
        }
        for tool in tools {
            if added.insert(Arc::as_ptr(tool)) {
                member.add_found(tool);
            }
        }
    }
    // Before the memory, which changes more often.
    member.notes.splice(..0, sections);
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn a_source_is_asked_once_and_must_have_the_tool_that_is_named() {
        let mut cx = context(json!({ "tools": ["code/missing"] }));
        let base = member(&cx);
        let agent = base.agent.local().unwrap();
        let mut toolbox = Toolbox::default();
        assert!(toolbox.equip(&mut cx, &base, agent).is_pending());
        assert!(toolbox.equip(&mut cx, &base, agent).is_pending());
        assert!(matches!(effects(&mut cx)[..], [crate::Effect::Discover(_)]));

        toolbox.take_discovered(&mut cx, Ok(Vec::new()));
        let halt = ready(toolbox.equip(&mut cx, &base, agent)).unwrap_err();
        assert_eq!(
            halt.into_conclusion().error.unwrap().code,
            Code::ToolSourceFailed
        );
    }
}
