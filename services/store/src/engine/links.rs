//! The processes attached to this store, and the slots that each has free.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    time::Duration,
};

use retinue_ledger::{Grant, Holder, Ledger};
use retinue_model::{
    Claim, ClaimUpdate, Epoch, Failure, LastHolder, Offer, ProcessId, Queue, RunId, Task,
    TaskNumber,
};
use retinue_proto::mesh::{AttachResponse, Verdict, attach_response::Kind};
use tokio::time::Instant;

use super::streams::RunnerStream;

/// Where the answer to one request of a process goes.
pub(super) struct ReplyTo {
    pub stream: RunnerStream,
    pub request_id: u64,
}

#[derive(Default)]
pub(super) struct Links {
    links: BTreeMap<ProcessId, Link>,
    /// Queues that may hold runnable tasks in the database.
    backlog: BTreeSet<Queue>,
}

struct Link {
    stream: RunnerStream,
    queues: HashSet<Queue>,
    slots: usize,
    lease_ms: u32,
    format: u32,
    last_ping: Instant,
    held: BTreeMap<(RunId, TaskNumber), Epoch>,
}

/// Who is to have a run's runnable tasks.
#[derive(Default)]
pub(super) struct Allotment {
    pub grants: Vec<Grant>,
    /// The queues of the tasks that no process here has room for.
    pub unserved: Vec<Queue>,
}

/// Queues to look for tasks in, and how many tasks there is room for.
#[derive(Default)]
pub(super) struct Vacancies {
    pub queues: Vec<Queue>,
    pub slots: usize,
}

impl ReplyTo {
    pub fn send(&self, kind: Kind) {
        self.stream.send(AttachResponse {
            id: self.request_id,
            kind: Some(kind),
        });
    }

    pub fn acknowledge(&self) {
        self.send(Kind::Verdict(Verdict::default()));
    }

    pub fn update(&self, update: ClaimUpdate) {
        self.send(Kind::Verdict(update.into()));
    }

    pub fn refuse(&self, failure: Failure) {
        self.send(Kind::Refusal(failure.into()));
    }
}

impl Link {
    /// A process that has missed two pings may be frozen or cut off, and each task given to it
    /// would lose a lease.
    fn free_slots(&self) -> usize {
        let patience = Duration::from_millis(u64::from(self.lease_ms / 2).max(1000));
        if self.last_ping.elapsed() > patience {
            return 0;
        }
        self.slots.saturating_sub(self.held.len())
    }
}

impl Links {
    pub fn attach(&mut self, offer: Offer, stream: RunnerStream) {
        self.backlog.extend(offer.queues.iter().cloned());
        let held = offer
            .held
            .into_iter()
            .map(|claim| ((claim.run_id, claim.task), claim.epoch));
        let link = Link {
            stream,
            queues: offer.queues.into_iter().collect(),
            slots: offer.slots as usize,
            lease_ms: offer.lease_ms,
            format: offer.format,
            last_ping: Instant::now(),
            held: held.collect(),
        };
        self.links.insert(offer.process, link);
    }

    pub fn note_ping(&mut self, stream: &RunnerStream) {
        for link in self
            .links
            .values_mut()
            .filter(|link| link.stream.is(stream))
        {
            link.last_ping = Instant::now();
        }
    }

    /// Its claims stand until their leases run out, since it may only have lost its connection.
    pub fn detach(&mut self, stream: &RunnerStream) {
        self.links.retain(|_, link| !link.stream.is(stream));
    }

    /// Returns whether the claim had a slot here.
    pub fn free_slot(&mut self, process: ProcessId, claim: &Claim) -> bool {
        let Some(link) = self.links.get_mut(&process) else {
            return false;
        };
        let key = (claim.run_id.clone(), claim.task);
        link.held.get(&key) == Some(&claim.epoch) && link.held.remove(&key).is_some()
    }

    /// The reverse of [`Links::free_slot`].
    pub fn take_slot(&mut self, Holder { process, claim }: &Holder) {
        if let Some(link) = self.links.get_mut(process) {
            link.held
                .insert((claim.run_id.clone(), claim.task), claim.epoch);
        }
    }

    /// Sends something that the process did not ask for. Returns whether it is attached here.
    pub fn push(&self, process: ProcessId, kind: Kind) -> bool {
        let Some(link) = self.links.get(&process) else {
            return false;
        };
        link.stream.send(AttachResponse {
            id: 0,
            kind: Some(kind),
        });
        true
    }

    /// The claims on a run that attached processes hold.
    pub fn holders_of(&self, run_id: &RunId) -> Vec<Holder> {
        let mut holders = Vec::new();
        for (process, link) in &self.links {
            let from_lead = link.held.range((run_id.clone(), TaskNumber::LEAD)..);
            for ((_, task), epoch) in from_lead.take_while(|((id, _), _)| id == run_id) {
                let claim = Claim {
                    run_id: run_id.clone(),
                    task: *task,
                    epoch: *epoch,
                };
                holders.push(Holder {
                    process: *process,
                    claim,
                });
            }
        }
        holders
    }

    pub fn served_queues(&self) -> Vec<Queue> {
        let queues: BTreeSet<_> = self.links.values().flat_map(|link| &link.queues).collect();
        queues.into_iter().cloned().collect()
    }

    pub fn note_backlog(&mut self, queues: impl IntoIterator<Item = Queue>) {
        self.backlog.extend(queues);
    }

    /// Takes the backlogged queues that somebody could serve.
    ///
    /// `leaving` counts the slots that the batch at hand will free.
    pub fn take_backlog(&mut self, leaving: &HashMap<ProcessId, usize>) -> Vacancies {
        let mut queues = BTreeSet::new();
        let mut slots = 0;
        for (process, link) in &self.links {
            let free = (link.free_slots() + leaving.get(process).unwrap_or(&0)).min(link.slots);
            let mut served = self
                .backlog
                .iter()
                .filter(|queue| link.queues.contains(*queue))
                .peekable();
            if free > 0 && served.peek().is_some() {
                slots += free;
                queues.extend(served.cloned());
            }
        }
        self.backlog.retain(|queue| !queues.contains(queue));
        Vacancies {
            queues: queues.into_iter().collect(),
            slots,
        }
    }

    /// Chooses a process for each of a run's runnable tasks, and takes a slot of it.
    pub fn allot(&mut self, ledger: &Ledger) -> Allotment {
        let mut allotment = Allotment::default();
        let run = ledger.run();
        for task in ledger.runnable() {
            let queue = &task.spec.queue;
            if allotment.unserved.contains(queue) {
                continue;
            }
            let able = self.links.iter_mut().filter(|(_, link)| {
                link.free_slots() > 0 && link.format >= run.format && link.queues.contains(queue)
            });
            let best =
                able.max_by_key(|(process, link)| (suits(task, **process), link.free_slots()));
            let Some((process, link)) = best else {
                allotment.unserved.push(queue.clone());
                continue;
            };
            link.held
                .insert((run.id().clone(), task.number), task.epoch.next());
            allotment.grants.push(Grant {
                task: task.number,
                process: *process,
                lease_ms: link.lease_ms,
                format: link.format,
            });
        }
        self.backlog.extend(allotment.unserved.iter().cloned());
        allotment
    }
}

/// The last holder may still have the conversation in memory, but after a lost lease it may have
/// stalled.
fn suits(task: &Task, process: ProcessId) -> bool {
    match task.last_holder {
        Some(LastHolder::Released(holder)) => holder == process,
        Some(LastHolder::Lapsed(holder)) => holder != process,
        None => true,
    }
}
