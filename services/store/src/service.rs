//! The store's gRPC service.

use std::time::Duration;

use retinue_proto::{
    Code, Failure,
    api::{self, RunState},
    mesh::{store_service_server::StoreService, *},
    page,
};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    Ledger, Store,
    db::{self, RunKey},
    sessions::{bare, run_not_found},
    streams::{self, Outgoing},
};

type Answer<T> = Result<Response<T>, Status>;

/// Deliveries that other stores add, or that are due again, are found this often.
const DELIVERY_WAIT: Duration = Duration::from_secs(1);

impl From<db::Error> for Status {
    fn from(error: db::Error) -> Self {
        Failure::from(error).into()
    }
}

#[tonic::async_trait]
impl StoreService for Store {
    type AttachStream = Outgoing<AttachResponse>;
    type FollowStream = Outgoing<FollowResponse>;

    async fn attach(&self, request: Request<Streaming<AttachRequest>>) -> Answer<Self::AttachStream> {
        Ok(streams::attach(self.0.clone(), request.into_inner()).into())
    }

    async fn follow(&self, request: Request<Streaming<FollowRequest>>) -> Answer<Self::FollowStream> {
        Ok(streams::follow(self.0.clone(), request.into_inner()).into())
    }

    async fn renew_leases(&self, request: Request<RenewLeasesRequest>) -> Answer<RenewLeasesResponse> {
        let RenewLeasesRequest { claims, lease_ms } = request.into_inner();
        let verdict = |(claim, cancelled)| {
            let standing = if cancelled { Standing::Cancelled } else { Standing::Lost };
            Verdict { claim: Some(claim), standing: standing.into(), ..Verdict::default() }
        };
        Ok(RenewLeasesResponse { ended: self.0.db.renew(&claims, lease_ms).await?.into_iter().map(verdict).collect() }
            .into())
    }

    async fn load_run(&self, request: Request<LoadRunRequest>) -> Answer<LoadRunResponse> {
        let LoadRunRequest { tenant, run_id } = request.into_inner();
        let ledger = self.0.ledger(&tenant, &run_id).await?;
        Ok(LoadRunResponse {
            run: Some(ledger.describe()),
            lead: ledger.stored().lead.clone(),
            children: ledger.report(0),
        }
        .into())
    }

    async fn find_runs(&self, request: Request<FindRunsRequest>) -> Answer<FindRunsResponse> {
        let FindRunsRequest { tenant, filter } = request.into_inner();
        let found = self.0.db.runs(&tenant, &filter.unwrap_or_default()).await?;
        let summary = |run| api::Run { text: String::new(), object_json: None, ..bare(run).describe() };
        let runs: Vec<_> = found.items.into_iter().map(summary).collect();
        let next_page_token = token(found.more, &runs, |run| &run.id);
        Ok(FindRunsResponse { page: Some(api::ListRunsResponse { runs, next_page_token }) }.into())
    }

    async fn stop_run(&self, request: Request<StopRunRequest>) -> Answer<StopRunResponse> {
        let StopRunRequest { tenant, run_id } = request.into_inner();
        self.0.db.run(&tenant, RunKey::Id(&run_id)).await?.ok_or_else(|| run_not_found(&run_id))?;
        let cancel = |ledger: &mut Ledger, now| {
            ledger.cancel(now);
            ledger.describe()
        };
        let run = self.0.writer.apply(&run_id, cancel).await?.ok_or_else(|| run_not_found(&run_id))?;
        Ok(StopRunResponse { run: Some(run) }.into())
    }

    async fn read_events(&self, request: Request<ReadEventsRequest>) -> Answer<ReadEventsResponse> {
        let ReadEventsRequest { tenant, run_id, after_event } = request.into_inner();
        let run = bare(self.0.db.run(&tenant, RunKey::Id(&run_id)).await?.ok_or_else(|| run_not_found(&run_id))?);
        let records = if after_event < run.stored().last_event {
            self.0.db.records_of_run(&run_id, after_event).await?
        } else {
            Vec::new()
        };
        Ok(page_of_events(&run, &records, after_event).into())
    }

    async fn read_first_events(&self, request: Request<ReadFirstEventsRequest>) -> Answer<ReadFirstEventsResponse> {
        let run_ids: Vec<_> = request.get_ref().run_ids.iter().map(String::as_str).collect();
        let (runs, records) = (self.0.db.ledgers(&run_ids).await?, self.0.db.records_of_runs(&run_ids).await?);
        let pages = runs.iter().map(|run| page_of_events(run, records.get(run.id()).map_or(&[], Vec::as_slice), 0));
        Ok(ReadFirstEventsResponse { pages: pages.collect() }.into())
    }

    async fn read_log(&self, request: Request<ReadLogRequest>) -> Answer<ReadLogResponse> {
        let ReadLogRequest { prefix, skip } = request.into_inner();
        Ok(ReadLogResponse { records: self.0.db.records_of(&prefix.unwrap_or_default(), skip).await? }.into())
    }

    async fn load_approval(&self, request: Request<LoadApprovalRequest>) -> Answer<LoadApprovalResponse> {
        let LoadApprovalRequest { tenant, approval_id } = request.into_inner();
        let stored = self.0.db.approval(&tenant, &approval_id).await?;
        let stored =
            stored.ok_or_else(|| Code::ApprovalNotFound.because(format!("there is no approval {approval_id}")))?;
        Ok(LoadApprovalResponse { stored: Some(stored) }.into())
    }

    async fn find_approvals(&self, request: Request<FindApprovalsRequest>) -> Answer<FindApprovalsResponse> {
        let FindApprovalsRequest { tenant, filter } = request.into_inner();
        let found = self.0.db.approvals(&tenant, &filter.unwrap_or_default()).await?;
        let approvals: Vec<_> = found.items.into_iter().filter_map(|stored| stored.approval).collect();
        let next_page_token = token(found.more, &approvals, |approval| &approval.id);
        Ok(FindApprovalsResponse { page: Some(api::ListApprovalsResponse { approvals, next_page_token }) }.into())
    }

    async fn record_decision(&self, request: Request<RecordDecisionRequest>) -> Answer<RecordDecisionResponse> {
        let RecordDecisionRequest { run_id, approval_id, decision } = request.into_inner();
        let decide = move |ledger: &mut Ledger, now| ledger.decide(&approval_id, decision.clone()?, now);
        Ok(RecordDecisionResponse { stored: self.0.writer.apply(&run_id, decide).await?.flatten() }.into())
    }

    async fn load_session(&self, request: Request<LoadSessionRequest>) -> Answer<LoadSessionResponse> {
        let LoadSessionRequest { tenant, session_id } = request.into_inner();
        let (session, current_run_id) =
            self.0.describe_session(&tenant, self.0.last_run(&tenant, &session_id).await?).await?;
        Ok(LoadSessionResponse { session: Some(session), current_run_id }.into())
    }

    async fn find_sessions(&self, request: Request<FindSessionsRequest>) -> Answer<FindSessionsResponse> {
        let FindSessionsRequest { tenant, filter } = request.into_inner();
        let filter = filter.unwrap_or_default();
        let found = self.0.db.sessions(&tenant, &filter.page_token, page::size(filter.page_size)).await?;
        let mut sessions = Vec::new();
        for last in found.items {
            sessions.push(self.0.describe_session(&tenant, last).await?.0);
        }
        let next_page_token = token(found.more, &sessions, |session| &session.id);
        Ok(FindSessionsResponse { page: Some(api::ListSessionsResponse { sessions, next_page_token }) }.into())
    }

    async fn erase_session(&self, request: Request<EraseSessionRequest>) -> Answer<EraseSessionResponse> {
        let (store, EraseSessionRequest { tenant, session_id }) = (self.0.clone(), request.into_inner());
        // A task of its own, so that a caller who hangs up cannot leave the transaction open.
        let erased = tokio::spawn(async move { store.erase_session(&tenant, &session_id).await });
        erased.await.map_err(|error| Code::Internal.because(error.to_string()))??;
        Ok(EraseSessionResponse {}.into())
    }

    async fn load_agents(&self, request: Request<LoadAgentsRequest>) -> Answer<LoadAgentsResponse> {
        Ok(LoadAgentsResponse { agents: self.0.db.agents(&request.get_ref().tenant).await? }.into())
    }

    async fn save_agent(&self, request: Request<SaveAgentRequest>) -> Answer<SaveAgentResponse> {
        let SaveAgentRequest { tenant, agent } = request.into_inner();
        self.0.db.save_agent(&tenant, &agent.unwrap_or_default()).await?;
        Ok(SaveAgentResponse {}.into())
    }

    async fn remember(&self, request: Request<RememberRequest>) -> Answer<RememberResponse> {
        let RememberRequest { shelf, id, memory } = request.into_inner();
        self.0.db.remember(&shelf.unwrap_or_default(), &id, &memory.unwrap_or_default()).await?;
        Ok(RememberResponse {}.into())
    }

    async fn recall(&self, request: Request<RecallRequest>) -> Answer<RecallResponse> {
        let RecallRequest { shelf, query, limit } = request.into_inner();
        Ok(RecallResponse { memories: self.0.db.recall(&shelf.unwrap_or_default(), &query, limit as usize).await? }
            .into())
    }

    async fn claim_deliveries(&self, request: Request<ClaimDeliveriesRequest>) -> Answer<ClaimDeliveriesResponse> {
        let request = request.into_inner();
        let deliveries = self.0.db.claim_deliveries(request.destination(), request.limit, request.lease_ms).await?;
        Ok(ClaimDeliveriesResponse { deliveries }.into())
    }

    async fn await_deliveries(&self, _: Request<AwaitDeliveriesRequest>) -> Answer<AwaitDeliveriesResponse> {
        let added = self.0.options.closing.run_until_cancelled(self.0.delivery_added.notified());
        tokio::time::timeout(DELIVERY_WAIT, added).await.ok();
        Ok(AwaitDeliveriesResponse {}.into())
    }

    async fn settle_deliveries(&self, request: Request<SettleDeliveriesRequest>) -> Answer<SettleDeliveriesResponse> {
        let SettleDeliveriesRequest { ids, retry_after_ms } = request.into_inner();
        self.0.db.settle_deliveries(&ids, retry_after_ms).await?;
        Ok(SettleDeliveriesResponse {}.into())
    }
}

fn page_of_events(run: &Ledger, records: &[Record], after_event: u32) -> ReadEventsResponse {
    let (last_event, done) = (run.stored().last_event, run.stored().state() == RunState::Done);
    // Later events are left out: if one were the run's end, the row that was read would lack its result.
    let wanted = |event: &api::Event| event.number > after_event && event.number <= last_event;
    let events = records.iter().flat_map(|record| run.events(record)).filter(wanted).collect();
    ReadEventsResponse { events, last_event, done, context: Some(run.context().clone()) }
}

/// A page's token is the key of its last item.
fn token<T>(more: bool, items: &[T], key: impl Fn(&T) -> &String) -> String {
    items.last().filter(|_| more).map(key).cloned().unwrap_or_default()
}
