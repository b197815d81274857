//! What must happen to a call, given the policy and the stored answers.
//!
//! The order is: a decision, the schema, hooks, permission rules, guardrails, the mode, approval. A
//! call that waits anywhere starts from the top at the next poll, and the stored answers bring it
//! back to the same place.

use std::task::ready;

use retinue_model::{ApprovalKind, CallResult, Code, FinishReason, PassedCall};

use crate::{
    Offered,
    approvals::{self, RulesSay},
    arguments::{Arguments, CheckedCall},
    context::Context,
    conversation::{Call, Screening},
    hooks::{self, BeforeTool},
    offers, permissions,
    progress::{Halt, Progress, done, halt},
    results::Refusal,
    screening,
    team::Member,
};

/// What to do with a call that is not refused.
pub(crate) enum Verdict<'a> {
    Run(CheckedCall<'a>),
    Ask(CheckedCall<'a>, ApprovalKind),
    /// A person or a hook gave its result.
    Answered(CallResult),
}

/// How a call comes out of its hooks, rules and guardrails, unless they stop it.
enum Clearance<'a> {
    Passed(CheckedCall<'a>, RulesSay),
    Answered(String),
}

pub(crate) fn check<'a>(
    cx: &mut Context,
    call: &'a Call,
    member: &'a Member,
) -> Progress<Verdict<'a>> {
    if let Some(result) = ready!(approvals::result_of_decision(cx, call))? {
        return done(Verdict::Answered(result));
    }
    let tool = member.tools.get(&call.name).map(AsRef::as_ref);
    let tool = tool.filter(|tool| tool.is_available(&cx.scope));
    let cleared = match tool {
        Some(tool) => ready!(clear(cx, call, tool)),
        None => Err(no_such_tool(cx, member, &call.name).into()),
    };
    if call.screening == Screening::Withheld {
        ready!(reveal_arguments(cx, call, tool, &cleared))?;
    }
    if let Err(Halt::Refuse(refusal)) = &cleared
        && refusal.failure.code == Code::ToolArgumentsInvalid
        && was_cut_off(cx, call)
    {
        return halt(Code::ToolArgumentsInvalid.because(
            "Your reply reached its limit on output tokens and this call was cut off, so it did \
             not run. Make it shorter, or do the work in several smaller calls.",
        ));
    }
    let (checked, rules) = match cleared? {
        Clearance::Passed(checked, rules) => (checked, rules),
        Clearance::Answered(text) => {
            return done(Verdict::Answered(CallResult::success(
                &call.id, &call.name, text,
            )));
        }
    };
    // Before approval, since nobody should be asked about a call that the mode then denies.
    permissions::check_mode(cx, checked.tool)?;
    done(match ready!(approvals::needed(cx, &checked, rules)) {
        Some(kind) => Verdict::Ask(checked, kind),
        None => Verdict::Run(checked),
    })
}

fn was_cut_off(cx: &Context, call: &Call) -> bool {
    let Some(reply) = cx.log().reply() else {
        return false;
    };
    reply.finish_reason == FinishReason::Length
        && reply.calls.last().is_some_and(|last| last.id == call.id)
}

/// The schema, hooks, rules and guardrails.
fn clear<'a>(cx: &mut Context, call: &'a Call, tool: &'a Offered) -> Progress<Clearance<'a>> {
    let earlier_checks = match &call.screening {
        Screening::Done { checks } => Some(checks),
        Screening::NotWithheld | Screening::Withheld => None,
    };
    let passed = earlier_checks.and_then(|_| cx.withheld.passed(&call.id));
    let mut asks = passed.is_some_and(|passed| passed.asks);
    let held = cx
        .withheld
        .arguments(&call.id)
        .or(passed.map(|passed| passed.arguments_json.as_str()));
    let mut arguments = Arguments::check(tool, held.unwrap_or(call.latest_arguments()))?;

    // What hooks and guardrails were shown is gone, so their verdict stands while they are the
    // same.
    let is_cleared = earlier_checks
        .is_some_and(|checks| *checks == screening::arguments::checks_digest(cx, &call.name));
    if !is_cleared {
        arguments = match ready!(hooks::before_tool(cx, call, tool, arguments))? {
            BeforeTool::Run(arguments) => arguments,
            BeforeTool::Answered(text) => return done(Clearance::Answered(text)),
        };
    }
    asks |= ready!(permissions::rules_ask(cx, call, "rule", tool, &arguments))?;
    if !is_cleared
        && let Some(rewritten) = ready!(screening::arguments::screen(cx, call, tool, &arguments))?
    {
        arguments = rewritten;
        asks |= ready!(permissions::rules_ask(
            cx,
            call,
            "rule_again",
            tool,
            &arguments
        ))?;
    }
    let rules = if asks {
        RulesSay::Ask
    } else {
        RulesSay::Nothing
    };
    done(Clearance::Passed(
        CheckedCall {
            call,
            tool,
            arguments,
        },
        rules,
    ))
}

/// Logs what may be shown of withheld arguments, whether the call has passed or been refused.
fn reveal_arguments(
    cx: &mut Context,
    call: &Call,
    tool: Option<&Offered>,
    cleared: &Result<Clearance<'_>, Halt>,
) -> Progress<()> {
    let passed = match cleared {
        Err(Halt::End(_)) => return done(()),
        Err(Halt::Refuse(_)) | Ok(Clearance::Answered(_)) => None,
        Ok(Clearance::Passed(checked, rules)) => Some(PassedCall {
            arguments_json: checked.arguments.json.clone(),
            asks: *rules == RulesSay::Ask,
        }),
    };
    let masked = ready!(screening::arguments::reveal(cx, call, tool, passed));

    // A schema's complaint quotes the arguments, so it is made again from what may be shown.
    if let (Some(masked), Some(tool), Err(Halt::Refuse(refusal))) = (masked, tool, cleared)
        && refusal.failure.code == Code::ToolArgumentsInvalid
    {
        Arguments::check(tool, &masked)?;
        return halt(
            Code::ToolArgumentsInvalid.because("The arguments do not fit the tool's schema."),
        );
    }
    done(())
}

fn no_such_tool(cx: &Context, member: &Member, name: &str) -> Refusal {
    let available = offers::to_model(cx, member);
    let names: Vec<_> = available.map(|tool| tool.name.as_str()).collect();
    let failure = Code::ToolNotFound.because(format!("There is no tool named '{name}'."));
    Refusal::from(failure).with("available", names)
}

#[cfg(test)]
mod tests {
    use std::task::Poll;

    use retinue_model::Answer;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::*;

    /// What becomes of the step's only call, in a word.
    fn verdict(cx: &mut Context) -> String {
        let member = member(cx);
        let call = cx.log().turn.step.as_ref().unwrap().calls[0].clone();
        match check(cx, &call, &member) {
            Poll::Pending => "consult".to_owned(),
            Poll::Ready(Ok(Verdict::Run(checked))) => format!("run {}", checked.arguments.json),
            Poll::Ready(Ok(Verdict::Ask(_, kind))) => format!("ask {}", kind.word()),
            Poll::Ready(Ok(Verdict::Answered(result))) => result.content.text().to_owned(),
            Poll::Ready(Err(halt)) => halt.into_conclusion().error.unwrap().code.name().to_owned(),
        }
    }

    fn calling(tool: &str, mut agent: Value) -> Context {
        agent["tools"] = json!(["read", "write", "gated"]);
        let mut cx = context(agent);
        reply_with(&mut cx, &[(tool, json!({}))]);
        cx
    }

    #[test]
    fn a_call_runs_is_asked_about_or_is_refused() {
        let ask_for_reads = json!({ "permissions": [{ "tool": "read", "action": "ask" }] });
        for (tool, agent, expected) in [
            ("read", json!({}), "run {}"),
            ("gated", json!({}), "ask tool"),
            ("read", ask_for_reads, "ask tool"),
            ("invented", json!({}), "TOOL_NOT_FOUND"),
            ("gated", json!({ "permission_mode": "plan" }), "TOOL_DENIED"),
        ] {
            assert_eq!(
                verdict(&mut calling(tool, agent.clone())),
                expected,
                "{tool} {agent}"
            );
        }
    }

    #[test]
    fn rules_see_the_arguments_that_a_hook_has_rewritten() {
        let agent = json!({
            "hooks": { "before_tool": "code/f" },
            "permissions": [{ "tool": "read", "when": "has(args.all)", "action": "deny" }],
        });
        for (rewritten, expected) in [
            (r#"{"one":1}"#, r#"run {"one":1}"#),
            (r#"{"all":1}"#, "TOOL_DENIED"),
        ] {
            let mut cx = calling("read", agent.clone());
            assert_eq!(verdict(&mut cx), "consult");
            answer_the_one_consult(&mut cx, Answer::Text(rewritten.to_owned()));
            assert_eq!(verdict(&mut cx), expected);
        }
    }
}
