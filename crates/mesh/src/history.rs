//! Reading whole conversations from the store.

use retinue_proto::{
    Code, Failure,
    mesh::{Prefix, ReadLogRequest, Record, entry},
};

use crate::{Store, rpc};

/// The records of a conversation, after those of each conversation that it branched from.
///
/// A length of `u32::MAX` reads all that is stored.
pub async fn lineage(store: &Store, prefix: Prefix) -> Result<Vec<Vec<Record>>, Failure> {
    let mut lineage = Vec::new();
    let mut next = Some(prefix);
    while let Some(prefix) = next {
        let records = read(store, prefix).await?;
        next = match records.first().and_then(|record| record.entries.first()).and_then(|entry| entry.kind.as_ref()) {
            Some(entry::Kind::TurnBegan(began)) => began.base.clone(),
            _ => None,
        };
        lineage.push(records);
    }
    lineage.reverse();
    Ok(lineage)
}

async fn read(store: &Store, prefix: Prefix) -> Result<Vec<Record>, Failure> {
    let mut records = Vec::new();
    while records.len() < prefix.length as usize {
        let page =
            rpc!(store, read_log, ReadLogRequest { prefix: Some(prefix.clone()), skip: records.len() as u32 }).await?;
        match page.records.is_empty() {
            true if prefix.length == u32::MAX => break,
            true => return Err(Code::SessionNotFound.because("the conversation has been deleted")),
            false => records.extend(page.records),
        }
    }
    Ok(records)
}
