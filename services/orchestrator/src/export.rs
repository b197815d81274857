//! Exporting the spans of finished runs.
//!
//! The commit that ends a run queues this, and it is retried until the collector has taken the
//! spans. So no crash of any process can leave a span without its parent.

use std::time::Duration;

use opentelemetry_sdk::trace::SpanData;
use retinue_mesh::{
    Store, call, deliveries,
    telemetry::{Detail, Tracing},
};
use retinue_model::{Code, Delivery, Failure, Millis, RunContext, wire};
use retinue_proto::{
    mesh::{Destination, ReadEventsRequest, ReadEventsResponse, ReadFirstEventsRequest},
    time,
};
use tokio_util::sync::CancellationToken;

use crate::spans::Spans;

const RUNS_AT_ONCE: u32 = 128;

/// After a batch that was not full, runs gather for this long, since each batch costs the database
/// two commits.
const GATHER: Duration = Duration::from_millis(250);

const SPANS_PER_REQUEST: usize = 512;

/// Recorded content makes spans large, and collectors refuse requests over 4 MiB.
const SPANS_WITH_CONTENT_PER_REQUEST: usize = 16;

/// A collector that stays away must not fill the database.
const GIVE_UP_AFTER: Millis = 24 * 3600 * 1000;

pub(crate) async fn run(store: Store, tracing: Tracing, closing: CancellationToken) {
    let mut healthy = true;
    while let Some(batch) =
        deliveries::next(&store, Destination::Collector, RUNS_AT_ONCE, &closing).await
    {
        let was_full = batch.len() == RUNS_AT_ONCE as usize;
        let outcome = export(&store, &tracing, &batch).await;
        if let Err(cause) = &outcome
            && healthy
        {
            tracing::warn!("cannot export traces, and will keep trying: {cause}");
        }
        healthy = outcome.is_ok();
        let (settled, again): (Vec<_>, Vec<_>) = batch
            .into_iter()
            .partition(|delivery| healthy || time::now() - delivery.created_at > GIVE_UP_AFTER);
        deliveries::finish(&store, &settled).await;
        deliveries::postpone(&store, &again).await;
        if !healthy && closing.is_cancelled() {
            return;
        }
        if !was_full {
            closing
                .run_until_cancelled(tokio::time::sleep(GATHER))
                .await;
        }
    }
}

async fn export(store: &Store, tracing: &Tracing, batch: &[Delivery]) -> Result<(), String> {
    let run_ids = batch
        .iter()
        .map(|delivery| delivery.run_id.to_string())
        .collect();
    let first = call(
        store
            .client()
            .read_first_events(ReadFirstEventsRequest { run_ids }),
    )
    .await
    .map_err(|failure| failure.to_string())?;
    let mut spans = Vec::new();
    for page in first.pages {
        match spans_of(store, page, tracing.detail).await {
            Ok(of_run) => spans.extend(of_run),
            Err(failure) if matches!(failure.code, Code::RunNotFound | Code::DataDamaged) => {}
            Err(failure) => return Err(failure.to_string()),
        }
    }
    let per_request = match tracing.detail {
        Detail::Outline => SPANS_PER_REQUEST,
        Detail::Content => SPANS_WITH_CONTENT_PER_REQUEST,
    };
    while !spans.is_empty() {
        let chunk = spans.split_off(spans.len().saturating_sub(per_request));
        let sent = tokio::time::timeout(deliveries::ATTEMPT_TIMEOUT, tracing.export(chunk)).await;
        sent.map_err(|_| "the collector did not answer".to_owned())?
            .map_err(|error| error.to_string())?;
    }
    Ok(())
}

async fn spans_of(
    store: &Store,
    mut page: ReadEventsResponse,
    detail: Detail,
) -> Result<Vec<SpanData>, Failure> {
    let run: RunContext = wire::required(page.context.take(), "the run")?;
    let Some(mut spans) = Spans::of(&run, detail) else {
        return Ok(Vec::new());
    };
    let mut after_event = 0;
    let mut has_asked_again = false;
    loop {
        // A deleted run loses its log once another process has exported it.
        let is_stuck = page.events.is_empty() && has_asked_again;
        for event in page.events {
            after_event = event.number;
            spans.take(event);
        }
        if after_event >= page.last_event || is_stuck {
            return Ok(spans.finish());
        }
        has_asked_again = true;
        let request = ReadEventsRequest {
            tenant: run.caller.tenant.to_string(),
            run_id: run.id.to_string(),
            after_event,
            viewer: None,
            include_erased: true,
        };
        page = call(store.client().read_events(request)).await?;
    }
}
