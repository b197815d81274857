//! Turning rows into messages and pages. A row that cannot be read must not take others with it.

use retinue_model::{Run, RunId, wire::Stored};
use retinue_proto::page;
use serde_json::Value;

use super::{Database, Error, Lane, Param};
use crate::engine::Among;

/// The most rows that one sweep or one page of the log takes.
pub(super) const CHUNK: i64 = 512;

pub(super) fn decode_run(run_id: &str, data: &[u8]) -> Result<Run, Error> {
    Run::from_row(data).map_err(|_| Error::DamagedRun(RunId::new(run_id)))
}

/// A registered agent can name any model, and PostgreSQL takes neither a NUL nor a long key.
pub(super) fn storable(name: &str) -> String {
    name[..name.floor_char_boundary(256)].replace('\0', "")
}

/// The parameter that `{in_list}` takes.
pub(super) fn json_list<'a>(items: impl IntoIterator<Item = &'a str>) -> String {
    Value::from_iter(items).to_string()
}

/// Limits a query to the runs of an [`Among`].
pub(super) struct AmongRuns(Option<String>);

impl From<&Among> for AmongRuns {
    fn from(among: &Among) -> Self {
        match among {
            Among::All => Self(None),
            Among::Only(run_ids) => Self(Some(json_list(run_ids.iter().map(RunId::as_str)))),
        }
    }
}

impl AmongRuns {
    /// Replaces `{among}` with a condition on the column that holds a run's id.
    pub fn fill(&self, sql: &str, column: &str) -> String {
        match self.0 {
            None => sql.replace("{among}", ""),
            Some(_) => sql.replace("{among}", &format!("AND {column} {{in_runs}}")),
        }
    }

    /// A query's own parameters, of which it may have three, and the one that the condition needs.
    pub fn with<'a>(&'a self, own: &[Param<'a>]) -> Vec<Param<'a>> {
        let mut params = own.to_vec();
        if let Some(run_ids) = &self.0 {
            params.resize(3, Param::Int(0));
            params.push(Param::Text(run_ids));
        }
        params
    }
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
        let mut items = self.read_while(Lane::Shared, sql, params, has_room).await?;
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
    ) -> Result<Page<Run>, Error> {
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

    pub fn bind_number(&mut self, value: i64) -> String {
        self.0.push(Param::Int(value));
        format!("${}", self.0.len())
    }

    /// The placeholder for `value`, unless that is empty.
    pub fn bind_given(&mut self, value: &'a str) -> Option<String> {
        (!value.is_empty()).then(|| self.bind(value))
    }
}

/// The rows with `column = value`, and an id from `first` to before `$2`. With a plain `=`,
/// PostgreSQL may take the order from the primary key, and then reads the whole table to find a
/// rare value.
pub(super) fn newest_first(column: &str, value: &str, first: &str) -> String {
    format!(
        "({column}, id) >= ({value}, {first}) AND ({column}, id) < ({value}, $2)
         ORDER BY {column} DESC, id DESC"
    )
}

/// As [`newest_first`], for the ids after `$2`.
pub(super) fn oldest_first(column: &str, value: &str) -> String {
    format!("{column} <= {value} AND ({column}, id) > ({value}, $2) ORDER BY {column}, id")
}
