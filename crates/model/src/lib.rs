//! The types that Retinue's logic works on: ids, content, log entries, tasks, runs and approvals.
//!
//! In protobuf every field is optional and every id is text. [`wire`] checks a message once, where
//! it enters, and the code behind it sees only these types. A generated type is used as it is where
//! it has nothing to check, or where it is only passed on to a client.

mod approval;
mod claim;
mod commit;
mod content;
mod delivery;
mod entry;
mod fair_queue;
mod file;
mod ids;
mod memory;
mod outage;
mod outcome;
mod queue;
mod record;
mod reply;
mod ruling;
mod run;
mod shortening;
mod task;
mod trace;
mod unscreened;
mod usage;
pub mod wire;
mod workspace;

pub use approval::*;
pub use claim::*;
pub use commit::*;
pub use content::*;
pub use delivery::*;
pub use entry::*;
pub use fair_queue::FairQueue;
pub use file::*;
pub use ids::*;
pub use memory::*;
pub use outage::*;
pub use outcome::*;
pub use queue::*;
pub use record::*;
pub use reply::*;
pub use retinue_proto::{
    Code, Failure,
    api::{
        ApprovalKind, BusyPolicy, CallerTool, FinishReason, PermissionMode, ProviderRetry,
        Question, StepStart, TaskStart, TaskStatus, WaitKind,
    },
    mesh::{
        CapPeriod, CapSubject, CaughtFile, Cost, HistoryFilter, HistoryScreened, InputScreened,
        Limits, Overflowed, PassedCall, Pruning, RegisteredAgent, RemovalKind, Replacement,
        SpendingCap, TraceCursor, Withholding,
    },
    time::Millis,
};
pub use ruling::*;
pub use run::*;
pub use shortening::*;
pub use task::*;
pub use trace::*;
pub use unscreened::*;
pub use usage::*;
pub use workspace::*;
