//! Telling webhooks of new approvals and finished runs, as the Standard Webhooks specification
//! says.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use http::StatusCode;
use opentelemetry::{KeyValue, global, metrics::Counter};
use retinue_config::Webhook;
use retinue_mesh::{Permit, Store, call, deliveries, lock, web};
use retinue_model::{Code, Delivery, DeliveryKind, Failure, Millis, wire};
use retinue_proto::{
    api, json,
    mesh::{Destination, LoadRunRequest, SettleDeliveriesRequest},
    time,
};
use serde_json::json;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::signing::sign;

const PER_CLAIM: u32 = 32;

/// Attempts overlap, so that an endpoint that hangs does not hold up the others.
const IN_FLIGHT: usize = 256;

/// Long enough for an endpoint that fails on a Friday.
const GIVE_UP_AFTER: Millis = 3 * 24 * 3600 * 1000;

/// A `Retry-After` beyond this is taken for a mistake.
const LONGEST_PAUSE: Duration = Duration::from_hours(6);

/// After this long, an endpoint that was gone is asked again, since nothing else can revive it.
const GONE_FOR: Duration = Duration::from_hours(1);

struct Sender {
    store: Store,
    endpoints: HashMap<String, Endpoint>,
    abandoned: Counter<u64>,
}

struct Endpoint {
    webhook: Webhook,
    wish: Mutex<Wish>,
}

/// What an endpoint has asked of this process.
#[derive(Clone, Copy)]
enum Wish {
    Nothing,
    PauseUntil(Instant),
    /// It has answered 410.
    NoMoreUntil(Instant),
}

enum Unsent {
    Failed(String),
    /// Its endpoint has asked to be left alone for now.
    Paused,
    Unwanted,
}

pub(crate) async fn run(
    webhooks: HashMap<String, Webhook>,
    store: Store,
    closing: CancellationToken,
) {
    let sender = Arc::new(Sender::new(webhooks, store.clone()));
    let mut attempts = JoinSet::new();
    while let Some(batch) =
        deliveries::next(&store, Destination::Webhook, PER_CLAIM, &closing).await
    {
        for delivery in batch {
            attempts.spawn(sender.clone().attempt(delivery));
        }
        while attempts.try_join_next().is_some() {}
        while attempts.len() > IN_FLIGHT {
            attempts.join_next().await;
        }
    }
    attempts.join_all().await;
}

impl Sender {
    fn new(webhooks: HashMap<String, Webhook>, store: Store) -> Self {
        let abandoned = global::meter("retinue")
            .u64_counter("retinue.webhook.abandoned")
            .with_description("Deliveries that were given up")
            .build();
        let mut endpoints = HashMap::new();
        for (name, webhook) in webhooks {
            // Prometheus sees no increase in a series that begins at 1.
            abandoned.add(0, &[KeyValue::new("webhook", name.clone())]);
            endpoints.insert(
                name,
                Endpoint {
                    webhook,
                    wish: Mutex::new(Wish::Nothing),
                },
            );
        }
        Self {
            store,
            endpoints,
            abandoned,
        }
    }

    async fn attempt(self: Arc<Self>, delivery: Delivery) {
        let Some(name) = delivery.webhook() else {
            return;
        };
        let endpoint = self.endpoints.get(name);
        let outcome = match endpoint {
            Some(endpoint) => endpoint.deliver(&self.store, &delivery).await,
            // It may be new in a rollout.
            None => Err(Unsent::Failed(
                "it is not in this process's configuration".to_owned(),
            )),
        };
        let is_too_old = time::now() - delivery.created_at > GIVE_UP_AFTER;
        let mut settlement = SettleDeliveriesRequest {
            ids: vec![delivery.id.clone()],
            ..SettleDeliveriesRequest::default()
        };
        match outcome {
            Ok(()) => {}
            Err(Unsent::Unwanted) => {
                self.abandon(name, &delivery, "it has answered 410 Gone in the last hour")
            }
            Err(_) if is_too_old => self.abandon(name, &delivery, "it has failed for three days"),
            Err(unsent) => {
                if let Unsent::Failed(cause) = unsent {
                    tracing::warn!("webhook `{name}` will be tried again: {cause}");
                }
                let pause = endpoint.map_or(Duration::ZERO, Endpoint::pause_left);
                let wait = deliveries::backoff(delivery.created_at).max(pause);
                settlement.retry_after_ms = Some(deliveries::wait_ms(wait));
            }
        }
        deliveries::settle(&self.store, settlement).await;
    }

    fn abandon(&self, name: &str, delivery: &Delivery, cause: &str) {
        tracing::error!(
            run_id = delivery.run_id.as_str(),
            webhook_id = delivery.id,
            "giving up a delivery to webhook `{name}`: {cause}"
        );
        self.abandoned
            .add(1, &[KeyValue::new("webhook", name.to_owned())]);
    }
}

impl Endpoint {
    async fn deliver(&self, store: &Store, delivery: &Delivery) -> Result<(), Unsent> {
        if matches!(*lock(&self.wish), Wish::NoMoreUntil(until) if Instant::now() < until) {
            return Err(Unsent::Unwanted);
        }
        if !self.pause_left().is_zero() {
            return Err(Unsent::Paused);
        }
        let sent = send(&self.webhook, store, delivery).await;
        let Some(response) = sent.map_err(Unsent::Failed)? else {
            return Ok(());
        };
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let mut wish = lock(&self.wish);
        if status == StatusCode::GONE {
            *wish = Wish::NoMoreUntil(Instant::now() + GONE_FOR);
            return Err(Unsent::Unwanted);
        }
        let is_gone = matches!(*wish, Wish::NoMoreUntil(until) if Instant::now() < until);
        if let Some(pause) = web::retry_after(response.headers())
            && !is_gone
        {
            *wish = Wish::PauseUntil(Instant::now() + pause.min(LONGEST_PAUSE));
        }
        Err(Unsent::Failed(format!("HTTP {}", status.as_u16())))
    }

    fn pause_left(&self) -> Duration {
        match *lock(&self.wish) {
            Wish::PauseUntil(until) => until.saturating_duration_since(Instant::now()),
            Wish::Nothing | Wish::NoMoreUntil(_) => Duration::ZERO,
        }
    }
}

/// `None` if the run is gone, so that there is nothing to tell.
async fn send(
    webhook: &Webhook,
    store: &Store,
    delivery: &Delivery,
) -> Result<Option<reqwest::Response>, String> {
    let (kind, data) = match &delivery.kind {
        DeliveryKind::Approval { approval, .. } => {
            (Webhook::APPROVAL_REQUESTED, json::to_value(&**approval))
        }
        DeliveryKind::RunEnd { .. } | DeliveryKind::Trace(_) => {
            match load_run(store, delivery).await {
                Ok(run) => (Webhook::RUN_DONE, json::to_value(&run)),
                Err(failure) if failure.code == Code::RunNotFound => return Ok(None),
                Err(failure) => return Err(failure.message),
            }
        }
    };
    let happened = time::timestamp(delivery.created_at).to_string();
    let body = json!({
        "type": kind,
        "timestamp": happened,
        "tenant": delivery.tenant.as_str(),
        "data": data,
    })
    .to_string();
    let sent_at = (time::now() / 1000).to_string();
    let signature = sign(webhook, &format!("{}.{sent_at}.{body}", delivery.id))?;
    let request = web::post(webhook.url.clone())?
        .header("webhook-id", &delivery.id)
        .header("webhook-timestamp", sent_at)
        .header("webhook-signature", signature)
        .timeout(deliveries::ATTEMPT_TIMEOUT);
    #[expect(
        clippy::disallowed_methods,
        reason = "a webhook is no effect of a task"
    )]
    let permit = Permit::without_lease();
    let response = request.body(body).send(permit).await;
    response
        .map(Some)
        .map_err(|error| web::unanswered(&webhook.url, error))
}

async fn load_run(store: &Store, delivery: &Delivery) -> Result<api::Run, Failure> {
    let request = LoadRunRequest {
        tenant: delivery.tenant.to_string(),
        run_id: delivery.run_id.to_string(),
        viewer: None,
        include_erased: true,
    };
    let loaded = call(store.client().load_run(request)).await?;
    Ok(wire::required(loaded.run, "the run")?)
}
