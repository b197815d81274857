//! Where the data is kept.

use clap::Args;
use retinue_store::{Location, Schema};

#[derive(Args)]
pub struct Database {
    /// sqlite://PATH or postgres://USER:PASSWORD@HOST/NAME [default: sqlite://.retinue/retinue.db]
    #[arg(
        id = "database",
        long = "database",
        global = true,
        env = "RETINUE_DATABASE",
        value_name = "URL",
        hide_env_values = true
    )]
    pub url: Option<String>,
    /// The PostgreSQL schema for Retinue's tables [default: the first of the user's search path]
    #[arg(
        long = "database-schema",
        global = true,
        env = "RETINUE_DATABASE_SCHEMA",
        value_name = "NAME"
    )]
    pub schema: Option<Schema>,
}

impl Database {
    pub fn location(&self) -> Location<'_> {
        Location {
            url: self
                .url
                .as_deref()
                .unwrap_or("sqlite://.retinue/retinue.db"),
            schema: self.schema.as_ref(),
        }
    }

    /// Its path, if it is a SQLite file.
    pub fn sqlite_file(&self) -> Option<&str> {
        self.location().url.strip_prefix("sqlite://")
    }
}
