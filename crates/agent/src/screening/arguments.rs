//! Guardrails on the arguments of a call: those that run, and the copy that is logged and shown.

use std::{
    sync::Arc,
    task::{Poll, ready},
};

use retinue_config::{Action, Agent, Hook, Stage, builtin_tools, fingerprint};
use retinue_model::{ArgumentsScreened, CallId, EntryKind, PassedCall};
use serde_json::Value;

use crate::{
    Offered,
    arguments::{Arguments, is_plain_prompt},
    consult::Key,
    context::Context,
    conversation::{Call, Screening},
    guardrails::{REMOVED, Subject, parsed, text_of},
    policy::guards_input,
    progress::{Progress, done},
    steps,
    team::ToolKind,
};

/// Stands for arguments that were blocked, or that the guardrails never got to see.
pub(crate) const NO_ARGUMENTS: &str = "{}";

/// How a call's arguments reach another agent.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    Transfer,
    Delegate,
    Task,
}

/// Another local agent that will read a call's arguments.
struct Reader {
    route: Route,
    /// The agents whose input guardrails bind it, of which there is at least one.
    guardians: Vec<Arc<Agent>>,
}

/// A digest of the hooks and guardrails that a call to this tool meets.
pub(crate) fn checks_digest(cx: &Context, tool_name: &str) -> String {
    let policies = cx.policies();
    let mut checks: Vec<_> = policies
        .hooks(Hook::BeforeTool)
        .iter()
        .map(ToString::to_string)
        .collect();
    checks.extend(policies.all().map(|policy| policy.tool_fingerprint.clone()));
    if let Some(reader) = guarded_reader(cx, tool_name, NO_ARGUMENTS) {
        let locals = reader.guardians.iter().filter_map(|agent| agent.local());
        checks.extend(locals.map(|agent| agent.policy.input_fingerprint.clone()));
    }
    fingerprint(checks)
}

/// Whether guardrails may mask something of a call to this tool.
pub(crate) fn is_guarded(cx: &Context, tool_name: &str, arguments: &str) -> bool {
    cx.policies().have_guardrail(Stage::Tool) || guarded_reader(cx, tool_name, arguments).is_some()
}

fn guarded_reader(cx: &Context, tool_name: &str, arguments: &str) -> Option<Reader> {
    let team = &cx.scope.team;
    let member = team
        .member(cx.agent_name())
        .filter(|_| team.has_input_guardrails)?;
    let task_arguments;
    let (route, name) = match member.tools.get(tool_name).map(|tool| &tool.kind) {
        Some(ToolKind::Transfer(handoff)) => (Route::Transfer, Some(handoff.agent.as_str())),
        Some(ToolKind::Own(tool)) => match &tool.action {
            Action::Delegate(delegate) => (Route::Delegate, Some(delegate.agent.as_str())),
            _ => return None,
        },
        // An agent with a catalog gets this tool only during its turn.
        _ if tool_name == builtin_tools::TASK => {
            task_arguments = parsed(arguments);
            (Route::Task, task_arguments["agent"].as_str())
        }
        _ => return None,
    };
    let mut guardians = cx.policies().agents();
    if route == Route::Transfer {
        // A target is bound by the run's lead, and not by an earlier target.
        guardians.retain(|agent| agent.name == cx.scope.spec.agent);
    }
    if let Some(reader) = name.and_then(|name| team.member(name)) {
        reader.agent.local()?;
        if guardians
            .iter()
            .all(|known| known.name != reader.agent.name)
        {
            guardians.push(reader.agent.clone());
        }
    }
    guardians.retain(|agent| guards_input(agent));
    (!guardians.is_empty()).then_some(Reader { route, guardians })
}

/// Screens the arguments that would run, and returns others if the guardrails have rewritten them.
pub(crate) fn screen(
    cx: &mut Context,
    call: &Call,
    tool: &Offered,
    arguments: &Arguments,
) -> Progress<Option<Arguments>> {
    if !is_guarded(cx, &tool.name, &arguments.json) {
        return done(None);
    }
    let key = Key::of_arguments(call, "arguments");
    let subject = Subject::version(Stage::Tool, &key, arguments.value.clone());
    let mut value = ready!(subject.of_tool(tool.aliases()).screen(cx))?;

    // A sub-agent screens its prompt itself, but a transfer's arguments go into a system prompt.
    if tool.is_transfer()
        && value != parsed(NO_ARGUMENTS)
        && let Some(reader) = guarded_reader(cx, &tool.name, NO_ARGUMENTS)
    {
        let subject = Subject::version(Stage::Input, &key.part("input"), value).of_any_length();
        value = ready!(subject.screen_by(cx, &reader.guardians))?;
    }
    if value == arguments.value {
        return done(None);
    }
    done(Some(Arguments::check(tool, &text_of(value))?))
}

/// Logs what may be shown of a call's withheld arguments, and returns that if some is masked.
/// `passed` is how the call passed its checks, if it did.
pub(crate) fn reveal(
    cx: &mut Context,
    call: &Call,
    tool: Option<&Offered>,
    passed: Option<PassedCall>,
) -> Poll<Option<String>> {
    let text = cx.withheld.arguments(&call.id).unwrap_or(NO_ARGUMENTS);
    let valid = tool.and_then(|tool| Arguments::check(tool, text).ok());
    let written = valid
        .as_ref()
        .map_or_else(|| parsed(text), |arguments| arguments.value.clone());
    let masked = ready!(mask(cx, call, tool, written.clone()));

    let is_masked = masked.as_ref() != Some(&written);
    // Always written afresh: the text may have a repeated key whose first value nobody has seen.
    let shown = match valid {
        Some(arguments) if !is_masked => arguments.json,
        _ => text_or_nothing(masked),
    };
    if is_masked {
        cx.withheld.drop_provider_json();
    }
    cx.withheld.forget_call(&call.id);
    if let Some(passed) = passed.filter(|passed| passed.asks || passed.arguments_json != shown) {
        cx.withheld.hold_passed(&call.id, passed);
    }
    cx.record(EntryKind::ArgumentsScreened(ArgumentsScreened {
        call_id: call.id.clone(),
        arguments_json: shown.clone(),
        checks: checks_digest(cx, &call.name),
    }));
    steps::open_call(cx, &call.id);
    Poll::Ready(is_masked.then_some(shown))
}

/// The arguments as a reviewer sees them: without what the sub-agent that reads them would mask.
pub(crate) fn for_reviewer(
    cx: &mut Context,
    call: &Call,
    tool: &Offered,
    arguments: &Arguments,
) -> Poll<String> {
    // A transfer's have been through those guardrails already.
    if tool.is_transfer() || !cx.scope.team.has_input_guardrails {
        return Poll::Ready(arguments.json.clone());
    }
    let masked = ready!(mask_for_reader(cx, call, arguments.value.clone()));
    if masked.as_ref() == Some(&arguments.value) {
        return Poll::Ready(arguments.json.clone());
    }
    Poll::Ready(text_or_nothing(masked))
}

/// For a call that ends before its withheld arguments have been screened.
pub(crate) fn give_up(cx: &mut Context, id: &CallId) {
    if cx
        .log()
        .call(id)
        .is_none_or(|call| call.screening != Screening::Withheld)
    {
        return;
    }
    cx.withheld.drop_provider_json();
    cx.record(EntryKind::ArgumentsScreened(ArgumentsScreened {
        call_id: id.clone(),
        arguments_json: NO_ARGUMENTS.to_owned(),
        checks: String::new(),
    }));
}

/// Arguments without what any guardrail masks. `None` if they are blocked.
fn mask(
    cx: &mut Context,
    call: &Call,
    tool: Option<&Offered>,
    value: Value,
) -> Poll<Option<Value>> {
    let key = Key::of_arguments(call, "arguments");
    let names = tool.map_or_else(|| vec![call.name.clone()], Offered::aliases);
    let Ok(value) = ready!(
        Subject::version(Stage::Tool, &key, value)
            .of_tool(names)
            .screen(cx)
    ) else {
        return Poll::Ready(None);
    };
    match ready!(mask_for_reader(cx, call, value)) {
        // The model is told of an edit, which is a person's words.
        Some(edit) if !call.edits.is_empty() => {
            let subject = Subject::version(Stage::Input, &key.part("edit"), edit).of_any_length();
            subject.screen(cx).map(Result::ok)
        }
        masked => Poll::Ready(masked),
    }
}

fn mask_for_reader(cx: &mut Context, call: &Call, mut arguments: Value) -> Poll<Option<Value>> {
    let text = arguments.to_string();
    let Some(reader) = guarded_reader(cx, &call.name, &text).filter(|_| text != NO_ARGUMENTS)
    else {
        return Poll::Ready(Some(arguments));
    };
    let reads_only_prompt = match reader.route {
        Route::Task => arguments["prompt"].is_string(),
        Route::Delegate => is_plain_prompt(&arguments),
        Route::Transfer => false,
    };
    let read = if reads_only_prompt {
        &mut arguments["prompt"]
    } else {
        &mut arguments
    };
    let key = Key::of_arguments(call, "arguments").part("input");
    let subject = Subject::version(Stage::Input, &key, read.take()).of_any_length();
    match ready!(subject.screen_by(cx, &reader.guardians)) {
        Ok(masked) => *read = masked,
        Err(_) if reads_only_prompt => *read = REMOVED.into(),
        Err(_) => return Poll::Ready(None),
    }
    Poll::Ready(Some(arguments))
}

fn text_or_nothing(masked: Option<Value>) -> String {
    masked.map_or_else(|| NO_ARGUMENTS.to_owned(), text_of)
}
