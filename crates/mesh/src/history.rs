//! Reading whole conversations from the store, a page at a time.

use retinue_model::{Code, Failure, LogRange, Record, wire};
use retinue_proto::mesh::ReadLogRequest;

use crate::{Store, call};

/// Where conversations are read from.
#[tonic::async_trait]
pub trait Log: Sync {
    /// Some of a range's records, after the first `skip`. There are none once all have been read.
    async fn read_page(&self, range: &LogRange, skip: u32) -> Result<Vec<Record>, Failure>;
}

#[tonic::async_trait]
impl Log for Store {
    async fn read_page(&self, range: &LogRange, skip: u32) -> Result<Vec<Record>, Failure> {
        let request = ReadLogRequest {
            prefix: Some(range.clone().into()),
            skip,
        };
        let records = call(self.client().read_log(request)).await?.records;
        Ok(wire::each(records)?)
    }
}

/// Gives `take` every record of a conversation, after those of each conversation that it branched
/// from.
pub async fn read(
    log: &dyn Log,
    range: LogRange,
    mut take: impl FnMut(Record),
) -> Result<(), Failure> {
    let mut lineage = Vec::new();
    let mut next = Some(range);
    while let Some(range) = next {
        let first_page = page(log, &range, 0).await?;
        let base = first_page.first().and_then(Record::base);
        next = base.cloned().map(LogRange::Prefix);
        lineage.push((range, first_page));
    }
    for (range, mut records) in lineage.into_iter().rev() {
        let mut taken = 0;
        while !records.is_empty() {
            taken += records.len() as u32;
            records.into_iter().for_each(&mut take);
            records = page(log, &range, taken).await?;
        }
    }
    Ok(())
}

async fn page(log: &dyn Log, range: &LogRange, skip: u32) -> Result<Vec<Record>, Failure> {
    if range.length().is_some_and(|length| skip >= length) {
        return Ok(Vec::new());
    }
    let records = log.read_page(range, skip).await?;
    if records.is_empty() && range.length().is_some() {
        return Err(Code::SessionNotFound.because("the conversation has been deleted"));
    }
    Ok(records)
}
