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
use retinue_ledger::{Command, Holder, Ledger};
use retinue_mesh::sleep_until_some;
use retinue_model::{Claim, ClaimNews, ClaimStatus, Code, Failure, RunId, TaskState};
use retinue_proto::mesh::attach_response::Kind;
use tokio::{sync::mpsc, time::Instant};

use super::{
    Engine, Loaded, RowState, StorageError,
    batch::RunBatch,
    cache::Cache,
    hints::Hint,
    links::Links,
    requests::{Request, Waiter, Work},
    sweeper,
};
use crate::census;

const MAX_BATCH: usize = 512;

/// How long the end of a child that was not the last may take to reach its parent, and so watchers.
const WAKE_UP_DELAY: Duration = Duration::from_millis(150);

pub(super) struct Writer {
    engine: Arc<Engine>,
    cache: Cache,
    links: Links,
    /// The next batch. Run ids sort by age, and both claims and row locks follow that order.
    pending: BTreeMap<RunId, Vec<Work>>,
    /// The runs of the next batch in which another store has news for a process attached here.
    with_news: BTreeSet<RunId>,
    /// Runs to tick for a wake-up that was deferred, soonest first.
    deferred: VecDeque<(Instant, RunId)>,
    /// Whether to go on at once, because the queues had more than one batch could take.
    has_more_backlog: bool,
    commit_seconds: Histogram<f64>,
}

impl Writer {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self {
            engine,
            cache: Cache::new(),
            links: Links::default(),
            pending: BTreeMap::new(),
            with_news: BTreeSet::new(),
            deferred: VecDeque::new(),
            has_more_backlog: false,
            commit_seconds: census::commit_seconds(),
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
            }
            Request::Ping(reply) => {
                reply.acknowledge();
                self.links.note_ping(&reply.stream);
            }
            Request::Detach(stream) => self.links.detach(&stream),
            Request::Dropped(process, claim) => {
                self.links.free_slot(process, &claim);
            }
            Request::CatchUp(topic, follower) => {
                follower.catch_up(self.cache.get(&topic.key), topic);
            }
            Request::CheckQueue(queue) => self.links.note_backlog([queue]),
            Request::CheckAllQueues => self.links.note_backlog(self.links.served_queues()),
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
        let left_some_behind = self.pull_backlog().await;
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
            self.fail(vec![run], &Code::NewerFormat.because(cause));
        }
        let now = self.engine.clock.now();
        for run in &mut runs {
            run.apply_work(&mut self.links, now);
        }
        for run in &mut runs {
            if self.engine.duty.covers(&run.id) {
                run.assign_tasks(&mut self.links, now);
            }
            run.seal(now);
        }
        self.has_more_backlog = left_some_behind && runs.iter().any(|run| !run.assigned.is_empty());
        self.write(runs).await;
    }

    /// Adds the runs that have waited longest for a slot, so that newer ones cannot pass them.
    /// Returns whether there are more.
    async fn pull_backlog(&mut self) -> bool {
        let mut leaving = HashMap::new();
        for (process, commit) in self.pending.values().flatten().filter_map(Work::as_commit) {
            *leaving.entry(process).or_default() += usize::from(commit.gives_up_claim());
        }
        let vacancies = self.links.take_backlog(&leaving);
        if vacancies.slots == 0 {
            return false;
        }
        let limit = vacancies.slots.min(MAX_BATCH) + 1;
        let among = self.engine.among();
        let found = self
            .engine
            .storage
            .oldest_runnable(&vacancies.queues, limit, &among)
            .await;
        // After a failure, the next sweep brings the backlog up again.
        let Ok(found) = found else { return false };
        let has_more = found.len() == limit;
        if has_more {
            self.links.note_backlog(vacancies.queues);
        }
        for Claim {
            run_id,
            task,
            epoch,
        } in found
        {
            // A stale ledger with nothing to assign is never written, so no version check finds it.
            let cached = self
                .cache
                .get(run_id.as_str())
                .and_then(|ledger| ledger.task(task));
            if !cached.is_some_and(|task| task.state == TaskState::Runnable && task.epoch == epoch)
            {
                self.cache.take(&run_id);
            }
            self.pending.entry(run_id).or_default();
        }
        has_more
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
        run.log_incidents();

        for work in run.work {
            work.succeed(run.ledger.as_deref());
        }
        let Some(ledger) = run.ledger else { return };
        if let Some(changes) = &run.changes {
            self.engine.followers.publish(&ledger, changes);
            for holder in &changes.holders_to_tell {
                self.tell(&ledger, holder);
            }
            if !changes.deliveries.is_empty() {
                self.engine.delivery_added.notify_waiters();
            }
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
        for queue in run.unserved {
            self.hint(Hint::Queue(queue));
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
