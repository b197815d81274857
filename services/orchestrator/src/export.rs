//! Exporting the spans of finished runs.
//!
//! The commit that ends a run queues this, and it is retried until the collector has taken the
//! spans. So no crash of any process can leave a span without its parent.

use std::time::Duration;

use opentelemetry_sdk::trace::SpanData;
use retinue_mesh::{Store, deliveries, rpc, telemetry::Tracing};
use retinue_proto::{
    Code, Failure,
    mesh::{Delivery, Destination, ReadEventsRequest, ReadEventsResponse, ReadFirstEventsRequest},
    time::{self, Millis},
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
        if let (true, Err(cause)) = (healthy, &outcome) {
            tracing::warn!("cannot export traces, and will keep trying: {cause}");
        }
        healthy = outcome.is_ok();
        let (settled, again): (Vec<_>, Vec<_>) = batch
            .into_iter()
            .partition(|delivery| healthy || time::now() - delivery.created_at > GIVE_UP_AFTER);
        deliveries::settle(&store, &settled, true).await;
        deliveries::settle(&store, &again, false).await;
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
        .map(|delivery| delivery.run_id.clone())
        .collect();
    let first = rpc!(store, read_first_events, ReadFirstEventsRequest { run_ids })
        .await
        .map_err(|failure| failure.to_string())?;
    let mut spans = Vec::new();
    for page in first.pages {
        match spans_of(store, page, tracing.content).await {
            Err(failure) if !matches!(failure.code, Code::RunNotFound | Code::DataDamaged) => {
                return Err(failure.to_string());
            }
            read => spans.extend(read.unwrap_or_default()),
        }
    }
    let per_request = if tracing.content {
        SPANS_WITH_CONTENT_PER_REQUEST
    } else {
        SPANS_PER_REQUEST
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
    content: bool,
) -> Result<Vec<SpanData>, Failure> {
    let run = page.context.take().unwrap_or_default();
    let (run_id, tenant) = (
        run.id.clone(),
        run.caller.clone().unwrap_or_default().tenant,
    );
    let (mut spans, mut after_event) = (Spans::new(run, content), 0);
    // A deleted run loses its log once another process has exported it.
    let mut asked_again = false;
    loop {
        let is_stuck = page.events.is_empty() && asked_again;
        after_event = page.events.last().map_or(after_event, |event| event.number);
        page.events.into_iter().for_each(|event| spans.take(event));
        if after_event >= page.last_event || is_stuck {
            return Ok(spans.finish());
        }
        asked_again = true;
        page = rpc!(
            store,
            read_events,
            ReadEventsRequest {
                tenant: tenant.clone(),
                run_id: run_id.clone(),
                after_event,
                viewer: None,
                include_erased: true
            }
        )
        .await?;
    }
}
