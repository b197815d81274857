//! Group commit: all that arrives during one flush is applied together and written by the next.
//!
//! There is no timer, so a lone run pays one flush per commit. Claims are made last in each batch,
//! which lets a new task share the flush that creates it.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    mem,
    sync::Arc,
    time::Duration,
};

use opentelemetry::metrics::Histogram;
use retinue_proto::{
    Code, Failure,
    mesh::{Assignment, AttachResponse, Claim, Stage, Standing, Verdict, attach_response::Kind},
    time,
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use crate::{
    Ledger, Shared,
    cache::Cache,
    census,
    db::{self, Batch, Loaded, RowState},
    hints::Hint,
    job::{Job, PendingCommit, Request, Work},
    ledger::Changes,
    links::Links,
    sweeper,
};

const MAX_BATCH: usize = 512;

/// How long the end of a child that was not the last may wait to reach its parent, and so watchers.
const NUDGE_DELAY: Duration = Duration::from_millis(150);

pub(crate) struct Writer {
    store: Arc<Shared>,
    cache: Cache,
    links: Links,
    /// The next batch, by run. Run ids sort by age, and both claims and row locks follow that
    /// order.
    pending: BTreeMap<String, Vec<Work>>,
    nudges: VecDeque<(Instant, String)>,
    /// Whether to go on at once, because the backlog had more than one batch could take.
    hungry: bool,
    commit_seconds: Histogram<f64>,
}

/// One run's part of a batch.
struct Part {
    run_id: String,
    /// `None` if there is no such run.
    ledger: Option<Box<Ledger>>,
    rows: RowState,
    work: Vec<Work>,
    /// `None` if there is nothing to write.
    changes: Option<Changes>,
    assignments: Vec<(u64, Assignment)>,
    unserved_queues: Vec<String>,
}

impl Writer {
    pub fn new(store: Arc<Shared>) -> Self {
        let (cache, links, pending, nudges) = (
            Cache::new(),
            Links::default(),
            BTreeMap::new(),
            VecDeque::new(),
        );
        Self {
            store,
            cache,
            links,
            pending,
            nudges,
            hungry: false,
            commit_seconds: census::commit_seconds(),
        }
    }

    pub async fn run(mut self, mut requests: mpsc::Receiver<Request>) {
        let (closing, _closed) = (
            self.store.options.closing.clone(),
            self.store.closed.clone().drop_guard(),
        );
        let mut received = Vec::new();
        loop {
            let next_nudge = self.nudges.front().map(|(at, _)| *at);
            tokio::select! {
                biased;
                () = closing.cancelled() => return,
                _ = requests.recv_many(&mut received, MAX_BATCH) => {}
                () = async {}, if self.hungry || !self.pending.is_empty() => {}
                () = async { sleep_until(next_nudge.unwrap_or_else(Instant::now)).await }, if next_nudge.is_some() => {}
            }
            received.drain(..).for_each(|request| self.accept(request));
            self.queue_nudges();
            self.flush().await;
            self.cache.purge();
        }
    }

    fn accept(&mut self, request: Request) {
        match request {
            Request::Job(Job { run_id, work }) => {
                self.pending.entry(run_id).or_default().push(work)
            }
            Request::Offer(offer, id, outbox) => {
                outbox.send(AttachResponse {
                    id,
                    kind: Some(Kind::Verdict(Verdict::default())),
                });
                self.links.attach(offer, outbox);
            }
            Request::Ping(id, outbox) => {
                outbox.send(AttachResponse {
                    id,
                    kind: Some(Kind::Verdict(Verdict::default())),
                });
                self.links.hear(&outbox);
            }
            Request::Detach(outbox) => self.links.detach(&outbox),
            Request::Dropped { process, claim } => self.links.release(process, &claim),
            Request::Probe(topic, follower) => follower.catch_up(self.cache.get(&topic.key), topic),
            Request::Backlog(Some(queue)) => self.links.note_backlog([queue]),
            Request::Backlog(None) => self.links.note_backlog(self.links.served_queues()),
            Request::Refresh(run_id) => {
                self.cache.take(&run_id);
                if !self.links.claims_on(&run_id).is_empty() {
                    self.pending.entry(run_id).or_default();
                }
            }
            Request::ServedQueues(reply) => drop(reply.send(self.links.served_queues())),
        }
    }

    fn queue_nudges(&mut self) {
        let now = Instant::now();
        while let Some((_, run_id)) = self.nudges.pop_front_if(|(at, _)| *at <= now) {
            if self.cache.get(&run_id).is_some_and(Ledger::has_late_wakers) {
                let (job, _) = Job::rule(&run_id, Ledger::tick);
                self.accept(Request::Job(job));
            }
        }
    }

    async fn flush(&mut self) {
        let more_backlog = self.pull_backlog().await;
        let mut parts = match self.load().await {
            Ok(parts) => parts,
            Err((parts, error)) => return self.fail(parts, error.into()),
        };
        for part in parts
            .extract_if(.., |part| part.rows == RowState::Newer)
            .collect::<Vec<_>>()
        {
            let cause = format!(
                "a newer Retinue has written run {}; upgrade this store",
                part.run_id
            );
            self.fail(vec![part], Code::NewerFormat.because(cause));
        }
        let now = time::now();
        let touched: Vec<_> = parts.iter_mut().map(|part| self.apply(part, now)).collect();
        for (part, touched) in parts.iter_mut().zip(touched) {
            let Some(ledger) = &mut part.ledger else {
                continue;
            };
            ledger
                .revoked()
                .for_each(|(process, claim)| self.links.release(*process, claim));
            if self.store.duty.covers(&part.run_id) {
                (part.assignments, part.unserved_queues) = self.links.assign(ledger);
            }
            part.changes = (touched || !part.assignments.is_empty()).then(|| ledger.take_changes());
        }
        self.hungry = more_backlog && parts.iter().any(|part| !part.assignments.is_empty());
        self.write(parts).await;
    }

    /// Adds the runs that have waited longest for a slot, so that newer ones cannot pass them.
    async fn pull_backlog(&mut self) -> bool {
        let mut leaving = HashMap::new();
        for work in self.pending.values().flatten() {
            if let Work::Commit(pending) = work {
                *leaving.entry(pending.process).or_default() +=
                    usize::from(pending.commit.then.is_some());
            }
        }
        let (queues, room) = self.links.take_backlog(&leaving);
        if room == 0 {
            return false;
        }
        let limit = room.min(MAX_BATCH) + 1;
        // After a failure, the next sweep brings the backlog up again.
        let found = self
            .store
            .db
            .oldest_runnable(&queues, limit, &self.store.duty.among())
            .await
            .unwrap_or_default();
        let more = found.len() == limit;
        if more {
            self.links.note_backlog(queues);
        }
        for Claim {
            run_id,
            task,
            epoch,
        } in found
        {
            // A stale ledger with nothing to assign is never written, so no version check would
            // expose it.
            let agrees = |ledger: &Ledger| {
                ledger
                    .task(task)
                    .is_some_and(|task| (task.stage(), task.epoch) == (Stage::Runnable, epoch))
            };
            if !self.cache.get(&run_id).is_some_and(agrees) {
                self.cache.take(&run_id);
            }
            self.pending.entry(run_id).or_default();
        }
        more
    }

    async fn load(&mut self) -> Result<Vec<Part>, (Vec<Part>, db::Error)> {
        let part = |(run_id, work): (String, Vec<Work>)| {
            let ledger = self.cache.take(&run_id);
            Part {
                run_id,
                ledger,
                rows: RowState::Sound,
                work,
                changes: None,
                assignments: Vec::new(),
                unserved_queues: Vec::new(),
            }
        };
        let mut parts: Vec<_> = mem::take(&mut self.pending).into_iter().map(part).collect();
        let missing = parts
            .iter()
            .filter(|part| part.ledger.is_none() && !part.creates());
        let missing: Vec<_> = missing.map(|part| part.run_id.as_str()).collect();
        if missing.is_empty() {
            return Ok(parts);
        }
        match self.store.db.ledgers(&missing).await {
            Ok(ledgers) => {
                for Loaded { ledger, rows } in ledgers {
                    if let Ok(index) =
                        parts.binary_search_by(|part| part.run_id.as_str().cmp(ledger.id()))
                    {
                        parts[index].ledger = Some(Box::new(ledger));
                        parts[index].rows = rows;
                    }
                }
                Ok(parts)
            }
            Err(error) => Err((parts, error)),
        }
    }

    /// Returns whether the run must be written. Even a refusal is: only a write proves that the
    /// ledger was current.
    fn apply(&mut self, part: &mut Part, now: time::Millis) -> bool {
        let was_final = part.ledger.as_deref().is_some_and(Ledger::is_final);
        for work in &mut part.work {
            match (work, &mut part.ledger) {
                (Work::Create(new, _), ledger @ None) => *ledger = new.take(),
                (Work::Commit(pending), Some(ledger)) => {
                    let standing = ledger.commit(&pending.commit, now);
                    pending.released = standing == Standing::Released;
                    if let Some(claim) = pending
                        .commit
                        .claim
                        .as_ref()
                        .filter(|_| standing != Standing::Held)
                    {
                        self.links.release(pending.process, claim);
                    }
                }
                (Work::Rule(rule), Some(ledger)) => rule.apply(ledger, now),
                _ => {}
            }
        }
        part.rows == RowState::Damaged || (!was_final && !part.work.is_empty())
    }

    async fn write(&mut self, parts: Vec<Part>) {
        let mut groups = vec![parts];
        while let Some(parts) = groups.pop() {
            let mut batch = Batch::default();
            for part in &parts {
                if let (Some(ledger), Some(changes)) = (&part.ledger, &part.changes) {
                    batch.add(ledger, changes);
                }
            }
            let written = if batch.is_empty() {
                Ok(Vec::new())
            } else {
                self.write_timed(batch).await
            };
            match written {
                Ok(overtaken) => {
                    for part in parts {
                        if overtaken.contains(&part.run_id) {
                            self.retry(part)
                        } else {
                            self.publish(part)
                        }
                    }
                }
                // One run's bad rows must not fail the others.
                Err(error) if error.is_refusal() && parts.len() > 1 => {
                    groups.extend(parts.into_iter().rev().map(|part| vec![part]))
                }
                Err(error) if error.is_refusal() && parts.iter().all(Part::creates) => {
                    parts.into_iter().for_each(|part| self.retry(part))
                }
                Err(error) => self.fail(parts, error.into()),
            }
        }
    }

    async fn write_timed(&mut self, batch: Batch) -> Result<Vec<String>, db::Error> {
        let began = Instant::now();
        let written = self.store.db.write(batch).await;
        self.commit_seconds
            .record(began.elapsed().as_secs_f64(), &[]);
        written
    }

    /// Another store wrote the run first. The next batch reads it and applies the work again.
    fn retry(&mut self, part: Part) {
        self.undo_assignments(&part);
        let pending = self.pending.entry(part.run_id).or_default();
        for work in part.work {
            match work {
                Work::Create(_, reply) => drop(reply.send(Ok(false))),
                work => pending.push(work),
            }
        }
    }

    /// The write may or may not have happened, so the ledgers are dropped. Every request is safe to
    /// repeat.
    fn fail(&mut self, parts: Vec<Part>, failure: Failure) {
        self.hungry = false;
        for part in parts {
            self.undo_assignments(&part);
            for work in part.work {
                match work {
                    Work::Create(_, reply) => drop(reply.send(Err(failure.clone()))),
                    Work::Commit(pending) => pending.answer(Kind::Refusal(failure.clone().into())),
                    Work::Rule(rule) => rule.finish(Err(failure.clone())),
                }
            }
        }
    }

    fn undo_assignments(&mut self, part: &Part) {
        for (process, assignment) in &part.assignments {
            assignment
                .claim
                .iter()
                .for_each(|claim| self.links.release(*process, claim));
        }
    }

    /// The part is on disk: now the world may hear of it.
    fn publish(&mut self, part: Part) {
        let Part {
            run_id,
            ledger,
            work,
            changes,
            assignments,
            unserved_queues,
            ..
        } = part;
        let refreshed = work.is_empty();
        let created = ledger
            .as_ref()
            .is_some_and(|ledger| ledger.stored().version == 1)
            && changes.is_some();
        for work in work {
            match work {
                Work::Create(_, reply) => drop(reply.send(Ok(created))),
                Work::Commit(pending) => {
                    pending.answer(Kind::Verdict(pending.verdict(ledger.as_deref())))
                }
                Work::Rule(rule) => rule.finish(Ok(())),
            }
        }
        let Some(ledger) = ledger else { return };
        let changes = changes.unwrap_or_default();
        self.store.followers.publish(&ledger, &changes);
        let told = if refreshed {
            self.links.claims_on(&run_id)
        } else {
            Vec::new()
        };
        for (process, claim) in changes.news.iter().chain(&told) {
            self.tell(&ledger, *process, claim);
        }
        for (process, assignment) in assignments {
            self.links
                .send(process, Kind::Assignment(Box::new(assignment)));
        }
        unserved_queues
            .into_iter()
            .for_each(|queue| self.hint(Hint::Queue(queue)));
        self.wake_background_work(&ledger, &changes);
        if changes.nudge && ledger.has_late_wakers() {
            self.nudges
                .push_back((Instant::now() + NUDGE_DELAY, run_id.clone()));
        }
        self.cache.put(run_id, ledger);
    }

    fn tell(&mut self, ledger: &Ledger, process: u64, claim: &Claim) {
        let verdict = ledger.verdict(claim, false);
        match verdict.standing() {
            Standing::Released => return,
            Standing::Held if verdict.signals.is_empty() => return,
            Standing::Held => {}
            _ => self.links.release(process, claim),
        }
        if !self.links.send(process, Kind::Verdict(verdict)) {
            self.hint(Hint::Run(claim.run_id.clone()));
        }
    }

    /// A hint that is dropped only costs time: renewals and sweeps find the same news.
    fn hint(&self, hint: Hint) {
        self.store.hints.try_send(hint).ok();
    }

    fn wake_background_work(&self, ledger: &Ledger, changes: &Changes) {
        if ledger
            .wake_at()
            .is_some_and(|at| at < time::now() + sweeper::HORIZON_MS)
        {
            self.store.alarm_set.notify_one();
        }
        if !ledger.context().session_id.is_empty() && (ledger.is_final() || ledger.stored().waiting)
        {
            self.store.turn_passed.notify_one();
        }
        if !changes.deliveries.is_empty() {
            self.store.delivery_added.notify_waiters();
        }
    }
}

impl Part {
    fn creates(&self) -> bool {
        matches!(self.work.first(), Some(Work::Create(..)))
    }
}

impl PendingCommit {
    /// Taken after the whole batch, so that a cancellation later in it stops the commit's effects.
    fn verdict(&self, ledger: Option<&Ledger>) -> Verdict {
        match (ledger, &self.commit.claim) {
            (Some(ledger), Some(claim)) if !self.released => {
                ledger.verdict(claim, self.commit.report_children)
            }
            _ => {
                let standing = if self.released {
                    Standing::Released
                } else {
                    Standing::Cancelled
                };
                Verdict {
                    standing: standing.into(),
                    ..Verdict::default()
                }
            }
        }
    }

    fn answer(&self, kind: Kind) {
        self.outbox.send(AttachResponse {
            id: self.request_id,
            kind: Some(kind),
        });
    }
}
