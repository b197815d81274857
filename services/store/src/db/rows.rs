//! Turning rows into messages and pages. A row that cannot be read must not take others with it.

use prost::Message;
use retinue_proto::{
    mesh::{Record, StoredApproval, StoredRun, StoredTask},
    page,
};

use super::{Database, Error, Param};

/// The most rows that one sweep or one page of the log takes.
pub(super) const CHUNK: i64 = 512;

/// A message that is kept in a `data` column.
pub(super) trait Stored: Message + Default {
    /// Whether it has the parts that every such row has. Some damage still decodes.
    fn is_whole(&self) -> bool;

    fn from_row(data: &[u8]) -> Option<Self> {
        Self::decode(data).ok().filter(Self::is_whole)
    }
}

impl Stored for StoredRun {
    fn is_whole(&self) -> bool {
        self.context
            .as_ref()
            .is_some_and(|context| !context.id.is_empty())
    }
}

impl Stored for StoredTask {
    fn is_whole(&self) -> bool {
        self.brief.is_some()
    }
}

impl Stored for StoredApproval {
    fn is_whole(&self) -> bool {
        self.approval.is_some()
    }
}

impl Stored for Record {
    /// An entry of a kind that this version does not know decodes as none, and skipping it would
    /// change the past.
    fn is_whole(&self) -> bool {
        self.first_event > 0 && self.entries.iter().all(|entry| entry.kind.is_some())
    }
}

pub(super) fn decode_run(run_id: &str, data: &[u8]) -> Result<StoredRun, Error> {
    StoredRun::from_row(data).ok_or_else(|| Error::DamagedRun(run_id.to_owned()))
}

/// Items in order, with the key of the last if more may follow.
pub(crate) struct Page<T> {
    pub items: Vec<T>,
    pub next: Option<String>,
}

/// A row's key and its `data`.
pub(super) type KeyedRow = (String, Vec<u8>);

impl Database {
    /// Reads rows until the page is full. The query must allow one row more than `size`.
    pub(super) async fn page(
        &self,
        sql: &str,
        params: &[Param<'_>],
        size: usize,
    ) -> Result<Page<KeyedRow>, Error> {
        let mut bytes = 0;
        let has_room = |(_, data): &KeyedRow| {
            bytes += data.len();
            bytes < page::MAX_BYTES
        };
        let mut items = self.read_while(sql, params, has_room).await?;
        let more = items.len() > size || bytes >= page::MAX_BYTES;
        items.truncate(size);
        let next = items.last().filter(|_| more).map(|(key, _)| key.clone());
        Ok(Page { items, next })
    }

    /// The same, for a query of the ids and `data` of runs.
    pub(super) async fn page_of_runs(
        &self,
        sql: &str,
        params: &[Param<'_>],
        size: usize,
    ) -> Result<Page<StoredRun>, Error> {
        let rows = self.page(sql, params, size).await?;
        let items = rows
            .items
            .iter()
            .map(|(id, data)| decode_run(id, data))
            .collect::<Result<_, _>>()?;
        Ok(Page {
            items,
            next: rows.next,
        })
    }
}

/// Parameters of a query that is put together from the filters that were given.
pub(super) struct Params<'a>(pub Vec<Param<'a>>);

impl<'a> Params<'a> {
    /// The placeholder for `value`.
    pub fn bind(&mut self, value: &'a str) -> String {
        self.0.push(Param::Text(value));
        format!("${}", self.0.len())
    }

    /// The same, unless the value is empty.
    pub fn bind_given(&mut self, value: &'a str) -> Option<String> {
        (!value.is_empty()).then(|| self.bind(value))
    }
}

/// The rows with `column = value` and an id before `$2`. With a plain `=`, PostgreSQL may take the
/// order from the primary key, and then reads the whole table to find a rare value.
pub(super) fn newest_first(column: &str, value: &str) -> String {
    format!(
        "{column} >= {value} AND ({column}, id) < ({value}, $2) ORDER BY {column} DESC, id DESC"
    )
}

/// As [`newest_first`], for the ids after `$2`.
pub(super) fn oldest_first(column: &str, value: &str) -> String {
    format!("{column} <= {value} AND ({column}, id) > ({value}, $2) ORDER BY {column}, id")
}
