//! The runs whose tasks wait for a slot, and whose turn it is.
//!
//! It is only a guide to which ledgers to look at. An entry that is out of date is dropped when its
//! turn comes, and a scan of the database finds whatever is missing.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    ops::ControlFlow,
    sync::Arc,
};

use retinue_model::{FairQueue, Queue, RunContext, RunId, TaskNumber};

use super::{batch::RunBatch, links::Links};

#[derive(Default)]
pub(super) struct Backlog {
    /// By the names that [`Links::line_for`] gives.
    lines: BTreeMap<String, Line>,
    /// The highest of the lines' places.
    last_place: u64,
}

#[derive(Default)]
struct Line {
    turns: FairQueue<Arc<RunContext>>,
    members: HashSet<RunId>,
    /// Lines that compete for the same slots take turns too, the lowest place first.
    place: u64,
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
        self.lines.is_empty()
    }

    pub fn contains(&self, queue: &Queue, run_id: &RunId) -> bool {
        let mut lines = [queue.class(), queue.as_str()]
            .into_iter()
            .filter_map(|name| self.lines.get(name));
        lines.any(|line| line.members.contains(run_id))
    }

    /// For a run that this store must leave alone. It loses its place when its turn comes.
    pub fn remove(&mut self, run_id: &RunId) {
        for line in self.lines.values_mut() {
            line.members.remove(run_id);
        }
    }

    /// The runs that are next for the slots which `vacancies` counts, each with its line's name.
    pub fn upcoming(
        &self,
        vacancies: impl Fn(&str) -> usize,
    ) -> impl Iterator<Item = (&str, &RunId)> {
        self.lines.iter().flat_map(move |(name, line)| {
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
                !self.lines.contains_key(queue.class()) && !self.lines.contains_key(queue.as_str());
            if nobody_waits && let Some(grant) = links.grant(ledger.run(), task) {
                run.grants.push(grant);
                continue;
            }
            run.unserved
                .push((queue.clone(), VecDeque::from([task.number])));
            if links.could_serve(queue, ledger.run().format) {
                self.line(links.line_for(queue, ledger.run().format))
                    .join(&ledger.run().context);
            }
        }
    }

    /// A new line comes after all the others, or lines that come and go could starve them.
    fn line(&mut self, name: &str) -> &mut Line {
        self.lines.entry(name.to_owned()).or_insert_with(|| {
            self.last_place += 1;
            Line {
                place: self.last_place,
                ..Line::default()
            }
        })
    }

    /// Gives out the free slots, one for each turn. `runs` are in the order of their ids.
    pub fn deal(&mut self, runs: &mut [RunBatch], links: &mut Links) -> Dealt {
        let mut dealt = Dealt::AsFarAsPossible;
        let mut round: Vec<_> = self
            .lines
            .iter_mut()
            .map(|(name, line)| Dealing {
                name,
                line,
                missed: Vec::new(),
            })
            .collect();
        round.sort_by_key(|dealing| dealing.line.place);
        let mut round = VecDeque::from(round);
        while let Some(mut dealing) = round.pop_front() {
            match dealing.deal_one(runs, links) {
                ControlFlow::Continue(()) => {
                    self.last_place += 1;
                    dealing.line.place = self.last_place;
                    round.push_back(dealing);
                }
                ControlFlow::Break(ending) => {
                    if ending == Dealt::UpToAnotherRun {
                        dealt = ending;
                    }
                    for run in dealing.missed {
                        dealing.line.join(&run);
                    }
                }
            }
        }
        self.lines.retain(|_, line| !line.turns.is_empty());
        dealt
    }
}

/// A line while slots are being dealt.
struct Dealing<'a> {
    name: &'a str,
    line: &'a mut Line,
    /// They join the line again afterwards.
    missed: Vec<Arc<RunContext>>,
}

impl Dealing<'_> {
    fn deal_one(&mut self, runs: &mut [RunBatch], links: &mut Links) -> ControlFlow<Dealt> {
        let Self { name, line, missed } = self;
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
                    return ControlFlow::Break(Dealt::UpToAnotherRun);
                }
                break;
            };
            line.turns.pop();
            line.members.remove(&next.id);
            let run = &mut runs[index];
            match take_turn(run, name, links) {
                Turn::Taken => {
                    if run
                        .unserved
                        .iter()
                        .any(|(queue, _)| is_in_line(queue, name))
                    {
                        line.join(&next);
                    }
                    return ControlFlow::Continue(());
                }
                Turn::Missed => missed.push(next),
                Turn::Needless => {}
            }
        }
        ControlFlow::Break(Dealt::AsFarAsPossible)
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
