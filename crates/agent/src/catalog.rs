//! Sub-agents that an extension lists and defines while an agent runs.

use std::task::ready;

use retinue_config::Function;
use retinue_model::{Answer, CallId, Code, Failure, RegisteredAgent};
use retinue_proto::{
    api::{CatalogEntry, ListCatalogRequest, ResolveAgentRequest},
    ids,
};

use crate::{
    ExtensionRequest,
    consult::{Key, ask_extension},
    context::Context,
    progress::{Progress, done, halt},
    results::label,
};

const MAX_ENTRIES: usize = 1000;

/// The catalog's agents, as they were when the turn first asked.
pub(crate) fn list(cx: &mut Context, catalog: &Function) -> Progress<Vec<CatalogEntry>> {
    let key = Key::of_turn("catalog").part(cx.agent_name());
    let request = |_: &Context| ExtensionRequest::ListCatalog(ListCatalogRequest::default());
    let cause = match ready!(ask_extension(cx, key, catalog, request)) {
        Answer::Listed(entries) if entries.len() > MAX_ENTRIES => {
            format!("it lists more than {MAX_ENTRIES} agents")
        }
        Answer::Listed(entries) => {
            match entries
                .iter()
                .find(|entry| ids::tool_name(&entry.name) != entry.name)
            {
                Some(entry) => format!("`{}` cannot be an agent's name", label(&entry.name)),
                None => return done(entries),
            }
        }
        Answer::Failed(failure) => failure.message,
        _ => "it gave no list".to_owned(),
    };
    halt(Code::ExtensionFailed.because(format!("catalog `{catalog}` failed: {cause}")))
}

/// The definition that `parent`'s catalog supplies for a sub-agent, checked as any other would be.
pub(crate) fn resolve(
    cx: &mut Context,
    parent: &str,
    call: &CallId,
    name: &str,
) -> Progress<Option<RegisteredAgent>> {
    let Some(catalog) = cx
        .scope
        .team
        .local(parent)
        .and_then(|agent| agent.catalog.clone())
    else {
        return done(None);
    };
    let key = Key::of_call(call, "resolve").part(name);
    let answer = ready!(ask_extension(cx, key, &catalog, |_| {
        ExtensionRequest::ResolveAgent(ResolveAgentRequest {
            agent: name.to_owned(),
            ..Default::default()
        })
    }));
    let supplied = match answer {
        Answer::Text(definition_json) => Some(RegisteredAgent {
            name: name.to_owned(),
            definition_json,
        }),
        Answer::Failed(failure) => return halt(unusable(name, &failure.message)),
        _ if cx.scope.team.member(name).is_some() => None,
        _ => {
            let cause = format!("There is no sub-agent '{name}' any more. Choose another.");
            return halt(Code::SubagentNotFound.because(cause));
        }
    };
    check(cx, name, supplied.as_ref())?;
    done(supplied)
}

fn check(cx: &Context, name: &str, supplied: Option<&RegisteredAgent>) -> Result<(), Failure> {
    let definitions = supplied
        .iter()
        .map(|agent| (name, agent.definition_json.as_str()));
    let config = cx
        .scope
        .team
        .config
        .with_new_registered(definitions, Some(name));
    let config = config.map_err(|problems| unusable(name, &problems.to_string()))?;
    if cx.scope.run.limits.max_cost_usd.is_none() {
        return Ok(());
    }
    let reached = config.reachable(name).filter_map(|agent| agent.local());
    match reached
        .flat_map(|agent| &agent.models)
        .find(|model| model.price.is_none())
    {
        Some(model) => Err(unusable(
            name,
            &format!("the run has a cost limit, and `{}` has no price", model.id),
        )),
        None => Ok(()),
    }
}

fn unusable(name: &str, cause: &str) -> Failure {
    Code::ExtensionFailed.because(format!("The catalog cannot supply '{name}': {cause}"))
}
