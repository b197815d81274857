//! `retinue migrate`.

use std::process::ExitCode;

use retinue_mesh::telemetry;
use serde_json::json;

use crate::{args::Database, terminal};

pub async fn run(database: Database, json: bool) -> anyhow::Result<ExitCode> {
    let logs = telemetry::Logs {
        level: tracing::Level::WARN,
        json,
    };
    telemetry::init("retinue", logs).map_err(anyhow::Error::msg)?;
    retinue_store::migrate(database.location()).await?;
    if json {
        terminal::print_value(&json!({ "format": retinue_proto::FORMAT }))?;
    } else {
        terminal::print("The database is up to date.")?;
    }
    Ok(ExitCode::SUCCESS)
}
