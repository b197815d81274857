//! The routes that every process has for those who run it: probes, metrics, and the signal to scale
//! workers by.

use anyhow::anyhow;
use axum::{
    Router,
    extract::{Path, Request},
    middleware::{self, Next},
    response::IntoResponse,
    routing::get,
};
use http::{StatusCode, header::CONTENT_TYPE};
use opentelemetry::KeyValue;
use retinue_config::{Auth, Secret};
use retinue_mesh::{
    guard::{self, Credential},
    metrics::Metrics,
};
use retinue_proto::mesh;

use crate::{args::Role, services::Running};

/// Who may read metrics. They cover every tenant, so no tenant's credential will do.
#[derive(Clone)]
pub enum Access {
    /// Nothing asks for a credential, so only this machine can connect.
    Local,
    Token(Credential),
    Nobody,
}

impl Access {
    pub fn new(auth: &Auth) -> anyhow::Result<Self> {
        let token = auth
            .metrics_token
            .as_ref()
            .map(Secret::reveal)
            .transpose()
            .map_err(|cause| anyhow!("no metrics token: {cause}"))?;
        let is_open = !auth.is_on() && auth.mesh_token.is_none();
        Ok(
            token.map_or(if is_open { Self::Local } else { Self::Nobody }, |token| {
                Self::Token(Credential::new(&token))
            }),
        )
    }

    fn admits(&self, request: &Request) -> bool {
        match self {
            Self::Local => {
                guard::require_local(request.version(), request.uri(), request.headers()).is_ok()
            }
            Self::Token(token) => token.is_presented(request.headers()),
            Self::Nobody => false,
        }
    }
}

pub fn add_routes(
    routes: Router,
    role: Option<Role>,
    running: Running,
    metrics: Metrics,
    access: Access,
) -> Router {
    observe_readiness(role, running.clone());
    let scrape = move || async move {
        (
            [(CONTENT_TYPE, "text/plain; version=0.0.4")],
            metrics.as_text(),
        )
    };
    let mut measures = Router::new().route("/metrics", get(scrape));
    if let Some(store) = running.store.clone() {
        let demand = move |Path(pool): Path<String>| async move {
            let tasks = store
                .demand(&pool)
                .await
                .map_err(|failure| (StatusCode::SERVICE_UNAVAILABLE, failure.message));
            tasks.map(|tasks| axum::Json(serde_json::json!({ "tasks": tasks })))
        };
        measures = measures.route("/demand/{pool}", get(demand));
    }
    let guarded = measures.route_layer(middleware::from_fn(move |request: Request, next: Next| {
        let admitted = access.admits(&request);
        let refusal = (
            StatusCode::UNAUTHORIZED,
            "send the token that `auth.metrics_token_env` names as `Authorization: Bearer …`",
        );
        async move {
            if admitted {
                next.run(request).await
            } else {
                refusal.into_response()
            }
        }
    }));
    let grpc_health = retinue_mesh::health_routes(
        services_of(role),
        {
            let running = running.clone();
            move || running.is_ready()
        },
        running.closing.clone(),
    );
    let ready = move || async move {
        if running.is_ready() {
            (StatusCode::OK, "ok")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "not ready")
        }
    };
    routes
        .route("/health", get(|| async { "ok" }))
        .route("/ready", get(ready))
        .merge(grpc_health)
        .merge(guarded)
}

fn observe_readiness(role: Option<Role>, running: Running) {
    let labels = [KeyValue::new(
        "role",
        role.map_or("all".to_owned(), Role::name),
    )];
    opentelemetry::global::meter("retinue")
        .u64_observable_gauge("retinue.ready")
        .with_description("1 while this process passes its readiness probe")
        .with_callback(move |gauge| gauge.observe(running.is_ready().into(), &labels))
        .build();
}

/// The full names of the gRPC services that a role serves.
fn services_of(role: Option<Role>) -> Vec<String> {
    let internal = match role {
        None | Some(Role::Gateway) => {
            let served = retinue_proto::json::served();
            return served
                .map(|service| service.full_name().to_owned())
                .collect();
        }
        Some(Role::Orchestrator) => mesh::orchestrator_service_server::SERVICE_NAME,
        Some(Role::Worker) => mesh::worker_service_server::SERVICE_NAME,
        Some(Role::Approvals) => mesh::review_service_server::SERVICE_NAME,
        Some(Role::Store) => mesh::store_service_server::SERVICE_NAME,
    };
    vec![internal.to_owned()]
}
