//! What every service shares: finding and calling peers, listening, guards, outbound HTTP and
//! telemetry.

mod api;
mod channel;
mod clock;
pub mod collector;
mod core_task;
mod deadline;
pub mod deliveries;
mod digest;
mod feed;
mod files;
mod format;
pub mod guard;
mod health;
pub mod history;
mod layers;
mod lease;
mod listener;
pub mod metrics;
mod otlp;
mod peer;
mod retry;
pub mod telemetry;
mod tls;
mod updates;
pub mod web;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use api::{Api, Listed, ask_for_whole_events, call, pages};
pub use channel::{Channel, Trust, connect, connect_outside, in_memory, never_connected};
pub use clock::{Clock, sleep_until_some};
pub use core_task::{core, spawn_core};
pub use digest::sha256_hex;
pub use feed::{Feed, Subscription};
pub use files::{Files, NewFile, batches};
pub use health::health_routes;
pub use lease::{Gated, Lease, LeaseKeeper, Permit};
pub use listener::{Listener, with_reflection};
pub use peer::{Approvals, Orchestrator, Peer, Store};
pub use retry::Backoff;
pub use tls::Tls;
pub use updates::{Update, Updates};

/// Locks a mutex whose data no panic can leave half-changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
