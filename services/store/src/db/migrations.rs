//! The scripts that set up the tables, in the form that sqlx runs them.

use std::borrow::Cow;

use sqlx::{
    SqlSafeStr,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
};

use super::OpenError;

pub(super) struct Script {
    pub name: &'static str,
    pub sql: &'static str,
}

/// The files of these names in a folder of `migrations`.
macro_rules! scripts {
    ($folder:literal: $($name:literal,)*) => {
        &[$(Script {
            name: $name,
            sql: include_str!(concat!(
                env!("CARGO_MANIFEST_DIR"), "/migrations/", $folder, "/", $name, ".sql"
            )),
        },)*]
    };
}
pub(super) use scripts;

/// Scripts are numbered by their place in the list, so a released one is never changed or moved.
pub(super) fn migrator(scripts: &[Script]) -> Migrator {
    let migration = |(version, script): (i64, &Script)| {
        Migration::new(
            version,
            Cow::Borrowed(script.name),
            MigrationType::Simple,
            script.sql.into_sql_str(),
            false,
        )
    };
    Migrator::with_migrations((1..).zip(scripts).map(migration).collect())
}

pub(super) fn migration_failed(place: &str, error: &MigrateError) -> OpenError {
    match error {
        MigrateError::VersionMissing(_) => written_by_newer(place),
        error => OpenError(format!("cannot set up the tables in {place}: {error}")),
    }
}

pub(super) fn written_by_newer(place: &str) -> OpenError {
    OpenError(format!(
        "{place} was written by a newer Retinue; upgrade this one"
    ))
}
