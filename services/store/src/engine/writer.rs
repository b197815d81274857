//! Group commit: all that arrives during one flush is applied together and written by the next.
//!
//! There is no timer, so a lone run pays one flush per commit. Claims are made last in each batch,
//! which lets a new task share the flush that creates it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    mem,
    sync::Arc,
    time::Duration,
};

use opentelemetry::metrics::Histogram;
use retinue_ledger::{Changes, Command, Holder, Ledger};
use retinue_mesh::{lock, sleep_until_some};
use retinue_model::{ClaimNews, ClaimStatus, Code, Failure, Queue, RunId};
use retinue_proto::mesh::attach_response::Kind;
use tokio::{sync::mpsc, time::Instant};

use super::{
    Engine, Loaded, RowState, StorageError,
    backlog::{Backlog, Dealt},
    batch::RunBatch,
    cache::Cache,
    hints::Hint,
    links::Links,
    requests::{Request, Waiter, Work},
    sweeper,
};
use crate::metrics::{self, RunMeter};

const MAX_BATCH: usize = 512;

/// How long the end of a child that was not the last may take to reach its parent, and so watchers.
const WAKE_UP_DELAY: Duration = Duration::from_millis(150);

pub(super) struct Writer {
    engine: Arc<Engine>,
    cache: Cache,
    links: Links,
    backlog: Backlog,
    scan: Scan,
    /// The next batch. Row locks are taken in the order of its ids.
    pending: BTreeMap<RunId, Vec<Work>>,
    /// The runs of the next batch in which another store has news for a process attached here.
    with_news: BTreeSet<RunId>,
    /// Runs to tick for a wake-up that was deferred, soonest first.
    deferred: VecDeque<(Instant, RunId)>,
    /// Whether to go on at once, because the queues had more than one batch could take.
    has_more_backlog: bool,
    commit_seconds: Histogram<f64>,
    meter: RunMeter,
}

/// The search of the database for runnable tasks that this store has not heard of.
#[derive(Default)]
struct Scan {
    is_due: bool,
    /// Where the last page ended, if there may be more.
    after: Option<RunId>,
}

impl Writer {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self {
            engine,
            cache: Cache::new(),
            links: Links::default(),
            backlog: Backlog::default(),
            scan: Scan::default(),
            pending: BTreeMap::new(),
            with_news: BTreeSet::new(),
            deferred: VecDeque::new(),
            has_more_backlog: false,
            commit_seconds: metrics::commit_seconds(),
            meter: RunMeter::new(),
        }
    }

    pub async fn run(mut self, mut requests: mpsc::Receiver<Request>) {
        let closing = self.engine.options.closing.clone();
        let _closed = self.engine.closed.clone().drop_guard();
        let mut received = Vec::new();
        loop {
            let next_wake_up = self.deferred.front().map(|(at, _)| *at);
            tokio::select! {
                biased;
                () = closing.cancelled() => return,
                _ = requests.recv_many(&mut received, MAX_BATCH) => {}
                () = async {}, if self.has_more_backlog || !self.pending.is_empty() => {}
                () = sleep_until_some(next_wake_up) => {}
            }
            for request in received.drain(..) {
                self.accept(request);
            }
            self.queue_deferred_wake_ups();
            self.flush().await;
            self.cache.purge();
        }
    }

    fn accept(&mut self, request: Request) {
        match request {
            Request::Work(run_id, work) => self.pending.entry(run_id).or_default().push(work),
            Request::Offer(offer, reply) => {
                reply.acknowledge();
                self.links.attach(offer, reply.stream);
                self.scan = Scan {
                    is_due: true,
                    after: None,
                };
            }
            Request::Ping(reply) => {
                reply.acknowledge();
                self.links.note_ping(&reply.stream);
            }
            Request::Resize(process, slots) => self.links.resize(process, slots),
            Request::Detach(stream) => self.links.detach(&stream),
            Request::Dropped(process, claim) => {
                self.links.free_slot(process, &claim);
            }
            Request::CatchUp(topic, follower) => {
                follower.catch_up(self.cache.get(&topic.key), topic);
            }
            Request::Runnable(run_id, queue) => self.look_at(run_id, &queue),
            Request::CheckAllQueues => self.scan.is_due = true,
            Request::Refresh(run_id) => {
                self.cache.take(&run_id);
                if !self.links.holders_of(&run_id).is_empty() {
                    self.with_news.insert(run_id.clone());
                    self.pending.entry(run_id).or_default();
                }
            }
            Request::ServedQueues(reply) => {
                reply.send(self.links.served_queues()).ok();
            }
        }
    }

    fn queue_deferred_wake_ups(&mut self) {
        let now = Instant::now();
        while let Some((_, run_id)) = self.deferred.pop_front_if(|(at, _)| *at <= now) {
            if self
                .cache
                .get(run_id.as_str())
                .is_some_and(Ledger::has_deferred_wake_up)
            {
                let tick = Work::command(Command::Tick, Waiter::Nobody);
                self.pending.entry(run_id).or_default().push(tick);
            }
        }
    }

    async fn flush(&mut self) {
        if mem::take(&mut self.scan.is_due) {
            self.scan_page().await;
        }
        self.pull_backlog();
        let mut runs = self.take_pending();
        if let Err(error) = self.load(&mut runs).await {
            return self.fail(runs, &error.into());
        }
        for run in runs
            .extract_if(.., |run| run.rows == RowState::Newer)
            .collect::<Vec<_>>()
        {
            let cause = format!(
                "a newer Retinue has written run {}; upgrade this store",
                run.id
            );
            self.backlog.remove(&run.id);
            self.fail(vec![run], &Code::NewerFormat.because(cause));
        }
        let now = self.engine.clock.now();
        for run in &mut runs {
            run.apply_work(&mut self.links, now);
        }
        for run in runs
            .iter_mut()
            .filter(|run| self.engine.duty.covers(&run.id))
        {
            self.backlog.admit(run, &mut self.links);
        }
        let dealt = self.backlog.deal(&mut runs, &mut self.links);
        for run in &mut runs {
            run.claim_tasks(now);
            run.seal(now);
        }
        self.scan.is_due = self.scan.after.is_some() && self.backlog.is_empty();
        self.has_more_backlog = dealt == Dealt::UpToAnotherRun || self.scan.is_due;
        self.write(runs).await;
    }

    async fn scan_page(&mut self) {
        let queues = self.links.served_queues();
        let after = self.scan.after.take();
        if queues.is_empty() {
            return;
        }
        let among = self.engine.among();
        let found = self
            .engine
            .storage
            .runnable(&queues, after.as_ref(), MAX_BATCH, &among)
            .await;
        // After a failure, the next sweep starts again.
        let Ok(mut found) = found else { return };
        self.scan.after = found.get(MAX_BATCH - 1).map(|(run_id, _)| run_id.clone());
        found.dedup();
        for (run_id, queue) in found {
            self.look_at(run_id, &queue);
        }
    }

    /// Has the next batch deal with a run that is said to have runnable tasks, unless it is in
    /// line.
    fn look_at(&mut self, run_id: RunId, queue: &Queue) {
        let is_ours = self.engine.duty.covers(&run_id) && self.links.could_serve(queue, 0);
        if is_ours && !self.backlog.contains(queue, &run_id) {
            self.cache.doubt(&run_id, queue.as_str());
            self.pending.entry(run_id).or_default();
        }
    }

    /// Adds the runs whose turn it is for the slots that are free, or that this batch will free.
    fn pull_backlog(&mut self) {
        if self.backlog.is_empty() {
            return;
        }
        let mut leaving = HashMap::new();
        for (process, commit) in self.pending.values().flatten().filter_map(Work::as_commit) {
            *leaving.entry(process).or_default() += usize::from(commit.gives_up_claim());
        }
        let vacancies = |line: &str| self.links.vacancies(line, &leaving).min(MAX_BATCH);
        for (line, run_id) in self.backlog.upcoming(vacancies) {
            self.cache.doubt(run_id, line);
            self.pending.entry(run_id.clone()).or_default();
        }
    }

    fn take_pending(&mut self) -> Vec<RunBatch> {
        let mut runs = Vec::new();
        for (id, work) in mem::take(&mut self.pending) {
            let ledger = self.cache.take(&id);
            let mut run = RunBatch::new(id, ledger, work);
            run.has_news = self.with_news.remove(&run.id);
            runs.push(run);
        }
        runs
    }

    /// Reads the ledgers that were not cached.
    async fn load(&self, runs: &mut [RunBatch]) -> Result<(), StorageError> {
        let missing = runs
            .iter()
            .filter(|run| run.ledger.is_none() && !run.creates());
        let missing: Vec<_> = missing.map(|run| &run.id).collect();
        if missing.is_empty() {
            return Ok(());
        }
        for Loaded { ledger, rows } in self.engine.storage.load(&missing).await? {
            if let Ok(index) = runs.binary_search_by(|run| run.id.cmp(ledger.run().id())) {
                runs[index].ledger = Some(Box::new(ledger));
                runs[index].rows = rows;
            }
        }
        Ok(())
    }

    async fn write(&mut self, runs: Vec<RunBatch>) {
        let mut groups = vec![runs];
        while let Some(runs) = groups.pop() {
            match self.write_rows(&runs).await {
                Ok(overtaken) => {
                    for run in runs {
                        if overtaken.contains(&run.id) {
                            self.retry(run);
                        } else {
                            self.publish(run);
                        }
                    }
                }
                // One run's bad rows must not fail the others.
                Err(error) if error.is_refusal() && runs.len() > 1 => {
                    groups.extend(runs.into_iter().rev().map(|run| vec![run]));
                }
                Err(error) if error.is_refusal() && runs.iter().all(RunBatch::creates) => {
                    for run in runs {
                        self.retry(run);
                    }
                }
                Err(error) => self.fail(runs, &error.into()),
            }
        }
    }

    async fn write_rows(&self, runs: &[RunBatch]) -> Result<Vec<RunId>, StorageError> {
        let changed: Vec<_> = runs.iter().filter_map(RunBatch::to_write).collect();
        if changed.is_empty() {
            return Ok(Vec::new());
        }
        let began = Instant::now();
        let written = self.engine.storage.write(&changed).await;
        self.commit_seconds
            .record(began.elapsed().as_secs_f64(), &[]);
        written
    }

    /// Another store wrote the run first. The next batch reads it and applies the work again.
    fn retry(&mut self, run: RunBatch) {
        run.undo_slots(&mut self.links);
        if run.has_news {
            self.with_news.insert(run.id.clone());
        }
        let pending = self.pending.entry(run.id).or_default();
        for work in run.work {
            match work {
                Work::Create { reply, .. } => {
                    reply.send(Ok(false)).ok();
                }
                Work::Apply {
                    command, waiter, ..
                } => pending.push(Work::command(command, waiter)),
            }
        }
    }

    /// The write may or may not have happened, so the ledgers are dropped. Every request is safe to
    /// repeat.
    fn fail(&mut self, runs: Vec<RunBatch>, failure: &Failure) {
        self.has_more_backlog = false;
        for run in runs {
            run.undo_slots(&mut self.links);
            for work in run.work {
                work.fail(failure);
            }
        }
    }

    /// The run's changes are on disk, so now the world may hear of them.
    fn publish(&mut self, run: RunBatch) {
        run.report_incidents(&self.meter);

        for work in run.work {
            work.succeed(run.ledger.as_deref());
        }
        let Some(ledger) = run.ledger else { return };
        if let Some(changes) = &run.changes {
            self.meter.record(ledger.run(), changes);
            self.engine.followers.publish(&ledger, changes);
            for holder in &changes.holders_to_tell {
                self.tell(&ledger, holder);
            }
            self.wake_background_work(&ledger, changes);
            if changes.wake_up_deferred && ledger.has_deferred_wake_up() {
                self.deferred
                    .push_back((Instant::now() + WAKE_UP_DELAY, run.id.clone()));
            }
        }
        if run.has_news {
            for holder in self.links.holders_of(&run.id) {
                self.tell(&ledger, &holder);
            }
        }
        for (process, assignment) in run.assigned {
            self.links
                .push(process, Kind::Assignment(Box::new(assignment.into())));
        }
        for (queue, _) in run.unserved.into_iter().filter(|_| run.changes.is_some()) {
            self.hint(Hint::Runnable(run.id.clone(), queue));
        }
        self.wake_sweeper(&ledger);
        self.cache.put(run.id, ledger);
    }

    fn tell(&mut self, ledger: &Ledger, Holder { process, claim }: &Holder) {
        let update = ledger.update_for(claim);
        match update.status {
            ClaimStatus::Released => return,
            ClaimStatus::Held if update.signals.is_empty() => return,
            ClaimStatus::Held => {}
            ClaimStatus::Lost | ClaimStatus::Cancelled => {
                self.links.free_slot(*process, claim);
            }
        }
        let news = ClaimNews {
            claim: claim.clone(),
            update,
        };
        if !self.links.push(*process, Kind::Verdict(news.into())) {
            self.hint(Hint::Run(claim.run_id.clone()));
        }
    }

    fn hint(&self, hint: Hint) {
        self.engine.hints.try_send(hint).ok();
    }

    fn wake_background_work(&self, ledger: &Ledger, changes: &Changes) {
        let engine = &self.engine;
        for delivery in &changes.deliveries {
            engine.news_for((&delivery.kind).into()).notify_waiters();
        }
        if !changes.milestones.is_empty() {
            engine.milestone_added.notify_waiters();
        }
        let run = ledger.run();
        if !run.context.caps.is_empty() && !run.is_done() && changes.begins_a_step() {
            lock(&engine.spenders).insert(run.id().clone(), run.context.clone());
            engine.spender_added.notify_one();
        }
    }

    fn wake_sweeper(&self, ledger: &Ledger) {
        let horizon = self.engine.clock.now() + sweeper::HORIZON_MS;
        if ledger.wake_at().is_some_and(|at| at < horizon) {
            self.engine.alarm_set.notify_one();
        }
        let run = ledger.run();
        if run.context.session.is_some() && (run.is_final() || run.awaits_turn()) {
            self.engine.turn_passed.notify_one();
        }
    }
}
