//! The processes attached to this store, and the slots that each has free.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    time::Duration,
};

use retinue_ledger::{Grant, Holder};
use retinue_model::{
    Claim, ClaimUpdate, Epoch, Failure, LastHolder, Offer, ProcessId, Queue, Run, RunId, Task,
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
}

struct Link {
    stream: RunnerStream,
    queues: HashSet<Queue>,
    /// The lines of the backlog that it takes from: its queues, and their classes.
    lines: HashSet<String>,
    slots: usize,
    lease_ms: u32,
    format: u32,
    last_ping: Instant,
    held: BTreeMap<(RunId, TaskNumber), Epoch>,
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
    fn serves(&self, queue: &Queue, format: u32) -> bool {
        self.format >= format && self.queues.contains(queue)
    }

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
        let held = offer
            .held
            .into_iter()
            .map(|claim| ((claim.run_id, claim.task), claim.epoch));
        let link = Link {
            stream,
            lines: offer
                .queues
                .iter()
                .flat_map(|queue| [queue.class(), queue.as_str()])
                .map(str::to_owned)
                .collect(),
            queues: offer.queues.into_iter().collect(),
            slots: offer.slots as usize,
            lease_ms: offer.lease_ms,
            format: offer.format,
            last_ping: Instant::now(),
            held: held.collect(),
        };
        self.links.insert(offer.process, link);
    }

    pub fn resize(&mut self, process: ProcessId, slots: u32) {
        if let Some(link) = self.links.get_mut(&process) {
            link.slots = slots as usize;
        }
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

    /// Whether any process here would take such a task once it has room.
    pub fn could_serve(&self, queue: &Queue, format: u32) -> bool {
        self.links.values().any(|link| link.serves(queue, format))
    }

    /// The line of the backlog for such a task. The queues of a class share one, since they compete
    /// for the same slots. But one that only some of those processes serve would hold the others
    /// up.
    pub fn line_for<'a>(&self, queue: &'a Queue, format: u32) -> &'a str {
        let mut of_class = self
            .links
            .values()
            .filter(|link| link.lines.contains(queue.class()));
        if of_class.all(|link| link.serves(queue, format)) {
            queue.class()
        } else {
            queue.as_str()
        }
    }

    pub fn has_room(&self, line: &str) -> bool {
        self.links
            .values()
            .any(|link| link.free_slots() > 0 && link.lines.contains(line))
    }

    /// The free slots for a line of the backlog. `leaving` counts those that the batch at hand will
    /// free.
    pub fn vacancies(&self, line: &str, leaving: &HashMap<ProcessId, usize>) -> usize {
        let serving = self
            .links
            .iter()
            .filter(|(_, link)| link.lines.contains(line));
        serving
            .map(|(process, link)| link.free_slots() + leaving.get(process).unwrap_or(&0))
            .sum()
    }

    /// Chooses a process for a runnable task, and takes a slot of it.
    pub fn grant(&mut self, run: &Run, task: &Task) -> Option<Grant> {
        let able = self
            .links
            .iter_mut()
            .filter(|(_, link)| link.free_slots() > 0 && link.serves(&task.spec.queue, run.format));
        let (process, link) =
            able.max_by_key(|(process, link)| (suits(task, **process), link.free_slots()))?;
        link.held
            .insert((run.id().clone(), task.number), task.epoch.next());
        Some(Grant {
            task: task.number,
            process: *process,
            lease_ms: link.lease_ms,
            format: link.format,
        })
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
