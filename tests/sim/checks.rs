//! What must hold whatever happens.

use std::collections::HashMap;

use retinue_agent::{Effect, Item};
use retinue_proto::api::{Approval, ApprovalKind, ApprovalState, RunState, event::Kind};

use super::{Database, chance::TOKENS_PER_CALL};

fn approvals_of<'a>(db: &'a Database, call_id: &'a str) -> impl Iterator<Item = &'a Approval> {
    db.approvals
        .values()
        .filter_map(|stored| stored.approval.as_ref())
        .filter(move |approval| approval.tool_call_id == call_id)
}

pub fn effect(db: &Database, effect: &Effect) {
    match effect {
        Effect::AskModel(prompt) => {
            for item in &prompt.items {
                assert!(
                    !matches!(&**item, Item::Step { reply, results, .. } if reply.calls.len() != results.len())
                );
            }
        }
        Effect::CallTool(call) if call.tool.name == "gated" => {
            let approved = |approval: &Approval| {
                (approval.kind(), approval.state()) == (ApprovalKind::Tool, ApprovalState::Approved)
            };
            assert!(
                approvals_of(db, &call.id).any(approved),
                "a gated call ran unapproved"
            );
        }
        _ => {}
    }
}

/// With no process at work and no timer set, a run is done, has work to claim, or waits for people
/// and says so.
pub fn at_rest(db: &Database) {
    let ledger = &db.ledger;
    let pending = !ledger.describe().pending_approvals.is_empty();
    let has_timer = db.tasks.values().any(|task| task.wake_at.is_some());
    match ledger.stored().state() {
        RunState::Paused => assert!(pending, "paused for nothing"),
        RunState::Running => {
            assert!(
                ledger.runnable().next().is_some() || has_timer || ledger.has_late_wakers(),
                "stuck: {ledger:#?}"
            );
        }
        _ => {}
    }
}

pub fn finished_run(db: &Database, sent: &HashMap<String, u32>) {
    assert!(
        db.events
            .iter()
            .map(|event| event.number)
            .eq(1..=db.events.len() as u32),
        "events have no gaps"
    );
    let kinds: Vec<_> = db
        .events
        .iter()
        .map(|event| event.kind.as_ref().unwrap())
        .collect();
    let [Kind::RunStart(_), between @ .., Kind::RunDone(run)] = &kinds[..] else {
        panic!("a run starts and ends")
    };
    assert!(
        db.tasks.is_empty() && run.pending_approvals.is_empty(),
        "nothing is left behind"
    );

    let (mut results, mut replies, mut open_tasks, mut open_steps) = (HashMap::new(), 0, 0, 0);
    for kind in between {
        match kind {
            Kind::RunStart(_) | Kind::RunDone(_) => panic!("a run starts and ends once"),
            Kind::ToolStart(start) => assert_eq!(results.insert(&start.tool_call_id, 0), None),
            Kind::ToolDone(done) => *results.get_mut(&done.tool_call_id).unwrap() += 1,
            Kind::ToolError(failed) => *results.get_mut(&failed.tool_call_id).unwrap() += 1,
            Kind::TextDone(done) => replies += u64::from(done.text == "said"),
            Kind::TaskStart(_) => open_tasks += 1,
            Kind::TaskDone(_) => open_tasks -= 1,
            Kind::StepStart(_) => open_steps += 1,
            Kind::StepDone(_) => open_steps -= 1,
            _ => {}
        }
    }
    assert!(
        results.values().all(|count| *count == 1),
        "every call has exactly one result"
    );
    assert_eq!((open_tasks, open_steps), (0, 0), "every task and step ends");

    let usage = run.usage.as_ref().unwrap();
    assert_eq!(
        (u64::from(usage.model_calls), usage.total_tokens()),
        (replies, Some(replies * TOKENS_PER_CALL)),
        "usage adds up"
    );
    assert_eq!(
        usage
            .by_model
            .values()
            .map(|usage| usage.model_calls)
            .sum::<u32>(),
        usage.model_calls
    );
    let of_children = db.events.iter().filter(|event| {
        event
            .subagent
            .as_ref()
            .is_some_and(|place| place.depth == 1)
    });
    let reported = of_children.filter_map(|event| {
        if let Some(Kind::TaskDone(done)) = &event.kind {
            done.usage.as_ref()
        } else {
            None
        }
    });
    assert_eq!(
        reported.map(|usage| usage.model_calls).sum::<u32>(),
        usage.delegated.as_ref().unwrap().model_calls
    );

    for (call_id, times) in sent {
        let allows_another = |approval: &&Approval| match approval.kind() {
            ApprovalKind::OutcomeUnknown => approval.state() == ApprovalState::Approved,
            _ => approval.tool_name == "remote",
        };
        assert!(
            *times as usize <= 1 + approvals_of(db, call_id).filter(allows_another).count(),
            "{call_id} was repeated unasked"
        );
    }
}
