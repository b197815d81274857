//! Reading the events of runs.

use std::collections::HashMap;

use retinue_model::{Failure, Record, Run, RunContext, RunId, Tenant, wire};
use retinue_proto::{
    LOCAL_PRINCIPAL, api,
    mesh::{
        ReadEventsRequest, ReadEventsResponse, ReadFirstEventsRequest, ReadFirstEventsResponse,
    },
};

use crate::{
    Shared,
    db::{Lane, RunKey},
    engine::StorageError,
    reading::Grounds,
};

/// A run with more new events is read by itself, a page at a time.
const MAX_EVENTS_AMONG_OTHERS: u32 = 512;

impl Shared {
    pub async fn read_events(
        &self,
        request: ReadEventsRequest,
    ) -> Result<ReadEventsResponse, Failure> {
        let ReadEventsRequest {
            tenant,
            run_id,
            after_event,
            viewer,
            include_erased,
        } = request;
        let run_id = RunId::new(run_id);
        let run = if include_erased {
            self.run_even_if_erased(&run_id).await?
        } else {
            self.run(&run_id).await?
        };
        let grounds = self
            .authorize(&run, &Tenant::new(tenant), viewer.as_ref())
            .await?;
        // Watching resumes a command's own run. Any other was started under a server's
        // configuration.
        if run.context.caller.principal.as_str() == LOCAL_PRINCIPAL {
            self.engine.adopt(&run_id).await?;
        }
        let records = if after_event < run.last_event {
            self.db.records_of_run(run_id.as_str(), after_event).await?
        } else {
            Vec::new()
        };
        let mut page = page_of_events(&run, &records, after_event);
        page.done |= grounds == Grounds::MayDecide;
        Ok(page)
    }

    pub async fn read_first_events(
        &self,
        request: ReadFirstEventsRequest,
    ) -> Result<ReadFirstEventsResponse, Failure> {
        let run_ids: Vec<_> = request.run_ids.into_iter().map(RunId::new).collect();
        let loaded = self
            .db
            .ledgers(Lane::Shared, &Vec::from_iter(&run_ids))
            .await?;
        let mut runs: Vec<_> = loaded
            .iter()
            .map(|loaded| loaded.ledger.run().clone())
            .collect();
        for run_id in &run_ids {
            if runs.iter().all(|run| run.id() != run_id) {
                match self.db.run(RunKey::Erased(run_id)).await {
                    Err(StorageError::DamagedRun(_)) => {}
                    erased => runs.extend(erased?),
                }
            }
        }
        let after_events: HashMap<_, _> = run_ids.iter().zip(request.after_events).collect();
        let after = |run: &Run| after_events.get(run.id()).copied().unwrap_or(0);
        let wanted: Vec<_> = runs
            .iter()
            .filter(|run| run.last_event.saturating_sub(after(run)) <= MAX_EVENTS_AMONG_OTHERS)
            .map(|run| (run.id().as_str(), after(run)))
            .collect();
        let records = self.db.records_of_runs(&wanted).await?;
        let records_of = |run: &Run| {
            records
                .get(run.id().as_str())
                .map_or(&[][..], Vec::as_slice)
        };
        let pages = runs
            .iter()
            .map(|run| page_of_events(run, records_of(run), after(run)));
        Ok(ReadFirstEventsResponse {
            pages: pages.collect(),
        })
    }
}

fn page_of_events(run: &Run, records: &[Record], after_event: u32) -> ReadEventsResponse {
    // Later events are left out: if one were the run's end, the row would lack its result.
    let is_wanted =
        |event: &api::Event| event.number > after_event && event.number <= run.last_event;
    let events = records
        .iter()
        .flat_map(|record| wire::describe_events(run, record));
    ReadEventsResponse {
        events: events.filter(is_wanted).collect(),
        last_event: run.last_event,
        done: run.is_done(),
        context: Some(RunContext::clone(&run.context).into()),
    }
}
