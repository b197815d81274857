//! The run that begins a copy of a session. It takes no step, and owns all that was copied.

use retinue_model::{
    Conclusion, EntryKind, FinishReason, Millis, Opening, Prefix, Run, RunContext, WorkspaceSize,
};
use retinue_proto::FORMAT;

use crate::Ledger;

/// A copy of a session.
#[derive(Debug)]
pub struct Fork {
    /// Its first run.
    pub context: RunContext,
    /// How many records of the lead's conversation are copied.
    pub length: u32,
    /// The agent that has the conversation after those.
    pub active_agent: String,
    /// How full the workspace is then.
    pub workspace: WorkspaceSize,
}

impl Ledger {
    /// A run that is done, with the record that follows those which are copied.
    pub fn fork(fork: Fork, now: Millis) -> Self {
        let mut run = Run::queued(fork.context, Opening::default(), FORMAT);
        run.active_agent = fork.active_agent;
        run.workspace.size = fork.workspace;
        run.conversation = Some(Prefix {
            conversation: run.id().lead_conversation(),
            length: fork.length,
        });
        let mut ledger = Self::restore(run, [], []);
        ledger.announce(now);
        ledger.add_to_conversation(EntryKind::Forked, now);
        ledger.finish(Conclusion::because(FinishReason::Stop).into(), now);
        ledger
    }
}
