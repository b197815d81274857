//! Copying a session's rows.

use prost::Message;
use retinue_ledger::Ledger;
use retinue_model::{Millis, Prefix, RunId};
use retinue_proto::mesh;

use super::{
    Database, Error,
    Param::{Bytes, Int, Text},
};

/// What a fork copies.
pub(crate) struct Source {
    /// The run whose agent, user and metadata it takes.
    pub run_id: RunId,
    /// The records of the lead's conversation.
    pub lead: Prefix,
    /// The session's notes from before this time.
    pub until: Millis,
}

impl Database {
    /// Refused if the new session's id is taken. Does nothing if the source is gone.
    pub async fn fork(&self, source: &Source, mut fork: Ledger) -> Result<(), Error> {
        let now = fork.context().created_at;
        let log = fork.take_changes(now).log;
        let records = log
            .into_iter()
            .map(|row| mesh::Record::from(row.record).encode_to_vec());
        let [start, end] = &records.collect::<Vec<_>>()[..] else {
            unreachable!("a fork has one record for its start, and one for the rest")
        };
        let run = fork.run();
        let params = [
            Text(run.id().as_str()),
            Text(source.run_id.as_str()),
            Bytes(&mesh::StoredRun::from(run).encode_to_vec()),
            Text(run.context.session_label()),
            Int(now),
            Text(source.lead.conversation.as_str()),
            Text(&String::from(run.id().lead_conversation())),
            Int(source.lead.length.into()),
            Int(source.until),
            Bytes(start),
            Bytes(end),
        ];
        let statements = include_str!("../../sql/fork.sql").split(";\n");
        let statements: Vec<_> = statements.map(str::to_owned).collect();
        self.change_together(&statements, &params).await
    }
}
