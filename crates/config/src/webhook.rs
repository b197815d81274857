//! Endpoints that are told of new approvals and finished runs.

use std::path::Path;

use url::Url;

use crate::{Secret, reader::Item};

/// An endpoint that is sent signed POSTs.
#[derive(Clone, Debug)]
pub struct Webhook {
    /// Its URL.
    pub url: Url,
    /// Where the signing secret is kept.
    pub secret: Secret,
    /// Another that also signs, so that the receiver can change from one to the other.
    pub second_secret: Option<Secret>,
    /// Whether it hears of new approvals.
    pub on_approval: bool,
    /// Whether it hears of finished runs.
    pub on_run_done: bool,
}

impl Webhook {
    /// The type of the event for a new approval.
    pub const APPROVAL_REQUESTED: &str = "approval.requested";
    /// The type of the event for a finished run.
    pub const RUN_DONE: &str = "run.done";

    pub(crate) fn read(item: &Item<'_>, folder: &Path) -> Option<Self> {
        let mut fields = item.fields();
        let all = [Self::APPROVAL_REQUESTED, Self::RUN_DONE];
        let event = |item: &Item<'_>| item.choice(&all.map(|event| (event, event)));
        let events = fields
            .key("events", "What it hears of; all by default")
            .get()
            .map_or(all.to_vec(), |item| {
                item.list().iter().filter_map(event).collect()
            });
        let url = fields
            .key("url", "The http or https URL")
            .require("\"https://example.com/hook\"", Item::url);
        let secret = Secret::required(item, &mut fields, "secret", "the signing secret", folder);
        let second_secret = Secret::named(
            &mut fields,
            "second_secret",
            "another secret that signs too",
            folder,
        );
        Some(Self {
            url: url?,
            secret: secret?,
            second_secret,
            on_approval: events.contains(&Self::APPROVAL_REQUESTED),
            on_run_done: events.contains(&Self::RUN_DONE),
        })
    }
}
