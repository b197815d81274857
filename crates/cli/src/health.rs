//! `retinue health`, for container runtimes whose checks are commands.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use retinue_mesh::web;
use serde_json::json;

use crate::{args::Health, terminal};

const TIMEOUT: Duration = Duration::from_secs(3);

pub async fn run(args: Health, json: bool) -> anyhow::Result<ExitCode> {
    let scheme = if args.tls_cert.is_some() {
        "https"
    } else {
        "http"
    };
    let address = reachable(&args.listen)?;
    let path = if args.live { "health" } else { "ready" };
    // The certificate is for the names that others use, and nothing secret is sent or received.
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_danger_accept_invalid_certs(true)
        .timeout(TIMEOUT)
        .build()?;
    let response = client
        .get(format!("{scheme}://{address}/{path}"))
        .send()
        .await;
    let response = response.map_err(|error| {
        anyhow!(
            "no answer from {address}: {}; check --listen",
            web::root_cause(&error)
        )
    })?;
    ensure!(
        response.status().is_success(),
        "the server at {address} is not ready; its log says what it waits for"
    );
    if json {
        terminal::print_value(&json!({ "status": "ok" }))?;
    } else {
        terminal::print("ok")?;
    }
    Ok(ExitCode::SUCCESS)
}

/// A server that listens on every address is asked on loopback.
fn reachable(listen: &str) -> anyhow::Result<SocketAddr> {
    let found = listen
        .to_socket_addrs()
        .ok()
        .and_then(|mut found| found.next());
    let mut address = found.with_context(|| {
        format!("`{listen}` is not an address; write it like --listen 127.0.0.1:7700")
    })?;
    match address {
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
    }
    Ok(address)
}
