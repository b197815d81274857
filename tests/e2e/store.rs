//! The store's contract, on each database.

use std::time::Duration;

use retinue_mesh::{Channel, in_memory};
use retinue_model::{Queue, RunId};
use retinue_proto::{
    api::{FinishReason, ListRunsRequest, StepStart, Subagent},
    mesh::{
        attach_request::Kind as Up, attach_response::Kind as Down, commit::Then,
        store_service_client::StoreServiceClient, *,
    },
};
use retinue_store::{Options, Store};
use sqlx::Executor;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::support::{
    Answer, Asked, Gate, PATIENCE, Reply, Scenario, assert_contains, call, calls, json, say, steps,
    task, until,
};

scenarios![
    a_repeated_commit_is_stored_once,
    a_lease_that_runs_out_fences_its_holder,
    a_child_that_ends_first_keeps_its_parent_from_parking,
    slots_bound_claims_and_older_runs_go_first,
    agents_that_only_some_processes_know_take_turns,
    a_renewal_names_cancelled_claims,
    a_delivery_comes_round_until_it_is_settled,
];

type Client = StoreServiceClient<Channel>;

const LONG_LEASE: u32 = 600_000;

async fn open(s: &Scenario) -> Client {
    let options = Options {
        lease: Duration::from_millis(200),
        runners: retinue_store::Runners::Elsewhere,
        mode: retinue_store::Mode::Serving,
        decision_retention: None,
        retention: None,
        max_active_runs: 100,
        closing: Default::default(),
    };
    StoreServiceClient::new(in_memory(
        Store::open(
            retinue_store::Location {
                url: &s.database(),
                schema: None,
            },
            options,
        )
        .await
        .unwrap()
        .into_service(),
    ))
}

/// Plays a process that runs agents.
struct Process {
    up: mpsc::UnboundedSender<AttachRequest>,
    down: tonic::Streaming<AttachResponse>,
    assigned: Vec<Assignment>,
}

impl Process {
    async fn attach(client: &Client, slots: u32, lease_ms: u32) -> Self {
        let queues = vec![Queue::leads("a").into(), "children".to_owned()];
        Self::attach_for(client, queues, slots, lease_ms).await
    }

    async fn attach_for(client: &Client, queues: Vec<String>, slots: u32, lease_ms: u32) -> Self {
        let (up, requests) = mpsc::unbounded_channel();
        let down = client
            .clone()
            .attach(UnboundedReceiverStream::new(requests))
            .await
            .unwrap()
            .into_inner();
        let mut process = Self {
            up,
            down,
            assigned: Vec::new(),
        };
        process
            .request(Up::Offer(Offer {
                format: 0,
                process: fastrand::u64(1..),
                queues,
                slots,
                lease_ms,
                held: Vec::new(),
            }))
            .await;
        process
    }

    async fn receive(&mut self) -> Option<Down> {
        let message = tokio::time::timeout(PATIENCE, self.down.message())
            .await
            .unwrap()
            .unwrap()
            .unwrap();
        if let Some(Down::Assignment(assignment)) = &message.kind {
            self.assigned.push((**assignment).clone());
        }
        message.kind.filter(|_| message.id != 0)
    }

    async fn request(&mut self, kind: Up) -> Down {
        self.up
            .send(AttachRequest {
                id: 1,
                kind: Some(kind),
            })
            .unwrap();
        loop {
            if let Some(reply) = self.receive().await {
                return reply;
            }
        }
    }

    async fn assignment(&mut self) -> Assignment {
        // A process that has not been heard from for a second is given nothing.
        self.request(Up::Ping(Ping {})).await;
        while self.assigned.is_empty() {
            self.receive().await;
        }
        self.assigned.remove(0)
    }

    async fn start(&mut self, run_webhooks: &[&str]) -> String {
        self.start_agent("a", run_webhooks).await
    }

    async fn start_agent(&mut self, agent: &str, run_webhooks: &[&str]) -> String {
        let caller = Some(Caller {
            tenant: "t".to_owned(),
            ..Caller::default()
        });
        let run_webhooks = run_webhooks.iter().map(|name| (*name).to_owned()).collect();
        let context = RunContext {
            id: RunId::generate().into(),
            caller,
            agent: agent.to_owned(),
            run_webhooks,
            ..RunContext::default()
        };
        let Down::Started(run) = self
            .request(Up::Start(Box::new(NewRun {
                context: Some(context),
                opening: Some(Opening::default()),
                ..NewRun::default()
            })))
            .await
        else {
            panic!("refused")
        };
        run.id
    }

    /// Commits one entry along with `commit`.
    async fn commit(&mut self, of: &Assignment, sequence: u32, commit: Commit) -> Verdict {
        let entries = vec![Entry {
            at: 1,
            input_is_in_record: false,
            kind: Some(entry::Kind::StepBegan(StepStart {
                step: sequence,
                ..StepStart::default()
            })),
        }];
        let Down::Verdict(verdict) = self
            .request(Up::Commit(Box::new(Commit {
                claim: of.claim.clone(),
                sequence,
                entries,
                ..commit
            })))
            .await
        else {
            panic!("refused")
        };
        verdict
    }
}

fn ending() -> Commit {
    Commit {
        then: Some(Then::End(Outcome {
            finish_reason: FinishReason::Stop.into(),
            ..Outcome::default()
        })),
        ..Commit::default()
    }
}

fn spawning(count: u32) -> Commit {
    let spawn = |number| {
        let subagent = Some(Subagent {
            tool_call_id: format!("call{number}"),
            ..Subagent::default()
        });
        let brief = Brief {
            queue: "children".to_owned(),
            conversation: RunId::generate().into(),
            subagent,
            ..Brief::default()
        };
        Spawn {
            brief: Some(brief),
            opening: Some(Opening::default()),
            length: 0,
        }
    };
    Commit {
        spawns: (0..count).map(spawn).collect(),
        ..Commit::default()
    }
}

async fn event_numbers(client: &Client, run_id: String) -> Vec<u32> {
    let page = client
        .clone()
        .read_events(ReadEventsRequest {
            tenant: "t".to_owned(),
            run_id,
            after_event: 0,
            ..Default::default()
        })
        .await
        .unwrap();
    page.into_inner()
        .events
        .iter()
        .map(|event| event.number)
        .collect()
}

async fn a_repeated_commit_is_stored_once(s: Scenario) {
    let client = open(&s).await;
    let mut process = Process::attach(&client, 1, LONG_LEASE).await;
    let run = process.start(&[]).await;
    let lead = process.assignment().await;
    let first = process.commit(&lead, 1, Commit::default()).await;
    assert_eq!(
        (
            first.standing(),
            &process.commit(&lead, 1, Commit::default()).await
        ),
        (Standing::Held, &first)
    );
    assert_eq!(
        process.commit(&lead, 2, ending()).await.standing(),
        Standing::Released
    );
    assert_ne!(
        process.commit(&lead, 2, ending()).await.standing(),
        Standing::Held
    );
    assert_eq!(event_numbers(&client, run).await, [1, 2, 3, 4]);
}

async fn a_lease_that_runs_out_fences_its_holder(s: Scenario) {
    let mut client = open(&s).await;
    let mut silent = Process::attach(&client, 1, 100).await;
    let run = silent.start(&[]).await;
    let stale = silent.assignment().await;
    let mut heir = Process::attach(&client, 1, LONG_LEASE).await;
    let current = heir.assignment().await;

    assert_eq!(
        silent.commit(&stale, 1, ending()).await.standing(),
        Standing::Lost
    );
    let claims = [&stale, &current]
        .map(|assignment| assignment.claim.clone().unwrap())
        .to_vec();
    let ended = client
        .renew_leases(RenewLeasesRequest {
            claims,
            lease_ms: LONG_LEASE,
        })
        .await
        .unwrap()
        .into_inner()
        .ended;
    assert_eq!(
        ended,
        [Verdict {
            claim: stale.claim,
            standing: Standing::Lost.into(),
            ..Verdict::default()
        }]
    );
    assert_eq!(event_numbers(&client, run).await, [1]);
}

async fn a_child_that_ends_first_keeps_its_parent_from_parking(s: Scenario) {
    let mut process = Process::attach(&open(&s).await, 2, LONG_LEASE).await;
    process.start(&[]).await;
    let lead = process.assignment().await;
    process.commit(&lead, 1, spawning(1)).await;
    let child = process.assignment().await;
    process.commit(&child, 1, ending()).await;
    let park = |read_signal| Commit {
        read_signal,
        then: Some(Then::Park(Wait::default())),
        ..Commit::default()
    };
    let refused = process.commit(&lead, 2, park(0)).await;
    assert_eq!(
        (refused.standing(), refused.signals.len()),
        (Standing::Held, 1)
    );
    assert_eq!(
        process
            .commit(&lead, 3, park(refused.signals[0].number))
            .await
            .standing(),
        Standing::Released
    );
}

async fn slots_bound_claims_and_older_runs_go_first(s: Scenario) {
    let mut process = Process::attach(&open(&s).await, 1, LONG_LEASE).await;
    let mut waiting = vec![process.start(&[]).await, process.start(&[]).await];
    for _ in 0..4 {
        waiting.push(process.start(&[]).await);
        let oldest = process.assignment().await;
        assert_eq!(
            (oldest.run.clone().unwrap().id, process.assigned.len()),
            (waiting.remove(0), 0)
        );
        process.commit(&oldest, 1, ending()).await;
    }
}

async fn agents_that_only_some_processes_know_take_turns(s: Scenario) {
    let client = open(&s).await;
    let _old = Process::attach(&client, 0, LONG_LEASE).await;
    let queues = ["b", "z"].map(|agent| Queue::leads(agent).into()).to_vec();
    let mut new = Process::attach_for(&client, queues, 1, LONG_LEASE).await;
    for agent in ["z", "z", "z", "b", "b"] {
        new.start_agent(agent, &[]).await;
    }
    let mut order = String::new();
    for _ in 0..5 {
        let next = new.assignment().await;
        order += &next.run.as_ref().unwrap().agent;
        new.commit(&next, 1, ending()).await;
    }
    assert_eq!(order, "zzbzb");
}

async fn a_renewal_names_cancelled_claims(s: Scenario) {
    let mut client = open(&s).await;
    let mut process = Process::attach(&client, 1, LONG_LEASE).await;
    let run_id = process.start(&[]).await;
    let lead = process.assignment().await;
    client
        .stop_run(StopRunRequest {
            tenant: "t".to_owned(),
            run_id,
            ..Default::default()
        })
        .await
        .unwrap();
    let renewal = RenewLeasesRequest {
        claims: Vec::from_iter(lead.claim.clone()),
        lease_ms: LONG_LEASE,
    };
    assert_eq!(
        client.renew_leases(renewal).await.unwrap().get_ref().ended[0].standing(),
        Standing::Cancelled
    );
    assert_eq!(
        process.commit(&lead, 1, ending()).await.standing(),
        Standing::Cancelled
    );
}

async fn a_delivery_comes_round_until_it_is_settled(s: Scenario) {
    let mut client = open(&s).await;
    let mut process = Process::attach(&client, 1, LONG_LEASE).await;
    process.start(&["hook"]).await;
    let lead = process.assignment().await;
    process.commit(&lead, 1, ending()).await;
    let claimer = client.clone();
    let claim = async |lease_ms| {
        let request = ClaimDeliveriesRequest {
            follows_cursors: true,
            destination: Destination::Webhook.into(),
            limit: 10,
            lease_ms,
        };
        claimer
            .clone()
            .claim_deliveries(request)
            .await
            .unwrap()
            .into_inner()
            .deliveries
    };
    let ids = vec![claim(0).await[0].id.clone()];
    assert_eq!(
        (claim(LONG_LEASE).await.len(), claim(0).await.len()),
        (1, 0)
    );
    client
        .settle_deliveries(SettleDeliveriesRequest {
            traces: Vec::new(),
            ids: ids.clone(),
            retry_after_ms: Some(0),
        })
        .await
        .unwrap();
    assert_eq!(claim(0).await.len(), 1);
    client
        .settle_deliveries(SettleDeliveriesRequest {
            traces: Vec::new(),
            ids,
            retry_after_ms: None,
        })
        .await
        .unwrap();
    assert_eq!(claim(0).await, []);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn replicas_that_start_together_migrate_once() {
    let s = Scenario::on_postgres().await;
    for mut replica in futures::future::join_all((0..4).map(|_| open(&s))).await {
        replica
            .find_runs(FindRunsRequest {
                tenant: "t".to_owned(),
                filter: Some(ListRunsRequest::default()),
            })
            .await
            .unwrap();
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn replicas_that_write_one_run_at_once_lose_nothing() {
    let s = Scenario::on_postgres().await;
    let first = open(&s).await;
    let second = open(&s).await;
    let mut here = Process::attach(&first, 1, LONG_LEASE).await;
    let mut there = Process::attach(&second, 1, LONG_LEASE).await;
    let run = here.start(&[]).await;
    let lead = here.assignment().await;
    here.commit(&lead, 1, spawning(1)).await;
    let child = there.assignment().await;
    let write = async |process: &mut Process, task| {
        for sequence in 2..52 {
            assert_eq!(
                process
                    .commit(task, sequence, Commit::default())
                    .await
                    .standing(),
                Standing::Held
            );
        }
    };
    tokio::join!(write(&mut here, &lead), write(&mut there, &child));
    assert_eq!(
        event_numbers(&second, run).await,
        (1..=102).collect::<Vec<_>>()
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn work_streams_and_cancellations_cross_replicas() {
    let mut s = Scenario::on_postgres().await;
    s.lease = "1h";
    s.tool_with("stuck", json!({}), |_| {
        Gate::default().then(Answer::plain("never"))
    });
    let child = |asked: &Asked| {
        if asked.input() == "hang" {
            calls([call("stuck", json!({}))])
        } else {
            say("ok")
        }
    };
    s.agent("a", json!({ "tools": ["stuck"] }), child);
    s.agent("lead", json!({ "subagents": ["a"] }), |asked| {
        if asked.step == 0 {
            calls(vec![task("a", asked.input()); 20])
        } else {
            say("done")
        }
    });
    s.add("store").await;
    s.add("worker").await;
    let workers_store = s.take("store");
    for role in ["store", "approvals", "orchestrator"] {
        s.add(role).await;
    }
    s.servers.push(workers_store);
    s.add("gateway").await;

    assert_eq!(
        s.chat("quick")
            .await
            .assert_answers("done")
            .of("tool.done")
            .len(),
        20
    );
    let run = s.start_run("hang").await;
    let in_flight = s.until_hit("stuck", 20).await;
    s.rpc("RunService/CancelRun", json!({ "runId": run })).await;
    until("the calls to be dropped", async || {
        in_flight
            .iter()
            .all(|hit| hit.over.is_cancelled())
            .then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn one_process_on_postgres_outlives_its_connections() {
    let mut s = Scenario::on_postgres().await;
    s.mesh = false;
    let gate = Gate::default();
    s.agent("lead", json!({}), steps([gate.then(say("done"))]));
    let mut response = s.open_chat("go").await;
    Reply::read_until(&mut response, "step.start").await;
    let cut = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = \
        current_database() AND pid <> pg_backend_pid()";
    s.postgres
        .as_ref()
        .unwrap()
        .connect()
        .await
        .execute(cut)
        .await
        .unwrap();
    gate.open();
    assert_contains(Reply::read(response).await.done(), r#""text":"done""#);
    assert_eq!(s.asked("lead").len(), 1);
}
