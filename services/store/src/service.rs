//! The store's gRPC service.

use std::{sync::Arc, time::Duration};

use retinue_proto::{
    Code, Failure, LOCAL_PRINCIPAL,
    api::{self, RunState},
    mesh::{store_service_server::StoreService, *},
};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    Ledger, Shared, Store,
    db::{self, RunKey, SessionKey},
    reading::{Grounds, run_not_found},
    sessions::bare,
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

    async fn attach(
        &self,
        request: Request<Streaming<AttachRequest>>,
    ) -> Answer<Self::AttachStream> {
        Ok(streams::attach(self.0.clone(), request.into_inner()).into())
    }

    async fn follow(
        &self,
        request: Request<Streaming<FollowRequest>>,
    ) -> Answer<Self::FollowStream> {
        Ok(streams::follow(self.0.clone(), request.into_inner()).into())
    }

    async fn renew_leases(
        &self,
        request: Request<RenewLeasesRequest>,
    ) -> Answer<RenewLeasesResponse> {
        let RenewLeasesRequest { claims, lease_ms } = request.into_inner();
        let verdict = |(claim, cancelled)| {
            let standing = if cancelled {
                Standing::Cancelled
            } else {
                Standing::Lost
            };
            Verdict {
                claim: Some(claim),
                standing: standing.into(),
                ..Verdict::default()
            }
        };
        Ok(RenewLeasesResponse {
            ended: self
                .0
                .db
                .renew(&claims, lease_ms)
                .await?
                .into_iter()
                .map(verdict)
                .collect(),
        }
        .into())
    }

    async fn load_run(&self, request: Request<LoadRunRequest>) -> Answer<LoadRunResponse> {
        let LoadRunRequest {
            tenant,
            run_id,
            viewer,
            include_erased,
        } = request.into_inner();
        let ledger = match self.0.ledger(&run_id).await {
            Err(failure) if failure.code == Code::RunNotFound && include_erased => {
                self.0.any_run_row(&run_id).await?
            }
            found => found?,
        };
        self.0.authorize(&ledger, &tenant, viewer.as_ref()).await?;
        Ok(LoadRunResponse {
            run: Some(ledger.describe()),
            lead: ledger.stored().lead.clone(),
            children: ledger.report(0),
            only_this_turn: viewer
                .is_some_and(|viewer| viewer.principal != ledger.context().owner_of_session()),
        }
        .into())
    }

    async fn find_runs(&self, request: Request<FindRunsRequest>) -> Answer<FindRunsResponse> {
        let FindRunsRequest { tenant, filter } = request.into_inner();
        let filter = filter.unwrap_or_default();
        let found = self.0.mending(|| self.0.db.runs(&tenant, &filter)).await?;
        let summary = |run| api::Run {
            text: String::new(),
            object_json: None,
            ..bare(run).describe()
        };
        let runs = found.items.into_iter().map(summary).collect();
        let page = api::ListRunsResponse {
            runs,
            next_page_token: found.next.unwrap_or_default(),
        };
        Ok(FindRunsResponse { page: Some(page) }.into())
    }

    async fn stop_run(&self, request: Request<StopRunRequest>) -> Answer<StopRunResponse> {
        let StopRunRequest {
            tenant,
            run_id,
            owner,
        } = request.into_inner();
        let viewer = (!owner.is_empty()).then(|| Viewer {
            principal: owner,
            ..Viewer::default()
        });
        self.0
            .authorize(&self.0.run_row(&run_id).await?, &tenant, viewer.as_ref())
            .await?;
        let cancel = |ledger: &mut Ledger, now| {
            ledger.cancel(now);
            ledger.describe()
        };
        let run = self
            .0
            .writer
            .apply(&run_id, cancel)
            .await?
            .ok_or_else(|| run_not_found(&run_id))?;
        self.0.adopt(&run_id).await?;
        Ok(StopRunResponse { run: Some(run) }.into())
    }

    async fn read_events(&self, request: Request<ReadEventsRequest>) -> Answer<ReadEventsResponse> {
        let ReadEventsRequest {
            tenant,
            run_id,
            after_event,
            viewer,
            include_erased,
        } = request.into_inner();
        let run = if include_erased {
            self.0.any_run_row(&run_id).await?
        } else {
            self.0.run_row(&run_id).await?
        };
        let grounds = self.0.authorize(&run, &tenant, viewer.as_ref()).await?;
        // Watching resumes a command's own run. Anybody else's was started under a server's
        // configuration.
        if run.context().principal() == LOCAL_PRINCIPAL {
            self.0.adopt(&run_id).await?;
        }
        let records = if after_event < run.stored().last_event {
            self.0.db.records_of_run(&run_id, after_event).await?
        } else {
            Vec::new()
        };
        let mut page = page_of_events(&run, &records, after_event);
        page.done |= grounds == Grounds::MayDecide;
        Ok(page.into())
    }

    async fn read_first_events(
        &self,
        request: Request<ReadFirstEventsRequest>,
    ) -> Answer<ReadFirstEventsResponse> {
        let run_ids: Vec<_> = request
            .get_ref()
            .run_ids
            .iter()
            .map(String::as_str)
            .collect();
        let mut runs: Vec<_> = self
            .0
            .db
            .ledgers(&run_ids)
            .await?
            .into_iter()
            .map(|loaded| loaded.ledger)
            .collect();
        for run_id in &run_ids {
            if runs.iter().all(|run| run.id() != *run_id) {
                match self.0.db.run(RunKey::Erased(run_id)).await {
                    Err(db::Error::DamagedRun(_)) => {}
                    erased => runs.extend(erased?.map(bare)),
                }
            }
        }
        let records = self.0.db.records_of_runs(&run_ids).await?;
        let pages = runs
            .iter()
            .map(|run| page_of_events(run, records.get(run.id()).map_or(&[], Vec::as_slice), 0));
        Ok(ReadFirstEventsResponse {
            pages: pages.collect(),
        }
        .into())
    }

    async fn read_log(&self, request: Request<ReadLogRequest>) -> Answer<ReadLogResponse> {
        let ReadLogRequest { prefix, skip } = request.into_inner();
        Ok(ReadLogResponse {
            records: self
                .0
                .db
                .records_of(&prefix.unwrap_or_default(), skip)
                .await?,
        }
        .into())
    }

    async fn load_approval(
        &self,
        request: Request<LoadApprovalRequest>,
    ) -> Answer<LoadApprovalResponse> {
        let LoadApprovalRequest {
            tenant,
            approval_id,
        } = request.into_inner();
        let stored = self.0.db.approval(&tenant, &approval_id).await?;
        let stored = stored.ok_or_else(|| {
            Code::ApprovalNotFound.because(format!("there is no approval {approval_id}"))
        })?;
        Ok(LoadApprovalResponse {
            stored: Some(stored),
        }
        .into())
    }

    async fn find_approvals(
        &self,
        request: Request<FindApprovalsRequest>,
    ) -> Answer<FindApprovalsResponse> {
        let FindApprovalsRequest { tenant, filter } = request.into_inner();
        let found = self
            .0
            .db
            .approvals(&tenant, &filter.unwrap_or_default())
            .await?;
        let page = api::ListApprovalsResponse {
            approvals: found.items,
            next_page_token: found.next.unwrap_or_default(),
        };
        Ok(FindApprovalsResponse { page: Some(page) }.into())
    }

    async fn record_decision(
        &self,
        request: Request<RecordDecisionRequest>,
    ) -> Answer<RecordDecisionResponse> {
        let RecordDecisionRequest {
            run_id,
            approval_id,
            decision,
        } = request.into_inner();
        let decide =
            move |ledger: &mut Ledger, now| ledger.decide(&approval_id, decision.clone()?, now);
        let stored = self.0.writer.apply(&run_id, decide).await?.flatten();
        self.0.adopt(&run_id).await?;
        Ok(RecordDecisionResponse { stored }.into())
    }

    async fn load_session(
        &self,
        request: Request<LoadSessionRequest>,
    ) -> Answer<LoadSessionResponse> {
        let LoadSessionRequest {
            tenant,
            session_id,
            owner,
        } = request.into_inner();
        let owner = self.0.session_owner(&tenant, owner, &session_id).await?;
        let last = self
            .0
            .last_run(SessionKey {
                tenant: &tenant,
                owner: &owner,
                id: &session_id,
            })
            .await?;
        let (session, current_run_id) = self.0.describe_session(last).await?;
        Ok(LoadSessionResponse {
            session: Some(session),
            current_run_id,
        }
        .into())
    }

    async fn find_sessions(
        &self,
        request: Request<FindSessionsRequest>,
    ) -> Answer<FindSessionsResponse> {
        let FindSessionsRequest { tenant, filter } = request.into_inner();
        let filter = filter.unwrap_or_default();
        let found = self
            .0
            .mending(|| self.0.db.sessions(&tenant, &filter))
            .await?;
        let mut sessions = Vec::new();
        for last in found.items {
            sessions.push(self.0.describe_session(last).await?.0);
        }
        let page = api::ListSessionsResponse {
            sessions,
            next_page_token: found.next.unwrap_or_default(),
        };
        Ok(FindSessionsResponse { page: Some(page) }.into())
    }

    async fn erase_session(
        &self,
        request: Request<EraseSessionRequest>,
    ) -> Answer<EraseSessionResponse> {
        let EraseSessionRequest {
            tenant,
            session_id,
            owner,
        } = request.into_inner();
        let owner = self.0.session_owner(&tenant, owner, &session_id).await?;
        self.uninterrupted(|store| async move {
            store
                .erase_session(SessionKey {
                    tenant: &tenant,
                    owner: &owner,
                    id: &session_id,
                })
                .await
        })
        .await?;
        Ok(EraseSessionResponse {}.into())
    }

    async fn load_agents(&self, request: Request<LoadAgentsRequest>) -> Answer<LoadAgentsResponse> {
        Ok(self.0.db.agents(&request.get_ref().tenant).await?.into())
    }

    async fn save_agent(&self, request: Request<SaveAgentRequest>) -> Answer<SaveAgentResponse> {
        let SaveAgentRequest {
            tenant,
            agent,
            version,
        } = request.into_inner();
        let agent = agent.unwrap_or_default();
        let saved = self.uninterrupted(|store| async move {
            Ok(store.db.save_agent(&tenant, &agent, version).await?)
        });
        Ok(SaveAgentResponse {
            overtaken: !saved.await?,
        }
        .into())
    }

    async fn remember(&self, request: Request<RememberRequest>) -> Answer<RememberResponse> {
        let RememberRequest { shelf, id, memory } = request.into_inner();
        self.0
            .db
            .remember(
                &self.complete(shelf).await?,
                &id,
                &memory.unwrap_or_default(),
            )
            .await?;
        Ok(RememberResponse {}.into())
    }

    async fn recall(&self, request: Request<RecallRequest>) -> Answer<RecallResponse> {
        let RecallRequest {
            shelf,
            query,
            limit,
        } = request.into_inner();
        let memories = self
            .0
            .db
            .recall(&self.complete(shelf).await?, &query, limit as usize)
            .await?;
        Ok(RecallResponse { memories }.into())
    }

    async fn find_memories(
        &self,
        request: Request<FindMemoriesRequest>,
    ) -> Answer<FindMemoriesResponse> {
        let FindMemoriesRequest { tenant, filter } = request.into_inner();
        let found = self
            .0
            .db
            .memories(&tenant, &filter.unwrap_or_default())
            .await?;
        let page = api::ListMemoriesResponse {
            memories: found.items,
            next_page_token: found.next.unwrap_or_default(),
        };
        Ok(FindMemoriesResponse { page: Some(page) }.into())
    }

    async fn erase_memories(
        &self,
        request: Request<EraseMemoriesRequest>,
    ) -> Answer<EraseMemoriesResponse> {
        let EraseMemoriesRequest { tenant, filter } = request.into_inner();
        let filter = filter.ok_or_else(|| Code::InvalidArgument.because("a filter is required"))?;
        Ok(EraseMemoriesResponse {
            deleted: self.0.db.erase_memories(&tenant, &filter).await? as u32,
        }
        .into())
    }

    async fn claim_deliveries(
        &self,
        request: Request<ClaimDeliveriesRequest>,
    ) -> Answer<ClaimDeliveriesResponse> {
        let request = request.into_inner();
        let among = self.0.duty.among();
        let deliveries = self
            .0
            .db
            .claim_deliveries(
                request.destination(),
                request.limit,
                request.lease_ms,
                &among,
            )
            .await?;
        Ok(ClaimDeliveriesResponse { deliveries }.into())
    }

    async fn await_deliveries(
        &self,
        _: Request<AwaitDeliveriesRequest>,
    ) -> Answer<AwaitDeliveriesResponse> {
        let added = self
            .0
            .options
            .closing
            .run_until_cancelled(self.0.delivery_added.notified());
        tokio::time::timeout(DELIVERY_WAIT, added).await.ok();
        Ok(AwaitDeliveriesResponse {}.into())
    }

    async fn settle_deliveries(
        &self,
        request: Request<SettleDeliveriesRequest>,
    ) -> Answer<SettleDeliveriesResponse> {
        let SettleDeliveriesRequest {
            ids,
            retry_after_ms,
        } = request.into_inner();
        match retry_after_ms {
            Some(wait_ms) => self.0.db.put_off_deliveries(&ids, wait_ms).await?,
            None => {
                self.0.db.delete_deliveries(&ids).await?;
                self.uninterrupted(|store| async move { Ok(store.db.purge_erased_runs().await?) })
                    .await?;
            }
        }
        Ok(SettleDeliveriesResponse {}.into())
    }
}

impl Store {
    /// Does work in a task of its own, so that a caller who hangs up cannot leave a transaction
    /// open.
    async fn uninterrupted<T, F>(&self, work: impl FnOnce(Arc<Shared>) -> F) -> Result<T, Failure>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Failure>> + Send + 'static,
    {
        tokio::spawn(work(self.0.clone()))
            .await
            .map_err(|error| Code::Internal.because(error.to_string()))?
    }

    /// During a rolling upgrade, processes of format 1 name a shelf without its principal.
    async fn complete(&self, shelf: Option<Shelf>) -> Result<Shelf, Failure> {
        let mut shelf =
            shelf.ok_or_else(|| Code::InvalidArgument.because("a shelf is required"))?;
        if let Some(session_id) = shelf.session_id() {
            shelf.principal = self
                .0
                .session_owner(&shelf.tenant, shelf.principal.clone(), session_id)
                .await?;
        } else if let Some(principal) = shelf
            .owner
            .strip_prefix(Shelf::owner_prefix(api::MemoryScope::Principal))
        {
            shelf.principal = principal.to_owned();
        }
        Ok(shelf)
    }
}

fn page_of_events(run: &Ledger, records: &[Record], after_event: u32) -> ReadEventsResponse {
    let (last_event, done) = (
        run.stored().last_event,
        run.stored().state() == RunState::Done,
    );
    // Later events are left out: if one were the run's end, the row that was read would lack its
    // result.
    let wanted = |event: &api::Event| event.number > after_event && event.number <= last_event;
    let events = records
        .iter()
        .flat_map(|record| run.events(record))
        .filter(wanted)
        .collect();
    ReadEventsResponse {
        events,
        last_event,
        done,
        context: Some(run.context().clone()),
    }
}
