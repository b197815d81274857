//! Input guardrails, on what came into the conversation while other agents had it.

use std::{
    sync::Arc,
    task::{Poll, ready},
};

use retinue_config::{Agent, Stage};
use retinue_model::{CaughtFile, EntryKind, HistoryScreened, Replacement};

use super::files;
use crate::{
    Item,
    consult::Key,
    context::Context,
    conversation::ItemText,
    guardrails::{Block, REMOVED, Subject, parsed, text_of},
    progress::{Progress, done, halt},
};

/// How many items one entry covers. It bounds the requests that an extension gets at once.
const ITEMS_AT_ONCE: usize = 16;

const HISTORY: &str = "history";

/// The two sorts of text in a conversation. Each has a guard of its own.
#[derive(Clone, Copy, PartialEq)]
enum TextKind {
    /// What people and sub-agents said. It is screened once, whoever reads it.
    Message,
    /// An agent's own replies, calls and tool results. They are input only to another agent.
    AgentOutput,
}

/// An agent whose input guardrails are not in force yet for one sort of text.
struct PendingGuard {
    agent: Arc<Agent>,
    sort: TextKind,
    guard: String,
    /// How many items they cover; `None` if they have never seen the conversation.
    covered: Option<usize>,
}

/// What the guardrails make of some items.
#[derive(Default)]
struct Changes {
    replacements: Vec<Replacement>,
    caught_files: Vec<CaughtFile>,
}

/// The user's latest message must have been screened.
pub(crate) fn screen_history(cx: &mut Context) -> Progress<()> {
    loop {
        let pending_guards = pending_guards(cx);
        let Some(first) = pending_guards
            .iter()
            .map(|pending_guard| pending_guard.covered.unwrap_or(0))
            .min()
        else {
            return done(());
        };
        let end = cx.log().view.items().len().min(first + ITEMS_AT_ONCE);
        let transfer_arguments_json = ready!(screen_earlier_transfer(cx, &pending_guards))?;

        let mut changes = Changes::default();
        let mut is_waiting = false;
        for index in first..end {
            match screen_item(cx, index, &pending_guards, &mut changes)? {
                Poll::Ready(()) => {}
                // Files are read one at a time.
                Poll::Pending if cx.log().view.items()[index].has_files() => return Poll::Pending,
                Poll::Pending => is_waiting = true,
            }
        }
        if is_waiting {
            return Poll::Pending;
        }
        cx.record(EntryKind::HistoryScreened(HistoryScreened {
            guards: pending_guards
                .into_iter()
                .map(|pending_guard| pending_guard.guard)
                .collect(),
            items: end as u32,
            replacements: changes.replacements,
            caught_files: changes.caught_files,
            transfer_arguments_json,
        }));
        cx.withheld.forget_rulings_under(HISTORY);
    }
}

fn pending_guards(cx: &Context) -> Vec<PendingGuard> {
    let coverage = cx.log().view.coverage();
    let mut pending_guards = Vec::new();
    for agent in cx.policies().agents() {
        let Some(local) = agent
            .local()
            .filter(|local| local.policy.guards(Stage::Input))
        else {
            continue;
        };
        let of_messages = format!("{}@{}", agent.name, local.policy.input_fingerprint);
        let of_agent_output = format!("{of_messages}>{}", cx.agent_name());
        for (sort, guard) in [
            (TextKind::Message, of_messages),
            (TextKind::AgentOutput, of_agent_output),
        ] {
            if !coverage.is_in_force(&guard) {
                let covered = coverage.items(&guard);
                pending_guards.push(PendingGuard {
                    agent: agent.clone(),
                    sort,
                    guard,
                    covered,
                });
            }
        }
    }
    pending_guards
}

fn sort_of(cx: &Context, text: ItemText<'_>, author: Option<&str>) -> TextKind {
    let relays_words = |tool: &str| {
        let member = author.and_then(|author| cx.scope.team.member(author));
        member
            .and_then(|member| member.tools.get(tool))
            .is_some_and(|tool| tool.relays_words())
    };
    match text {
        ItemText::Message(_) | ItemText::Note(_) => TextKind::Message,
        ItemText::Result { tool, .. } if relays_words(tool) => TextKind::Message,
        ItemText::Result { .. } | ItemText::Reply(_) | ItemText::Arguments(_) => {
            TextKind::AgentOutput
        }
    }
}

fn screen_item(
    cx: &mut Context,
    index: usize,
    pending_guards: &[PendingGuard],
    changes: &mut Changes,
) -> Progress<()> {
    let log = cx.log();
    let item = log.view.items()[index].clone();
    let is_this_turns = matches!(&*item, Item::User(message) if message.text() == log.turn.input);
    if is_this_turns && log.view.last_user_message() == Some(index) {
        return done(());
    }
    let author = match &*item {
        Item::Step { author, .. } => author.as_deref(),
        Item::User(_) | Item::Note(_) => None,
    };
    for (number, text) in item.texts().into_iter().enumerate() {
        let sort = sort_of(cx, text, author);
        let is_due = |pending_guard: &&PendingGuard| {
            let is_own = author
                .is_some_and(|name| name == pending_guard.agent.name || name == cx.agent_name());
            let is_covered = pending_guard.covered.is_some_and(|covered| covered > index);
            pending_guard.sort == sort && !is_covered && !(sort == TextKind::AgentOutput && is_own)
        };
        let agents = agents_of(pending_guards.iter().filter(is_due));
        let key = history_key(cx).part(index).part(number);
        if agents.is_empty() {
            continue;
        }
        let mut replacement = ready!(screen_text(cx, &agents, key.clone(), text))?;
        let attached = item.files_with_text(number);
        let mut caught_files = Vec::new();
        if !is_blocked(replacement.as_ref()) {
            match ready!(files::screen(cx, &agents, &key, &attached)) {
                Ok(masked) => caught_files = masked,
                Err(block) => replacement = ready!(after_block(block, REMOVED))?,
            }
        }
        if is_blocked(replacement.as_ref()) {
            caught_files = attached.iter().map(files::lost).collect();
        }
        for caught in caught_files {
            let earlier = Some(index) < cx.log().view.last_user_message();
            changes.caught_files.push(CaughtFile { earlier, ..caught });
        }
        changes
            .replacements
            .extend(replacement.map(|replacement| Replacement {
                item: index as u32,
                part: number as u32,
                ..replacement
            }));
    }
    done(())
}

fn is_blocked(replacement: Option<&Replacement>) -> bool {
    replacement.is_some_and(|replacement| replacement.blocked)
}

/// A transfer is screened when it is made. Its arguments stay in the system prompt of later turns,
/// whose guardrails may be others.
fn screen_earlier_transfer(
    cx: &mut Context,
    pending_guards: &[PendingGuard],
) -> Progress<Option<String>> {
    let handoffs = &cx.log().handoffs;
    let earlier = handoffs
        .in_force()
        .filter(|_| handoffs.count_in_turn() == 0);
    let Some(arguments) = earlier.and_then(|earlier| earlier.arguments_json.clone()) else {
        return done(None);
    };
    let is_unaware = |pending_guard: &&PendingGuard| {
        pending_guard.sort == TextKind::Message && pending_guard.covered.is_none()
    };
    let agents = agents_of(pending_guards.iter().filter(is_unaware));
    let key = history_key(cx).part("transfer");
    let replacement = ready!(screen_text(
        cx,
        &agents,
        key,
        ItemText::Arguments(&arguments)
    ))?;
    done(replacement.map(|replacement| replacement.text))
}

fn agents_of<'a>(pending_guards: impl Iterator<Item = &'a PendingGuard>) -> Vec<Arc<Agent>> {
    pending_guards
        .map(|pending_guard| pending_guard.agent.clone())
        .collect()
}

fn history_key(cx: &Context) -> Key {
    let log = cx.log();
    Key::of_turn(HISTORY)
        .part(log.handoffs.count_in_turn())
        .part(log.view.generation())
}

fn screen_text(
    cx: &mut Context,
    agents: &[Arc<Agent>],
    key: Key,
    text: ItemText<'_>,
) -> Progress<Option<Replacement>> {
    let (written, stand_in) = match text {
        _ if agents.is_empty() => return done(None),
        ItemText::Arguments(json) => (parsed(json), super::arguments::NO_ARGUMENTS),
        ItemText::Message(text)
        | ItemText::Note(text)
        | ItemText::Reply(text)
        | ItemText::Result { text, .. } => (text.into(), REMOVED),
    };
    if written == "" || written == parsed(stand_in) {
        return done(None);
    }
    let mut subject = Subject::new(Stage::Input, key, written.clone());
    if !matches!(text, ItemText::Message(_)) {
        subject = subject.of_any_length();
    }
    match ready!(subject.screen_by(cx, agents)) {
        Ok(passed) if passed == written => done(None),
        Ok(masked) => done(Some(Replacement {
            text: text_of(masked),
            ..Replacement::default()
        })),
        Err(block) => after_block(block, stand_in),
    }
}

/// What is blocked leaves the view, and the turn goes on; otherwise every later turn would end too.
/// An extension that is away must not cost the conversation its past, so that does end the turn.
fn after_block(block: Block, stand_in: &str) -> Progress<Option<Replacement>> {
    if block.is_outage {
        return halt(block);
    }
    done(Some(Replacement {
        text: stand_in.to_owned(),
        blocked: true,
        ..Replacement::default()
    }))
}
