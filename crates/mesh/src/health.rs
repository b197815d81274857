//! The standard gRPC health service, which answers as `GET /ready` does.

use std::{sync::Arc, time::Duration};

use axum::Router;
use futures::{StreamExt, stream, stream::BoxStream};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, codec::CompressionEncoding::Gzip};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_check_response::ServingStatus,
    health_server::{Health, HealthServer},
};

/// The name that stands for the process being up, as `GET /health` does.
const LIVENESS: &str = "liveness";

const WATCH_PERIOD: Duration = Duration::from_millis(250);

#[derive(Clone)]
struct Readiness {
    services: Arc<[String]>,
    is_ready: Arc<dyn Fn() -> bool + Send + Sync>,
    closing: CancellationToken,
}

/// `services` are the names that it knows beside the empty one. Watches end with `closing`.
pub fn health_routes(
    services: Vec<String>,
    is_ready: impl Fn() -> bool + Send + Sync + 'static,
    closing: CancellationToken,
) -> Router {
    let readiness = Readiness {
        services: services.into(),
        is_ready: Arc::new(is_ready),
        closing,
    };
    Router::new().route_service(
        "/grpc.health.v1.Health/{method}",
        HealthServer::new(readiness).accept_compressed(Gzip),
    )
}

impl Readiness {
    fn status_of(&self, service: &str) -> ServingStatus {
        if service == LIVENESS {
            ServingStatus::Serving
        } else if !service.is_empty() && !self.services.iter().any(|known| known == service) {
            ServingStatus::ServiceUnknown
        } else if (self.is_ready)() {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        }
    }

    /// `None` once the process is closing, and has nothing new to say.
    async fn next_change(
        &self,
        service: &str,
        last: Option<ServingStatus>,
    ) -> Option<ServingStatus> {
        loop {
            let is_closing = self.closing.is_cancelled();
            let status = self.status_of(service);
            if Some(status) != last {
                return Some(status);
            }
            if is_closing {
                return None;
            }
            tokio::time::timeout(WATCH_PERIOD, self.closing.cancelled())
                .await
                .ok();
        }
    }
}

#[tonic::async_trait]
impl Health for Readiness {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match self.status_of(&request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("there is no such service")),
            status => Ok(response(status).into()),
        }
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let readiness = self.clone();
        let service = request.into_inner().service;
        let changes = stream::unfold(None, move |last| {
            let readiness = readiness.clone();
            let service = service.clone();
            async move {
                let status = readiness.next_change(&service, last).await?;
                Some((Ok(response(status)), Some(status)))
            }
        });
        Ok(changes.boxed().into())
    }
}

fn response(status: ServingStatus) -> HealthCheckResponse {
    HealthCheckResponse {
        status: status.into(),
    }
}
