//! What the store has queued to send out.

use retinue_proto::api;

use crate::{Millis, RunId, Tenant, TraceCursor};

/// Something to send out, which is retried until that succeeds.
#[derive(Clone, Debug, PartialEq)]
pub struct Delivery {
    /// Stays the same across attempts.
    pub id: String,
    /// The run's tenant.
    pub tenant: Tenant,
    /// The run that it tells of.
    pub run_id: RunId,
    /// What goes where.
    pub kind: DeliveryKind,
    /// When it was queued.
    pub created_at: Millis,
}

/// What a [`Delivery`] sends, and where.
#[derive(Clone, Debug, PartialEq)]
pub enum DeliveryKind {
    /// A new approval, to a webhook.
    Approval {
        /// The webhook's name.
        webhook: String,
        /// The approval as it was raised.
        approval: Box<api::Approval>,
    },
    /// The run's end, to a webhook.
    RunEnd {
        /// The webhook's name.
        webhook: String,
    },
    /// The run's new spans, to the trace collector.
    Trace(TraceCursor),
}

impl Delivery {
    /// Deliveries have no index by run, so the store finds a run's by the shape of their ids.
    pub fn new(tenant: Tenant, run_id: RunId, kind: DeliveryKind, now: Millis) -> Self {
        let id = match &kind {
            DeliveryKind::Approval { webhook, approval } => format!("{}_{webhook}", approval.id),
            DeliveryKind::RunEnd { webhook } => format!("{run_id}_{webhook}"),
            DeliveryKind::Trace(_) => format!("{run_id}_"),
        };
        Self {
            id,
            tenant,
            run_id,
            kind,
            created_at: now,
        }
    }

    /// The webhook that it goes to.
    pub fn webhook(&self) -> Option<&str> {
        match &self.kind {
            DeliveryKind::Approval { webhook, .. } | DeliveryKind::RunEnd { webhook } => {
                Some(webhook)
            }
            DeliveryKind::Trace(_) => None,
        }
    }
}
