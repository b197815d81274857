//! Exporting the spans of runs from their logs.
//!
//! Each commit with events makes its run's delivery due, and that holds a cursor which moves only
//! once the collector has taken the spans. So no crash of any process can lose one.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use opentelemetry_sdk::trace::SpanData;
use retinue_mesh::{Store, call, collector, deliveries, telemetry::Tracing};
use retinue_model::{
    Code, Delivery, DeliveryKind, Failure, Millis, RunContext, RunId, TraceCursor, wire,
};
use retinue_proto::{
    mesh::{
        Destination, ReadEventsRequest, ReadEventsResponse, ReadFirstEventsRequest,
        SettleDeliveriesRequest, TraceProgress,
    },
    time,
};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::spans::{PAUSED_FOR_A_PERSON, Spans};

const RUNS_AT_ONCE: u32 = 128;

/// After a pass that left nothing over, events gather for this long, since each pass costs the
/// database several commits.
const GATHER: Duration = Duration::from_millis(250);

/// How many runs a pass reads one by one, which bounds its time and its memory.
const SINGLE_READS: usize = 16;

/// The spans of a run with fewer events are made anew each time, and not kept between passes.
const WORTH_KEEPING: u32 = 200;
const KEPT_FOR: Duration = Duration::from_mins(10);

/// How long a process that is closing goes on. Other processes can keep traces due for ever.
const LAST_PASSES: Duration = Duration::from_secs(4);

/// A collector that stays away must not fill the database.
const GIVE_UP_AFTER: Millis = 24 * 3600 * 1000;

struct Exporter {
    store: Store,
    tracing: Tracing,
    /// This only saves reading a long log again. Any orchestrator can go on from a cursor.
    kept: HashMap<RunId, (Spans, Instant)>,
    is_failing: bool,
    /// When the runs that have just paused are to be shown.
    due_soon: Option<Instant>,
}

#[derive(PartialEq, Eq)]
enum Backlog {
    Cleared,
    Left,
}

/// One run's part of a pass.
struct Export {
    delivery: Delivery,
    /// As it is stored.
    from: TraceCursor,
    /// Once the collector has taken `spans`.
    to: TraceCursor,
    spans: Vec<SpanData>,
    next: Next,
}

enum Next {
    /// Nothing could be read.
    TryAgain,
    /// There are more events already.
    GoOn(Option<Box<Spans>>),
    /// Only a new event or the passing of time can bring more.
    Wait(Box<Spans>),
    /// The run is over, or gone.
    End,
}

pub(crate) async fn run(store: Store, tracing: Tracing, closing: CancellationToken) {
    let mut exporter = Exporter {
        store: store.clone(),
        tracing,
        kept: HashMap::new(),
        is_failing: false,
        due_soon: None,
    };
    let next =
        async || deliveries::next(&store, Destination::Collector, RUNS_AT_ONCE, &closing).await;
    while !closing.is_cancelled()
        && let Some(batch) = next().await
    {
        if exporter.work_on(batch).await == Backlog::Cleared {
            closing.run_until_cancelled(sleep(GATHER)).await;
        }
    }

    // This may be a command's own process, with no other to go on.
    let leave_at = Instant::now() + LAST_PASSES;
    while Instant::now() < leave_at && !exporter.is_failing {
        if let Some(batch) = next().await {
            exporter.work_on(batch).await;
        } else if let Some(due) = exporter.due_soon.take() {
            sleep_until(due).await;
        } else {
            return;
        }
    }
}

impl Exporter {
    async fn work_on(&mut self, batch: Vec<Delivery>) -> Backlog {
        let was_full = batch.len() == RUNS_AT_ONCE as usize;
        let settlement = self.pass(batch).await;
        let has_more = settlement
            .traces
            .iter()
            .any(|trace| trace.due_after_ms == 0);
        let resting = settlement.traces.iter().filter(|trace| trace.caught_up);
        let waits = resting.map(|trace| Duration::from_millis(trace.due_after_ms.into()));
        let short_wait = waits.filter(|wait| *wait <= PAUSED_FOR_A_PERSON).max();
        deliveries::settle(&self.store, settlement).await;
        // The database's clock has whole milliseconds, and so may the wait for it.
        let due = short_wait.map(|wait| Instant::now() + wait + Duration::from_millis(5));
        self.due_soon = self.due_soon.max(due);
        if was_full || has_more {
            Backlog::Left
        } else {
            Backlog::Cleared
        }
    }

    /// Takes each run a page of events further.
    async fn pass(&mut self, batch: Vec<Delivery>) -> SettleDeliveriesRequest {
        let deadline = Instant::now() + deliveries::ATTEMPT_TIMEOUT;
        self.kept.retain(|_, (_, since)| since.elapsed() < KEPT_FOR);
        let mut exports: Vec<_> = batch.into_iter().filter_map(Export::new).collect();
        let unread = self.read(&mut exports).await.err();

        let parcels: Vec<_> = exports
            .iter_mut()
            .map(|export| std::mem::take(&mut export.spans))
            .collect();
        let unsent = self.tracing.collector.send(&parcels, deadline).await;
        let cause = unsent.cause.or(unread.map(|failure| failure.to_string()));
        if let Some(cause) = &cause
            && !self.is_failing
        {
            tracing::warn!("cannot export traces, and will keep trying: {cause}");
        }
        let has_sent = parcels.iter().any(|parcel| !parcel.is_empty());
        self.is_failing = cause.is_some() || (self.is_failing && !has_sent);

        let mut settlement = SettleDeliveriesRequest::default();
        for (index, mut export) in exports.into_iter().enumerate() {
            if unsent.parcels.contains(&index) {
                if export.has_failed_too_long() {
                    collector::count_dropped(parcels[index].len());
                } else {
                    export.next = Next::TryAgain;
                }
            }
            self.settle(export, &mut settlement);
        }
        settlement
    }

    async fn read(&mut self, exports: &mut [Export]) -> Result<(), Failure> {
        let mut request = ReadFirstEventsRequest::default();
        for export in exports.iter() {
            let run_id = &export.delivery.run_id;
            request.run_ids.push(run_id.to_string());
            request.after_events.push(self.last_event_kept(export));
        }
        let mut pages = HashMap::new();
        for page in call(self.store.client().read_first_events(request))
            .await?
            .pages
        {
            if let Some(run) = &page.context {
                pages.insert(RunId::new(run.id.as_str()), page);
            }
        }
        let mut single_reads = 0;
        for export in exports {
            let Some(mut page) = pages.remove(&export.delivery.run_id) else {
                export.next = Next::End;
                continue;
            };
            let after_event = self.last_event_kept(export);
            if page.events.is_empty() && after_event < page.last_event {
                single_reads += 1;
                if single_reads > SINGLE_READS {
                    export.next = Next::GoOn(None);
                    continue;
                }
                page = match self.read_singly(&export.delivery, after_event).await {
                    Err(failure)
                        if matches!(failure.code, Code::RunNotFound | Code::DataDamaged) =>
                    {
                        export.next = Next::End;
                        continue;
                    }
                    read => read?,
                };
            }
            let kept = self
                .kept
                .remove(&export.delivery.run_id)
                .map(|(spans, _)| spans);
            let spans = kept.or_else(|| {
                let run: RunContext = wire::required(page.context.take(), "the run").ok()?;
                Spans::of(&run, self.tracing.detail)
            });
            match spans {
                Some(spans) => export.take(spans, page),
                None => export.next = Next::End,
            }
        }
        Ok(())
    }

    /// Forgets spans that are past the stored cursor, as they are after a settlement was lost.
    fn last_event_kept(&mut self, export: &Export) -> u32 {
        let run_id = &export.delivery.run_id;
        match self.kept.get(run_id).map(|(spans, _)| spans.last_event()) {
            Some(last_event) if last_event <= export.from.sent_event => last_event,
            _ => {
                self.kept.remove(run_id);
                0
            }
        }
    }

    async fn read_singly(
        &self,
        delivery: &Delivery,
        after_event: u32,
    ) -> Result<ReadEventsResponse, Failure> {
        let request = ReadEventsRequest {
            tenant: delivery.tenant.to_string(),
            run_id: delivery.run_id.to_string(),
            after_event,
            viewer: None,
            include_erased: true,
        };
        call(self.store.client().read_events(request)).await
    }

    fn settle(&mut self, export: Export, settlement: &mut SettleDeliveriesRequest) {
        let Export {
            delivery,
            from,
            to,
            next,
            ..
        } = export;
        let mut progress = TraceProgress {
            id: delivery.id,
            cursor: Some(to),
            ..TraceProgress::default()
        };
        let to_keep = match next {
            Next::End => return settlement.ids.push(progress.id),
            Next::TryAgain => {
                let since = from.failing_since.unwrap_or_else(time::now);
                progress.cursor = Some(TraceCursor {
                    failing_since: Some(since),
                    ..from
                });
                progress.due_after_ms = deliveries::wait_ms(deliveries::backoff(since));
                None
            }
            Next::GoOn(spans) => spans,
            Next::Wait(spans) => {
                let until = |at: SystemTime| at.duration_since(SystemTime::now()).unwrap_or(GATHER);
                let wait = spans.next_showing(to).map_or(Duration::MAX, until);
                progress.due_after_ms = deliveries::wait_ms(wait);
                progress.caught_up = true;
                (spans.last_event() >= WORTH_KEEPING).then_some(spans)
            }
        };
        if let Some(spans) = to_keep {
            self.kept.insert(delivery.run_id, (*spans, Instant::now()));
        }
        settlement.traces.push(progress);
    }
}

impl Export {
    fn new(delivery: Delivery) -> Option<Self> {
        let DeliveryKind::Trace(from) = delivery.kind else {
            return None;
        };
        Some(Self {
            delivery,
            from,
            to: TraceCursor {
                failing_since: None,
                ..from
            },
            spans: Vec::new(),
            next: Next::TryAgain,
        })
    }

    fn take(&mut self, mut spans: Spans, page: ReadEventsResponse) {
        // A deleted run loses its log once another process has exported it.
        let has_no_more = page.events.is_empty();
        self.spans = spans.advance(page.events, &mut self.to);
        if spans.last_event() < page.last_event && !has_no_more {
            if self.spans.is_empty() {
                // Reading alone says nothing of the collector.
                self.to.failing_since = self.from.failing_since;
            }
            self.next = Next::GoOn(Some(Box::new(spans)));
        } else if page.done {
            self.spans.extend(spans.finish(&self.to));
            self.next = Next::End;
        } else {
            self.spans
                .extend(spans.show_open(SystemTime::now(), &mut self.to));
            self.next = Next::Wait(Box::new(spans));
        }
    }

    fn has_failed_too_long(&self) -> bool {
        self.from
            .failing_since
            .is_some_and(|since| time::now() - since > GIVE_UP_AFTER)
    }
}
