//! Rows that travel as JSON arrays, and the subqueries that give SQL their columns by name.
//!
//! Arrays are much quicker to parse than objects. One declaration gives both the order in which a
//! row is written and the subquery that reads it, so the two cannot differ.

use std::marker::PhantomData;

use serde::Serialize;

use super::batch;

#[derive(Clone, Copy)]
pub(super) struct Column {
    pub name: &'static str,
    pub kind: Kind,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Text,
    Integer,
    Boolean,
    Blob,
}

/// Bytes in the buffer that is the statement's last parameter.
pub(super) struct Blob {
    pub offset: usize,
    pub length: usize,
}

pub(super) trait Cell {
    const KIND: Kind;

    fn write(&self, json: &mut Vec<u8>);
}

pub(super) trait JsonRow {
    const COLUMNS: &[Column];

    fn write(&self, json: &mut Vec<u8>);
}

/// Rows on their way into one parameter.
pub(super) struct Table<R> {
    json: Vec<u8>,
    pub rows: u64,
    row_type: PhantomData<R>,
}

impl<R> Default for Table<R> {
    fn default() -> Self {
        Self {
            json: vec![b'['],
            rows: 0,
            row_type: PhantomData,
        }
    }
}

impl<R: JsonRow> Table<R> {
    pub fn push(&mut self, row: &R) {
        if self.rows > 0 {
            self.json.push(b',');
        }
        self.rows += 1;
        row.write(&mut self.json);
    }

    pub fn finish(mut self) -> String {
        self.json.push(b']');
        String::from_utf8(self.json).expect("JSON is UTF-8")
    }
}

macro_rules! json_rows {
    ($($row:ident { $($name:ident: $type:ty,)* })*) => {$(
        pub(super) struct $row<'a> {
            $($name: $type,)*
        }

        impl<'a> JsonRow for $row<'a> {
            const COLUMNS: &'static [Column] = &[$(
                Column { name: stringify!($name), kind: <$type as super::columns::Cell>::KIND },
            )*];

            fn write(&self, json: &mut Vec<u8>) {
                json.push(b'[');
                $(
                    super::columns::Cell::write(&self.$name, json);
                    json.push(b',');
                )*
                json.pop();
                json.push(b']');
            }
        }
    )*};
}
pub(super) use json_rows;

/// A struct that a query's row is read into by the names of its columns. The derive of sqlx does
/// the same, but has the drivers, SQLite and the TLS library compiled a second time.
macro_rules! named_row {
    (
        $(#[$doc:meta])* $visibility:vis struct $name:ident {
            $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$doc])*
        $visibility struct $name {
            $($(#[$field_doc])* $visibility $field: $type,)*
        }

        impl<'r, R: sqlx::Row> sqlx::FromRow<'r, R> for $name
        where
            &'static str: sqlx::ColumnIndex<R>,
            $($type: sqlx::Decode<'r, R::Database> + sqlx::Type<R::Database>,)*
        {
            fn from_row(row: &'r R) -> sqlx::Result<Self> {
                Ok(Self { $($field: row.try_get(stringify!($field))?,)* })
            }
        }
    };
}

pub(super) use named_row;

macro_rules! plain_cells {
    ($($type:ty => $kind:ident,)*) => {$(
        impl Cell for $type {
            const KIND: Kind = Kind::$kind;

            fn write(&self, json: &mut Vec<u8>) {
                write_value(self, json);
            }
        }
    )*};
}

plain_cells! {
    &str => Text,
    Option<&str> => Text,
    String => Text,
    Option<String> => Text,
    Option<bool> => Boolean,
    i32 => Integer,
    u32 => Integer,
    i64 => Integer,
    Option<i64> => Integer,
    bool => Boolean,
}

impl Cell for Blob {
    const KIND: Kind = Kind::Blob;

    /// Two items, as `substr` takes them. It counts from 1.
    fn write(&self, json: &mut Vec<u8>) {
        write_value(&(self.offset + 1), json);
        json.push(b',');
        write_value(&self.length, json);
    }
}

fn write_value(value: &impl Serialize, json: &mut Vec<u8>) {
    serde_json::to_writer(json, value).expect("text and numbers always serialize");
}

/// How one database takes a JSON array of arrays apart.
pub(super) struct Unpacking {
    /// The rows in the parameter with this number, each in a column `value`.
    pub rows: fn(usize) -> String,
    /// The item at this index of `value`, or for a blob those from there on.
    pub item: fn(Kind, usize) -> String,
}

impl Unpacking {
    /// Puts a subquery in the place of each table of a batch.
    pub fn name_tables(&self, sql: &str) -> String {
        let mut sql = sql.to_owned();
        for ((placeholder, columns), parameter) in batch::TABLES.into_iter().zip(1..) {
            sql = sql.replace(placeholder, &self.subquery(columns, parameter));
        }
        sql
    }

    pub fn subquery(&self, columns: &[Column], parameter: usize) -> String {
        let mut selected = Vec::new();
        let mut index = 0;
        for column in columns {
            selected.push(format!(
                "{} AS {}",
                (self.item)(column.kind, index),
                column.name
            ));
            index += match column.kind {
                Kind::Blob => 2,
                Kind::Text | Kind::Integer | Kind::Boolean => 1,
            };
        }
        format!(
            "(SELECT {} FROM {})",
            selected.join(", "),
            (self.rows)(parameter)
        )
    }
}
