//! One port for gRPC and plain HTTP.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::{Arc, LazyLock},
    time::Duration,
};

use axum::{Router, extract::Request};
use tokio::net::{TcpListener, TcpSocket};
use tokio_util::sync::CancellationToken;
use tonic::{
    codec::CompressionEncoding::Gzip,
    service::Routes,
    transport::{Server, server::TcpIncoming},
};
use tower::{BoxError, ServiceExt};

use crate::{Tls, deadline};

/// Room for a burst of clients that all connect at once.
const ACCEPT_BACKLOG: u32 = 4096;

/// A port that is bound and not yet served.
pub struct Listener {
    socket: TcpListener,
    /// Its address, with the port that the system chose for 0.
    pub address: SocketAddr,
}

impl Listener {
    /// The error is one line that names the cause and the fix.
    pub fn bind(address: &str) -> Result<Self, String> {
        let resolved = address
            .to_socket_addrs()
            .ok()
            .and_then(|mut found| found.next());
        let resolved = resolved.ok_or_else(|| {
            format!("`{address}` is not an address; write it like --listen 127.0.0.1:7700")
        })?;
        Self::open(resolved).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => {
                format!(
                    "{address} is in use; stop the other program, or choose a port with --listen"
                )
            }
            _ => {
                format!("cannot listen on {address}: {error}; choose another address with --listen")
            }
        })
    }

    fn open(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let socket = socket.listen(ACCEPT_BACKLOG)?;
        Ok(Self {
            address: socket.local_addr()?,
            socket,
        })
    }

    /// Whether only this machine can reach it.
    pub fn is_loopback(&self) -> bool {
        self.address.ip().is_loopback()
    }

    /// Serves until `closing`, and then until the requests under way have ended.
    pub async fn serve(
        self,
        routes: Router,
        tls: Option<Tls>,
        closing: CancellationToken,
    ) -> Result<(), BoxError> {
        let server = Server::builder()
            .accept_http1(true)
            .http2_keepalive_interval(Some(Duration::from_secs(20)));
        let connections = TcpIncoming::from(self.socket).with_nodelay(Some(true));
        let closed = closing.cancelled_owned();
        let routes = tower::service_fn(move |request| deadline::respond(routes.clone(), request));
        Ok(match tls {
            Some(tls) => {
                server
                    .serve_with_incoming_shutdown(routes, tls.secure(connections), closed)
                    .await
            }
            None => {
                server
                    .serve_with_incoming_shutdown(routes, connections, closed)
                    .await
            }
        }?)
    }
}

/// Adds the standard gRPC reflection service, which lists only `services` and that of health.
pub fn with_reflection(routes: Routes, descriptors: &'static [u8], services: &[&str]) -> Routes {
    let services: Vec<_> = services
        .iter()
        .map(|service| (*service).to_owned())
        .collect();
    // Decoding the descriptors takes milliseconds and megabytes, and most processes are never
    // asked.
    let reflection = Arc::new(LazyLock::new(move || {
        let builder = || {
            let builder = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(descriptors)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name("grpc.health.v1.Health");
            services.iter().fold(builder, |builder, service| {
                builder.with_service_name(service)
            })
        };
        let valid = "the descriptors were compiled with this program";
        Routes::new(builder().build_v1().expect(valid).accept_compressed(Gzip)).add_service(
            builder()
                .build_v1alpha()
                .expect(valid)
                .accept_compressed(Gzip),
        )
    }));
    let reflect =
        tower::service_fn(move |request: Request| Routes::clone(&reflection).oneshot(request));
    let paths = ["v1", "v1alpha"]
        .map(|version| format!("/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"));
    let router = routes.into_axum_router();
    paths
        .iter()
        .fold(router, |router, path| {
            router.route_service(path, reflect.clone())
        })
        .into()
}
