//! Getting deleted text out of a SQLite file.
//!
//! `secure_delete` overwrites a row as it goes, but two kinds of copy escape that. The write-ahead
//! log has earlier versions of pages, so it is emptied after each deletion. And when SQLite moves
//! rows between pages, it now and then leaves a copy in the unused part of one. Only rebuilding the
//! file removes those, which holds up every write.

use std::time::Duration;

use sqlx::{AssertSqlSafe, Executor, SqliteConnection};
use tokio::time::{Instant, sleep};

use super::Database;

/// A larger file takes too long to rebuild under a server, and waits until that stops.
const MAX_BYTES_WHILE_SERVING: i64 = 64 << 20;
const CHECK_PERIOD: Duration = Duration::from_secs(2);
/// Keeps rebuilding to a hundredth of the time.
const REST_FACTOR: u32 = 100;

/// What the file's `user_version` says.
#[derive(Clone, Copy)]
enum FileState {
    /// New, or of format 1, which overwrote nothing.
    Unmarked = 0,
    Clean = 1,
    HasDeletions = 2,
}

impl Database {
    /// Call it after a deletion.
    pub async fn scrub(&self) {
        let Self::Sqlite(sqlite) = self else { return };
        let writer = &mut *sqlite.writer.lock().await;
        warn_if_failed(mark(writer, FileState::HasDeletions).await);
        warn_if_failed(empty_log(writer).await);
    }

    /// Rebuilds a small file soon after each deletion, for as long as the store runs.
    pub async fn keep_scrubbing(&self) {
        let Self::Sqlite(sqlite) = self else { return };
        let is_due = format!(
            "SELECT user_version = {} AND page_count * page_size <= {MAX_BYTES_WHILE_SERVING}
             FROM pragma_user_version, pragma_page_count, pragma_page_size",
            FileState::HasDeletions as i64
        );
        loop {
            sleep(CHECK_PERIOD).await;
            if self
                .read::<(bool,)>(&is_due, &[])
                .await
                .is_ok_and(|rows| rows == [(true,)])
            {
                let began = Instant::now();
                warn_if_failed(rebuild(&mut *sqlite.writer.lock().await).await);
                sleep(REST_FACTOR * began.elapsed()).await;
            }
        }
    }

    /// Call it last before the process ends.
    pub async fn finish_scrubbing(&self) {
        let Self::Sqlite(sqlite) = self else { return };
        let writer = &mut *sqlite.writer.lock().await;
        let has_deletions = is(writer, FileState::HasDeletions).await.unwrap_or(false);
        warn_if_failed(if has_deletions {
            rebuild(writer).await
        } else {
            empty_log(writer).await
        });
    }
}

/// Call it when the file is opened. `had_data` is false for one that was just created.
pub(super) async fn scrub_if_unmarked(writer: &mut SqliteConnection, had_data: bool) {
    if is(writer, FileState::Unmarked).await.unwrap_or(false) {
        warn_if_failed(if had_data {
            rebuild(writer).await
        } else {
            mark(writer, FileState::Clean).await
        });
    }
}

async fn rebuild(writer: &mut SqliteConnection) -> sqlx::Result<()> {
    // The copy is as large as the database, so it must not be made in memory.
    writer.execute("PRAGMA temp_store = file").await?;
    let rebuilt = writer.execute("VACUUM").await;
    writer.execute("PRAGMA temp_store = memory").await?;
    rebuilt?;
    mark(writer, FileState::Clean).await?;
    empty_log(writer).await
}

async fn empty_log(writer: &mut SqliteConnection) -> sqlx::Result<()> {
    writer
        .execute("PRAGMA wal_checkpoint(TRUNCATE)")
        .await
        .map(drop)
}

async fn is(writer: &mut SqliteConnection, state: FileState) -> sqlx::Result<bool> {
    Ok(sqlx::query_scalar::<_, i64>("PRAGMA user_version")
        .fetch_one(writer)
        .await?
        == state as i64)
}

async fn mark(writer: &mut SqliteConnection, state: FileState) -> sqlx::Result<()> {
    writer
        .execute(AssertSqlSafe(format!(
            "PRAGMA user_version = {}",
            state as i64
        )))
        .await
        .map(drop)
}

fn warn_if_failed(outcome: sqlx::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("the SQLite file may still hold deleted text: {error}");
    }
}
