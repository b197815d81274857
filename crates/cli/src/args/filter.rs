//! The filters that lists of runs and of sessions share.

use std::time::SystemTime;

use clap::Args;
use retinue_proto::{
    api::{FinishReason, ListRunsRequest},
    time::Timestamp,
};

use super::client::key_and_value;

// No variables stand in for these flags: `RETINUE_METADATA` is for the runs that are started.
#[derive(Args)]
pub struct Filter {
    /// Only those with this label. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value)]
    metadata: Vec<(String, String)>,
    /// Only those from this time on: a date, a time in UTC, or an age such as 2h
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// Only those before this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,
    /// Only those that ended so, such as error or max-steps
    #[arg(long, value_name = "REASON", value_parser = finish_reason)]
    finish_reason: Option<FinishReason>,
}

impl Filter {
    /// A request with these, and nothing else.
    pub fn request(&self) -> ListRunsRequest {
        ListRunsRequest {
            metadata: self.metadata.iter().cloned().collect(),
            since: self.since,
            until: self.until,
            finish_reason: self
                .finish_reason
                .unwrap_or(FinishReason::Unspecified)
                .into(),
            ..ListRunsRequest::default()
        }
    }
}

pub(super) fn time(text: &str) -> Result<Timestamp, &'static str> {
    let age = humantime::parse_duration(text).ok();
    let ago = age.and_then(|age| SystemTime::now().checked_sub(age));
    ago.map(Timestamp::from)
        .or_else(|| text.parse().ok())
        .ok_or("write it like 2027-01-31, 2027-01-31T09:00:00Z or 2h")
}

fn finish_reason(text: &str) -> Result<FinishReason, String> {
    let known = (1..).map_while(|number| FinishReason::try_from(number).ok());
    let mut of_runs = known.filter(|reason| *reason != FinishReason::ToolCalls);
    let words: Vec<_> = of_runs.clone().map(FinishReason::word).collect();
    of_runs
        .find(|reason| reason.word() == text)
        .ok_or_else(|| format!("write one of: {}", words.join(", ")))
}
