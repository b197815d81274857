//! The processes attached to this store, and the slots that each has free.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    time::{Duration, Instant},
};

use retinue_proto::mesh::{Assignment, AttachResponse, Claim, Offer, attach_response::Kind};

use crate::{Ledger, streams::Sender};

pub(crate) type Outbox = Sender<AttachResponse>;

#[derive(Default)]
pub(crate) struct Links {
    links: HashMap<u64, Link>,
    /// Queues that may hold runnable tasks in the database.
    backlog: BTreeSet<String>,
}

struct Link {
    outbox: Outbox,
    queues: HashSet<String>,
    slots: usize,
    lease_ms: u32,
    format: u32,
    last_ping: Instant,
    /// Epochs, by run and task.
    held: BTreeMap<(String, u32), u32>,
}

impl Link {
    /// A process that has missed two pings may be frozen or cut off, and each task given to it
    /// would lose a lease.
    fn free(&self) -> usize {
        let patience = Duration::from_millis(u64::from(self.lease_ms / 2).max(1000));
        if self.last_ping.elapsed() > patience {
            0
        } else {
            self.slots.saturating_sub(self.held.len())
        }
    }
}

impl Links {
    pub fn attach(&mut self, offer: Offer, outbox: Outbox) {
        self.backlog.extend(offer.queues.iter().cloned());
        let held = offer
            .held
            .into_iter()
            .map(|claim| ((claim.run_id, claim.task), claim.epoch))
            .collect();
        let (queues, slots) = (offer.queues.into_iter().collect(), offer.slots as usize);
        self.links.insert(
            offer.process,
            Link {
                outbox,
                queues,
                slots,
                lease_ms: offer.lease_ms,
                format: offer.format,
                last_ping: Instant::now(),
                held,
            },
        );
    }

    pub fn hear(&mut self, outbox: &Outbox) {
        self.links
            .values_mut()
            .filter(|link| link.outbox.is(outbox))
            .for_each(|link| link.last_ping = Instant::now());
    }

    /// Its claims stand until their leases run out, since the process may only have lost its
    /// connection.
    pub fn detach(&mut self, outbox: &Outbox) {
        self.links.retain(|_, link| !link.outbox.is(outbox));
    }

    pub fn release(&mut self, process: u64, claim: &Claim) {
        let Some(link) = self.links.get_mut(&process) else {
            return;
        };
        let key = (claim.run_id.clone(), claim.task);
        if link.held.get(&key) == Some(&claim.epoch) {
            link.held.remove(&key);
        }
    }

    /// Returns whether the process is attached here.
    pub fn send(&self, process: u64, kind: Kind) -> bool {
        self.links
            .get(&process)
            .map(|link| {
                link.outbox.send(AttachResponse {
                    id: 0,
                    kind: Some(kind),
                })
            })
            .is_some()
    }

    /// The claims on a run that attached processes hold.
    pub fn claims_on(&self, run_id: &str) -> Vec<(u64, Claim)> {
        let of_link = |(process, link): (&u64, &Link)| {
            let held = link
                .held
                .range((run_id.to_owned(), 0)..=(run_id.to_owned(), u32::MAX));
            held.map(|((run_id, task), epoch)| {
                (
                    *process,
                    Claim {
                        run_id: run_id.clone(),
                        task: *task,
                        epoch: *epoch,
                    },
                )
            })
            .collect::<Vec<_>>()
        };
        self.links.iter().flat_map(of_link).collect()
    }

    pub fn served_queues(&self) -> Vec<String> {
        let queues: BTreeSet<_> = self.links.values().flat_map(|link| &link.queues).collect();
        queues.into_iter().cloned().collect()
    }

    pub fn note_backlog(&mut self, queues: impl IntoIterator<Item = String>) {
        self.backlog.extend(queues);
    }

    /// Takes the backlogged queues that somebody could serve, with how many tasks to look for.
    ///
    /// `leaving` counts, by process, the slots that the batch at hand will free.
    pub fn take_backlog(&mut self, leaving: &HashMap<u64, usize>) -> (Vec<String>, usize) {
        let (mut queues, mut room) = (BTreeSet::new(), 0);
        for (process, link) in &self.links {
            let free = (link.free() + leaving.get(process).unwrap_or(&0)).min(link.slots);
            let mut wanted = self
                .backlog
                .iter()
                .filter(|queue| free > 0 && link.queues.contains(*queue))
                .peekable();
            room += wanted.peek().map_or(0, |_| free);
            queues.extend(wanted.cloned());
        }
        self.backlog.retain(|queue| !queues.contains(queue));
        (queues.into_iter().collect(), room)
    }

    /// Claims a run's runnable tasks for processes with free slots. Also returns the queues of
    /// those left over.
    pub fn assign(&mut self, ledger: &mut Ledger) -> (Vec<(u64, Assignment)>, Vec<String>) {
        let (mut chosen, mut left_over) = (Vec::new(), Vec::<String>::new());
        let format = ledger.stored().format;
        for (task, queue) in ledger.runnable() {
            if left_over.iter().any(|full| full == queue) {
                continue;
            }
            let able = self.links.iter_mut().filter(|(_, link)| {
                link.free() > 0 && link.format >= format && link.queues.contains(queue)
            });
            // The last holder may still have the conversation in memory, but after a lost lease it
            // may have stalled.
            match able.max_by_key(|(process, link)| {
                ((**process == task.holder) != task.lapsed, link.free())
            }) {
                Some((process, link)) => {
                    link.held
                        .insert((ledger.id().to_owned(), task.number), task.epoch + 1);
                    chosen.push((task.number, *process, link.lease_ms, link.format));
                }
                None => left_over.push(queue.to_owned()),
            }
        }
        self.backlog.extend(left_over.iter().cloned());
        let claim = |(task, process, lease_ms, format)| {
            ledger.raise_format(format);
            Some((process, ledger.claim(task, process, lease_ms)?))
        };
        (chosen.into_iter().filter_map(claim).collect(), left_over)
    }
}
