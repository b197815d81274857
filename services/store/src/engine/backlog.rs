//! The runs whose tasks wait for a slot, and whose turn it is.
//!
//! It is only a guide to which ledgers to look at. An entry that is out of date is dropped when its
//! turn comes, and a scan of the database finds whatever is missing.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    sync::Arc,
};

use retinue_model::{FairQueue, Queue, RunContext, RunId, TaskNumber};

use super::{batch::RunBatch, links::Links};

/// By the names that [`Links::line_for`] gives.
#[derive(Default)]
pub(super) struct Backlog(BTreeMap<String, Line>);

#[derive(Default)]
struct Line {
    turns: FairQueue<Arc<RunContext>>,
    members: HashSet<RunId>,
}

/// A run's runnable tasks that have no slot, oldest first in each queue.
pub(super) type Unserved = Vec<(Queue, VecDeque<TaskNumber>)>;

/// How the dealing of slots ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dealt {
    AsFarAsPossible,
    /// A slot is free, and the next turn is that of a run which is not in this batch.
    UpToAnotherRun,
}

enum Turn {
    Taken,
    /// Only processes that are full can take its tasks.
    Missed,
    Needless,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, queue: &Queue, run_id: &RunId) -> bool {
        let mut lines = [queue.class(), queue.as_str()]
            .into_iter()
            .filter_map(|name| self.0.get(name));
        lines.any(|line| line.members.contains(run_id))
    }

    /// For a run that this store must leave alone. It loses its place when its turn comes.
    pub fn remove(&mut self, run_id: &RunId) {
        for line in self.0.values_mut() {
            line.members.remove(run_id);
        }
    }

    /// The runs that are next for the slots which `vacancies` counts, each with its line's name.
    pub fn upcoming(
        &self,
        vacancies: impl Fn(&str) -> usize,
    ) -> impl Iterator<Item = (&str, &RunId)> {
        self.0.iter().flat_map(move |(name, line)| {
            let runs = line.turns.upcoming(vacancies(name));
            runs.into_iter().map(move |run| (name.as_str(), &run.id))
        })
    }

    /// Gives a run's tasks the slots that nobody waits for, and puts it in line for more.
    pub fn admit(&mut self, run: &mut RunBatch, links: &mut Links) {
        let Some(ledger) = &run.ledger else { return };
        for task in ledger.runnable() {
            let queue = &task.spec.queue;
            if let Some((_, tasks)) = run.unserved.iter_mut().find(|(known, _)| known == queue) {
                tasks.push_back(task.number);
                continue;
            }
            let nobody_waits =
                !self.0.contains_key(queue.class()) && !self.0.contains_key(queue.as_str());
            if nobody_waits && let Some(grant) = links.grant(ledger.run(), task) {
                run.grants.push(grant);
                continue;
            }
            run.unserved
                .push((queue.clone(), VecDeque::from([task.number])));
            if links.could_serve(queue, ledger.run().format) {
                self.0
                    .entry(links.line_for(queue, ledger.run().format).to_owned())
                    .or_default()
                    .join(&ledger.run().context);
            }
        }
    }

    /// Gives out the free slots, one for each turn. `runs` are in the order of their ids.
    pub fn deal(&mut self, runs: &mut [RunBatch], links: &mut Links) -> Dealt {
        let mut dealt = Dealt::AsFarAsPossible;
        // A queue's own line comes before that of its class, which other processes serve too.
        for (name, line) in self.0.iter_mut().rev() {
            let mut missed = Vec::new();
            while links.has_room(name)
                && let Some(next) = line.turns.upcoming(1).pop().cloned()
            {
                if !line.members.contains(&next.id) {
                    line.turns.pop();
                    continue;
                }
                let Ok(index) = runs.binary_search_by(|run| run.id.cmp(&next.id)) else {
                    // Passing over the same runs again would lead nowhere.
                    if missed.is_empty() {
                        dealt = Dealt::UpToAnotherRun;
                    }
                    break;
                };
                line.turns.pop();
                line.members.remove(&next.id);
                let run = &mut runs[index];
                match take_turn(run, name, links) {
                    Turn::Taken
                        if run
                            .unserved
                            .iter()
                            .any(|(queue, _)| is_in_line(queue, name)) =>
                    {
                        line.join(&next)
                    }
                    Turn::Missed => missed.push(next),
                    Turn::Taken | Turn::Needless => {}
                }
            }
            for run in missed {
                line.join(&run);
            }
        }
        self.0.retain(|_, line| !line.turns.is_empty());
        dealt
    }
}

impl Line {
    fn join(&mut self, run: &Arc<RunContext>) {
        if self.members.insert(run.id.clone()) {
            self.turns.push(run, run.clone());
        }
    }
}

/// Finds a slot for the run's oldest task of this line that can have one.
fn take_turn(run: &mut RunBatch, name: &str, links: &mut Links) -> Turn {
    let Some(ledger) = &run.ledger else {
        return Turn::Needless;
    };
    run.unserved
        .sort_by_key(|(_, tasks)| tasks.front().copied());
    let mut turn = Turn::Needless;
    for (queue, tasks) in run
        .unserved
        .iter_mut()
        .filter(|(queue, _)| is_in_line(queue, name))
    {
        let oldest = tasks.front().and_then(|number| ledger.task(*number));
        if let Some(grant) = oldest.and_then(|task| links.grant(ledger.run(), task)) {
            run.grants.push(grant);
            tasks.pop_front();
            turn = Turn::Taken;
            break;
        }
        let format = ledger.run().format;
        if links.could_serve(queue, format) && links.line_for(queue, format) == name {
            turn = Turn::Missed;
        }
    }
    run.unserved.retain(|(_, tasks)| !tasks.is_empty());
    turn
}

pub(super) fn is_in_line(queue: &Queue, name: &str) -> bool {
    queue.class() == name || queue.as_str() == name
}
