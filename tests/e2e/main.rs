//! Tests from outside: the binary against stand-in models and tools, the store over its contract,
//! and a simulation.
//!
//! Most run twice. `embedded` is one process on SQLite; `postgres` is five on PostgreSQL, and needs
//! `--ignored`. So do the test of the sandbox, which needs bubblewrap, and that of a worker in a
//! container.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

/// Declares each async function of a `Scenario` as a test in both tiers. An attribute is for the
/// embedded one.
macro_rules! scenarios {
    ($($(#[$needs:meta])? $name:ident),* $(,)?) => {
        mod embedded {
            $(#[tokio::test]
            $(#[$needs])?
            async fn $name() {
                super::$name(crate::support::Scenario::embedded().await).await;
            })*
        }

        mod postgres {
            $(#[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn $name() {
                super::$name(crate::support::Scenario::on_postgres().await).await;
            })*
        }
    };
}

mod a2a;
mod api;
mod applications;
mod approvals;
mod background;
mod budgets;
mod capacity;
#[path = "../chaos/mod.rs"]
mod chaos;
mod command_line;
mod command_targets;
mod container;
mod context;
mod conversations;
mod damage;
mod delegation;
mod durability;
mod entries;
mod erasure;
mod examples;
mod extensions;
mod failover;
mod feed;
mod files;
mod filters;
mod formats;
mod fuzz;
mod grpc;
mod guards;
mod handoffs;
mod history;
mod hosted_postgres;
mod limits;
mod loops;
mod masking;
mod mcp;
mod mcp_questions;
mod mcp_servers;
mod monitoring;
mod oidc;
mod operations;
mod outages;
mod owners;
mod policy;
mod providers;
mod rate_limits;
mod refusals;
mod remote;
mod retries;
mod reviewers;
mod runs;
mod sessions;
mod settings;
mod shortening;
#[path = "../sim/mod.rs"]
mod sim;
mod store;
mod stored;
mod support;
mod templates;
mod tool_files;
mod tools;
mod traces;
mod upgrade;
mod usage;
mod users;
mod waits;
mod webhooks;
mod workspace;
mod workspace_commands;
