//! Reading whole conversations from the store, a page at a time.

use retinue_proto::{
    Code, Failure,
    mesh::{Prefix, ReadLogRequest, Record, entry},
};

use crate::{Store, rpc};

/// Gives `take` every record of a conversation, after those of each conversation that it branched
/// from.
///
/// A length of `u32::MAX` reads all that is stored.
pub async fn read(
    store: &Store,
    prefix: Prefix,
    mut take: impl FnMut(Record),
) -> Result<(), Failure> {
    let mut lineage = Vec::new();
    let mut next = Some(prefix);
    while let Some(prefix) = next {
        let first_page = page(store, &prefix, 0).await?;
        next = match first_page
            .first()
            .and_then(|record| record.entries.first()?.kind.as_ref())
        {
            Some(entry::Kind::TurnBegan(began)) => began.base.clone(),
            _ => None,
        };
        lineage.push((prefix, first_page));
    }
    for (prefix, mut records) in lineage.into_iter().rev() {
        let mut taken = 0;
        while !records.is_empty() {
            taken += records.len() as u32;
            records.into_iter().for_each(&mut take);
            records = page(store, &prefix, taken).await?;
        }
    }
    Ok(())
}

async fn page(store: &Store, prefix: &Prefix, skip: u32) -> Result<Vec<Record>, Failure> {
    if skip >= prefix.length {
        return Ok(Vec::new());
    }
    let records = rpc!(
        store,
        read_log,
        ReadLogRequest {
            prefix: Some(prefix.clone()),
            skip
        }
    )
    .await?
    .records;
    if records
        .iter()
        .flat_map(|record| &record.entries)
        .any(|entry| entry.kind.is_none())
    {
        return Err(Code::DataDamaged.because(
            "the conversation has a log entry that this version of Retinue does not know",
        ));
    }
    if records.is_empty() && prefix.length != u32::MAX {
        return Err(Code::SessionNotFound.because("the conversation has been deleted"));
    }
    Ok(records)
}
