//! The feed of all runs: their starts, pauses and ends, at positions without gaps.

use std::ops::RangeInclusive;

use retinue_model::{Millis, wire};
use retinue_proto::{
    api::{Run, RunChange},
    mesh::PlacedChange,
    page, time,
};

use super::{
    Database, Error, Lane,
    Param::Int,
    columns::named_row,
    rows::{CHUNK, Params, decode_run},
};

/// The most changes that one statement numbers or deletes.
const AT_ONCE: i64 = 8192;

named_row! {
    struct ChangeRow {
        position: i64,
        kind: i64,
        event: i64,
        at: i64,
        run_id: String,
        tenant: String,
        owner: String,
        /// `None` if the run has been deleted.
        data: Option<Vec<u8>>,
    }
}

/// Changes, and the position up to which they are all that were asked for.
pub(crate) struct FeedPage {
    pub changes: Vec<PlacedChange>,
    pub until: u64,
}

impl Database {
    /// Gives positions to the changes that lack them. SQLite has one writer, which does so itself.
    pub async fn number_changes(&self) -> Result<(), Error> {
        if let Self::Sqlite(_) = self {
            return Ok(());
        }
        // The lock on `feed_end` lasts until the commit, so positions become visible in order.
        let sql = "
            WITH taken AS (
                DELETE FROM new_run_changes WHERE id = ANY (ARRAY(
                    SELECT id FROM new_run_changes ORDER BY id LIMIT $1 FOR UPDATE))
                RETURNING id, run_id, tenant, owner, kind, event, at
            ), moved AS (
                UPDATE feed_end SET position = position + (SELECT count(*) FROM taken)
                WHERE id = 1 AND EXISTS (SELECT 1 FROM taken)
                RETURNING position
            ), placed AS (
                INSERT INTO run_changes (position, run_id, tenant, owner, kind, event, at)
                SELECT (SELECT position FROM moved) + 1 - row_number() OVER (ORDER BY id DESC),
                       run_id, tenant, owner, kind, event, at
                FROM taken
            )
            SELECT count(*) FROM taken";
        while self.change::<(i64,)>(sql, &[Int(AT_ONCE)]).await? == [(AT_ONCE,)] {}
        Ok(())
    }

    /// The positions that the feed can be resumed after.
    pub async fn feed_cursors(&self) -> Result<RangeInclusive<u64>, Error> {
        let sql = "SELECT coalesce((SELECT min(position) - 1 FROM run_changes), 0),
            coalesce((SELECT max(position) FROM run_changes), 0)";
        let found: Vec<(i64, i64)> = self.read(sql, &[]).await?;
        Ok(found
            .first()
            .map_or(0..=0, |(first, last)| *first as u64..=*last as u64))
    }

    /// An empty `tenant` or `principal` stands for all.
    pub async fn changes(
        &self,
        positions: RangeInclusive<u64>,
        tenant: &str,
        principal: &str,
    ) -> Result<FeedPage, Error> {
        let first = *positions.start() as i64;
        let last = (*positions.end() as i64).min(first + AT_ONCE);
        let mut params = Params(vec![Int(first), Int(last), Int(CHUNK)]);
        let mut whose = String::new();
        for (column, value) in [("tenant", tenant), ("owner", principal)] {
            if let Some(value) = params.bind_given(value) {
                whose += &format!(" AND {column} = {value}");
            }
        }
        let sql = format!(
            "SELECT position, kind, event, at, run_id, tenant, owner,
                    (SELECT data FROM runs WHERE runs.id = run_id) AS data
             FROM run_changes WHERE position >= $1 AND position <= $2 {whose}
             ORDER BY position LIMIT $3"
        );
        let mut bytes = 0;
        let has_room = |row: &ChangeRow| {
            bytes += row.data.as_ref().map_or(0, Vec::len);
            bytes < page::MAX_BYTES
        };
        let rows = self
            .read_while(Lane::Shared, &sql, &params.0, has_room)
            .await?;
        let is_full = rows.len() as i64 == CHUNK || bytes >= page::MAX_BYTES;
        let until = match rows.last() {
            Some(row) if is_full => row.position,
            _ => last,
        };
        Ok(FeedPage {
            changes: rows.into_iter().map(place).collect::<Result<_, _>>()?,
            until: until as u64,
        })
    }

    /// Deletes some of the oldest changes, but never the last. Returns whether there were any.
    pub async fn forget_changes(&self, before: Millis) -> Result<bool, Error> {
        let oldest = "SELECT at FROM run_changes ORDER BY position LIMIT 1";
        if self.read_number(oldest, &[]).await? >= before {
            return Ok(false);
        }
        let sql = "
            DELETE FROM run_changes
            WHERE position < (SELECT max(position) FROM run_changes) AND position <= (
                SELECT max(position)
                FROM (SELECT position, at FROM run_changes ORDER BY position LIMIT $2) oldest
                WHERE at < $1)
            RETURNING position";
        let deleted: Vec<(i64,)> = self.change(sql, &[Int(before), Int(AT_ONCE)]).await?;
        Ok(!deleted.is_empty())
    }
}

fn place(row: ChangeRow) -> Result<PlacedChange, Error> {
    let run = match &row.data {
        Some(data) => wire::summarize_run(&decode_run(&row.run_id, data)?),
        None => Run {
            id: row.run_id,
            principal: row.owner,
            ..Run::default()
        },
    };
    let change = RunChange {
        kind: row.kind as i32,
        time: Some(time::timestamp(row.at)),
        event: row.event as u32,
        run: Some(run),
        deleted: row.data.is_none(),
    };
    Ok(PlacedChange {
        position: row.position as u64,
        tenant: row.tenant,
        change: Some(change),
    })
}
