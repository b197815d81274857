//! What the stand-ins, the reviewer and the faults wrote down. None of it comes from the product.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

/// A request to the model. Its place in the list is the stamp on its reply.
pub struct Request {
    pub path: String,
    pub step: usize,
    pub process: String,
    pub at: Instant,
    /// The latest reply that it quoted, without which it could not have been made.
    pub follows: Option<usize>,
    /// When its reply was first quoted back, which the product may do only once that is stored.
    pub stored_by: Option<Instant>,
}

pub struct Effect {
    pub key: String,
    pub amount: u64,
    pub at: Instant,
}

#[derive(Default)]
pub struct Notes {
    pub requests: Vec<Request>,
    /// By tool and path, as are the next two.
    pub effects: HashMap<(String, String), Vec<Effect>>,
    pub approved_at: HashMap<(String, String), Instant>,
    /// How often the reviewer said to call again after an unknown outcome.
    pub repeats_allowed: HashMap<(String, String), usize>,
    pub unknown_outcomes: usize,
    /// When each run was first asked for, by its path.
    pub starts: HashMap<String, Instant>,
    /// From when until when each process was frozen.
    pub freezes: Vec<(String, Range<Instant>)>,
    /// Every fault with its target, from when it was dealt until it was over.
    pub faults: Vec<(String, Range<Instant>)>,
}

#[derive(Clone, Default)]
pub struct Records(Arc<Mutex<Notes>>);

impl Records {
    pub fn read(&self) -> MutexGuard<'_, Notes> {
        self.0.lock().unwrap()
    }
}

impl Notes {
    /// Notes each stamp in a text as stored, and returns the latest.
    pub fn quote(&mut self, text: &str) -> Option<usize> {
        let stamps: Vec<usize> = text
            .split('#')
            .skip(1)
            .filter_map(|rest| rest.split_once(';')?.0.parse().ok())
            .collect();
        for stamp in &stamps {
            self.requests[*stamp]
                .stored_by
                .get_or_insert_with(Instant::now);
        }
        stamps.into_iter().max()
    }

    /// The faults that may have led to something, timed in seconds from it.
    pub fn faults_before(&self, moment: Instant) -> String {
        let since = |at: Instant| (at - moment).as_secs_f64() - (moment - at).as_secs_f64();
        let near = self
            .faults
            .iter()
            .filter(|(_, during)| during.start < moment && since(during.end) > -6.0);
        let timed = near.map(|(fault, during)| {
            format!(
                "{fault} {:.3} to {:.3}",
                since(during.start),
                since(during.end)
            )
        });
        timed.collect::<Vec<_>>().join(", ")
    }
}

pub fn stamp(reply: usize) -> String {
    format!("#{reply};")
}

/// Replies differ in their tokens, so that a sum shows which of them were counted.
pub fn input_tokens(reply: usize) -> u64 {
    1 + reply as u64 % 997
}
