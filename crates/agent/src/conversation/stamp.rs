//! The ids and times of messages. They follow from the log, so every reader gives the same.

use std::sync::Arc;

use retinue_model::{Millis, RunId};
use retinue_proto::{api, time};

/// Where an item of the view comes from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stamp {
    run_id: Option<Arc<RunId>>,
    number: u32,
    is_imported: bool,
    at: Millis,
    /// When its results entered the view.
    closed_at: Millis,
}

/// The times that an imported item was given: its own, and that of its last result.
pub(super) struct Times {
    pub at: Option<Millis>,
    pub closed_at: Option<Millis>,
}

/// Gives each new item its stamp.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Stamper {
    run_id: Option<Arc<RunId>>,
    count: u32,
    pub now: Millis,
}

impl Stamper {
    pub fn begin_run(&mut self, run_id: &RunId) {
        self.run_id = Some(Arc::new(run_id.clone()));
    }

    pub fn stamp(&mut self) -> Stamp {
        self.count += 1;
        Stamp {
            run_id: self.run_id.clone(),
            number: self.count,
            is_imported: false,
            at: self.now,
            closed_at: self.now,
        }
    }

    /// For a second item that comes of one.
    pub fn stamp_like(&mut self, first: &Stamp) -> Stamp {
        Stamp {
            number: self.stamp().number,
            ..first.clone()
        }
    }

    /// An imported message keeps the time that it was given.
    pub fn stamp_import(&mut self, given: Times) -> Stamp {
        let at = given.at.unwrap_or(self.now);
        Stamp {
            is_imported: true,
            at,
            closed_at: given.closed_at.unwrap_or(at),
            ..self.stamp()
        }
    }
}

impl Stamp {
    pub(super) fn closed(self, closed_at: Millis) -> Self {
        Self { closed_at, ..self }
    }

    /// `messages` are an item's: its own, and then its results.
    pub(super) fn mark(&self, messages: &mut [api::Message]) {
        let Some(run_id) = &self.run_id else { return };
        let id = run_id.message(self.number);
        for (index, message) in messages.iter_mut().enumerate() {
            if index == 0 {
                message.id.clone_from(&id);
                message.created_at = Some(time::timestamp(self.at));
            } else {
                message.id = format!("{id}_{index}");
                message.created_at = Some(time::timestamp(self.closed_at));
            }
            if !self.is_imported {
                message.run_id = run_id.to_string();
            }
        }
    }
}
