//! Taking up a task: beginning its turn, or checking that its agent is still the same.

use retinue_config::{DriftPolicy, Stage};
use retinue_model::{Code, Conclusion, Drifted, EntryKind, Opening, TaskStart, TurnBegan};

use crate::{context::Context, context::Scope, handoffs, policy::Policies};

pub(crate) fn begin(
    cx: &mut Context,
    Opening {
        mut message, base, ..
    }: Opening,
) {
    let agent = handoffs::starting_agent(cx).to_owned();
    let scope = &cx.scope;
    let task = task_start(scope, &agent);
    // The message stays out of the log until it is screened, or a cancelled turn would carry it
    // into the next. An agent that this process does not know may have guardrails too.
    let may_screen = |name| {
        scope
            .team
            .local(name)
            .is_none_or(|agent| agent.policy.guards(Stage::Input))
    };
    let withheld = !task.is_some_and(|task| task.remote)
        && Policies::new(scope, &agent).agent_names().any(may_screen);
    if withheld {
        cx.withheld.set_input(Some(message.take_text()));
    }
    cx.record(EntryKind::TurnBegan(TurnBegan {
        run_id: cx.scope.run.id.clone(),
        fingerprint: cx.scope.team.fingerprint(&agent),
        agent,
        message,
        withheld,
        base,
        task,
    }));
}

/// `None` for the lead.
pub(super) fn task_start(scope: &Scope, agent: &str) -> Option<TaskStart> {
    (!scope.is_lead()).then(|| TaskStart {
        background: scope.spec.is_background(),
        remote: scope.team.is_remote(agent),
    })
}

/// Returns how the turn must end, if the agent's definition has changed and it does not allow that.
pub(crate) fn check_drift(cx: &mut Context) -> Option<Conclusion> {
    let turn = &cx.log().turn;
    let agent = &cx.scope.team.member(&turn.agent)?.agent;
    if agent.fingerprint == turn.fingerprint || turn.conclusion.is_some() {
        return None;
    }
    match agent
        .local()
        .map_or(DriftPolicy::default(), |local| local.on_drift)
    {
        DriftPolicy::Ignore => None,
        DriftPolicy::Warn => {
            let drifted = Drifted {
                agent: agent.name.clone(),
                fingerprint: agent.fingerprint.clone(),
            };
            cx.record(EntryKind::Drifted(drifted));
            None
        }
        DriftPolicy::Error => Some(Conclusion::failed(Code::AgentDrift.because(format!(
            "the definition of `{}` changed during its turn; start a new run",
            agent.name
        )))),
    }
}
