//! Usage that outlasts runs: adding to it, and adding it up.

use retinue_model::{Millis, RunContext, Spending};
use retinue_proto::{
    api::{self, GetUsageRequest, UsageDimension, UsageOrder, UsageTotals},
    mesh::Cost,
    time,
};
use serde_json::json;

use super::{
    Database, Error,
    Param::{Int, Text},
    UserKey,
    columns::{Column, JsonRow, Table, json_rows, named_row},
    postgres,
    rows::{Params, storable},
    sqlite,
};

/// How many sets of rows the stores spread their additions over.
pub(super) const SHARDS: i64 = 64;

const NANO_USD: f64 = 1e9;

/// Providers and remote agents report their own figures, and no sum of those may overflow.
const MAX_TOKENS_AT_ONCE: u64 = 10_000_000_000;
const MAX_USD_AT_ONCE: f64 = 10_000.0;

const REPORTED: [&str; 9] = [
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "reasoning_tokens",
    "nano_usd",
    "model_calls",
    "estimated_calls",
    "calls_without_tokens",
    "calls_without_cost",
];
const CHARGED: [&str; 2] = ["charged_tokens", "charged_nano_usd"];

json_rows! {
    SpendingRow {
        run_id: &'a str,
        tenant: &'a str,
        day: String,
        principal: &'a str,
        end_user: &'a str,
        agent: &'a str,
        model: String,
        input_tokens: i64,
        output_tokens: i64,
        cached_tokens: i64,
        reasoning_tokens: i64,
        nano_usd: i64,
        model_calls: u32,
        estimated_calls: u32,
        calls_without_tokens: u32,
        calls_without_cost: u32,
        charged_tokens: i64,
        charged_nano_usd: i64,
    }
}

named_row! {
    struct SumRow {
        tenant: String,
        principal: String,
        end_user: String,
        agent: String,
        model: String,
        day: String,
        month: String,
        input_tokens: i64,
        output_tokens: i64,
        cached_tokens: i64,
        reasoning_tokens: i64,
        nano_usd: i64,
        model_calls: i64,
        estimated_calls: i64,
        calls_without_tokens: i64,
        calls_without_cost: i64,
    }
}

/// Where a page of groups begins.
#[derive(Default)]
pub(crate) struct PageStart {
    /// The values of the group before it, if groups are sorted by those.
    pub after: Vec<String>,
    /// How many come before it, if they are sorted by a figure.
    pub skip: u32,
}

/// Whose spending a cap adds up.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spender {
    pub tenant: String,
    /// `None` for the whole tenant.
    pub person: Option<Person>,
}

/// A user of a principal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Person {
    pub principal: String,
    pub user: String,
    /// Whether that is the principal itself, which must not reset its cap by deleting its data.
    pub is_own_user: bool,
}

impl<'a> SpendingRow<'a> {
    pub fn new(run: &'a RunContext, call: &'a Spending, at: Millis) -> Self {
        let usage = &call.usage;
        let tokens = |count: Option<u64>| count.unwrap_or(0).min(MAX_TOKENS_AT_ONCE) as i64;
        let nano_usd = |usd: f64| (usd.clamp(0.0, MAX_USD_AT_ONCE) * NANO_USD).round() as i64;
        let calls = usage.model_calls.saturating_add(usage.estimated_calls);
        Self {
            run_id: run.id.as_str(),
            tenant: run.caller.tenant.as_str(),
            day: time::date(at),
            principal: run.caller.principal.as_str(),
            end_user: run.user_label(),
            agent: &call.agent,
            model: storable(&call.model),
            input_tokens: tokens(usage.input_tokens),
            output_tokens: tokens(usage.output_tokens),
            cached_tokens: tokens(usage.cached_tokens),
            reasoning_tokens: tokens(usage.reasoning_tokens),
            nano_usd: usage.cost_usd.map_or(0, nano_usd),
            model_calls: usage.model_calls,
            estimated_calls: usage.estimated_calls,
            calls_without_tokens: if usage.total_tokens().is_some() {
                0
            } else {
                calls
            },
            calls_without_cost: if usage.cost_usd.is_some() { 0 } else { calls },
            charged_tokens: tokens(Some(call.tokens)),
            charged_nano_usd: nano_usd(call.usd),
        }
    }
}

/// The statements that add rows to `usage` and to `tenant_usage`. `source` follows their `FROM`,
/// and ends with a `WHERE` clause.
pub(super) fn booking(source: &str, shard: i64) -> [String; 2] {
    let add = |table: &str, keys: &str, figures: &[&str]| {
        let columns = figures.join(", ");
        let sums = list(figures, |name| format!("sum({name})"));
        let additions = list(figures, |name| {
            format!("{name} = {table}.{name} + excluded.{name}")
        });
        // Rows are locked in one order, for stores that have drawn the same shard.
        format!(
            "INSERT INTO {table} ({keys}, shard, {columns})
             SELECT {keys}, {shard}, {sums} FROM {source} GROUP BY {keys} ORDER BY {keys}
             ON CONFLICT ({keys}, shard) DO UPDATE SET {additions}"
        )
    };
    let keys = "tenant, day, principal, end_user, agent, model";
    [
        add("usage", keys, &[&REPORTED[..], &CHARGED].concat()),
        add("tenant_usage", "tenant, day", &CHARGED),
    ]
}

fn list(names: &[&str], each: impl Fn(&str) -> String) -> String {
    let items: Vec<_> = names.iter().map(|name| each(name)).collect();
    items.join(", ")
}

fn sums(figures: &[&str]) -> String {
    list(figures, |name| {
        format!("CAST(coalesce(sum({name}), 0) AS bigint) AS {name}")
    })
}

/// Each dimension, with its name in a [`SumRow`] and the SQL that gives it.
const DIMENSIONS: [(UsageDimension, &str, &str); 7] = [
    (UsageDimension::Tenant, "tenant", "usage.tenant"),
    (UsageDimension::Principal, "principal", "usage.principal"),
    (UsageDimension::User, "end_user", "usage.end_user"),
    (UsageDimension::Agent, "agent", "usage.agent"),
    (UsageDimension::Model, "model", "usage.model"),
    (UsageDimension::Day, "day", "usage.day"),
    (UsageDimension::Month, "month", "substr(usage.day, 1, 7)"),
];

impl Database {
    /// Up to `limit` groups. Without `group_by` there is one, which is the total.
    pub async fn sum_usage(
        &self,
        filter: &GetUsageRequest,
        group_by: &[UsageDimension],
        start: &PageStart,
        limit: usize,
    ) -> Result<Vec<api::UsageRow>, Error> {
        let mut params = Params(vec![Int(limit as i64), Int(start.skip.into())]);
        let mut conditions = vec!["true".to_owned()];
        for (test, value) in [
            ("usage.tenant =", &filter.tenant),
            ("usage.day >=", &filter.first_day),
            ("usage.day <=", &filter.last_day),
            ("usage.principal =", &filter.principal),
            ("usage.end_user =", &filter.user),
            ("usage.agent =", &filter.agent),
            ("usage.model =", &filter.model),
        ] {
            if let Some(value) = params.bind_given(value) {
                conditions.push(format!("{test} {value}"));
            }
        }
        let mut selected = Vec::new();
        for (dimension, name, sql) in DIMENSIONS {
            let value = if group_by.contains(&dimension) {
                sql
            } else {
                "''"
            };
            selected.push(format!("{value} AS {name}"));
        }
        let sql_of = |wanted: &UsageDimension| {
            let found = DIMENSIONS
                .iter()
                .find(|(dimension, ..)| dimension == wanted);
            found.map(|(_, _, sql)| *sql)
        };
        let keys: Vec<_> = group_by.iter().filter_map(sql_of).collect();
        let keys = keys.join(", ");
        if !start.after.is_empty() {
            let values: Vec<_> = start.after.iter().map(|value| params.bind(value)).collect();
            conditions.push(format!("({keys}) > ({})", values.join(", ")));
        }
        let mut sql = format!(
            "SELECT {}, {} FROM usage WHERE {}",
            selected.join(", "),
            sums(&REPORTED),
            conditions.join(" AND ")
        );
        if !keys.is_empty() {
            let tokens = "sum(usage.input_tokens + usage.output_tokens) DESC";
            let order = match filter.order() {
                UsageOrder::Unspecified => keys.clone(),
                UsageOrder::Cost => format!("sum(usage.nano_usd) DESC, {tokens}, {keys}"),
                UsageOrder::Tokens => format!("{tokens}, {keys}"),
            };
            sql += &format!(" GROUP BY {keys} ORDER BY {order}");
        }
        sql += " LIMIT $1 OFFSET $2";
        let rows: Vec<SumRow> = self.read(&sql, &params.0).await?;
        Ok(rows.into_iter().map(Into::into).collect())
    }

    /// What caps count of a tenant's or a user's spending, from `first_day` on.
    pub async fn spent_since(&self, spender: &Spender, first_day: &str) -> Result<Cost, Error> {
        let mut params = Params(vec![Text(&spender.tenant), Text(first_day)]);
        let rows = match &spender.person {
            None => "tenant_usage WHERE tenant = $1 AND day >= $2".to_owned(),
            Some(person) => {
                let principal = params.bind(&person.principal);
                let mut names = vec![params.bind(&person.user)];
                if person.is_own_user {
                    names.push("''".to_owned());
                }
                // With a plain `=`, rows may be looked for among all those of their days.
                let rows_of = |name: &String| {
                    format!(
                        "SELECT * FROM usage WHERE tenant = $1 AND principal = {principal}
                         AND (end_user, day) >= ({name}, $2) AND (end_user, day) <= ({name}, '~')"
                    )
                };
                let rows: Vec<_> = names.iter().map(rows_of).collect();
                format!("({}) own", rows.join(" UNION ALL "))
            }
        };
        let sql = format!("SELECT {} FROM {rows}", sums(&CHARGED));
        let found: Vec<(i64, i64)> = self.read(&sql, &params.0).await?;
        Ok(found
            .first()
            .map_or(Cost::default(), |(tokens, nano_usd)| Cost {
                tokens: *tokens as u64,
                usd: *nano_usd as f64 / NANO_USD,
            }))
    }

    /// Keeps a user's figures without their name. The rows move to shards that no store adds to.
    pub async fn unname_usage_of(&self, user: UserKey<'_>) -> Result<(), Error> {
        let sql = "UPDATE usage SET end_user = '', shard = shard + $4
            WHERE tenant = $1 AND principal = $2 AND end_user = $3";
        let offset = SHARDS * fastrand::i64(1..1 << 54);
        let params = [
            Text(user.tenant),
            Text(user.owner),
            Text(user.name),
            Int(offset),
        ];
        self.change::<()>(sql, &params).await.map(drop)
    }

    /// Adds the rows of those runs that are still in `unbooked_runs`, and takes them out of it.
    pub(super) async fn book_older_runs(
        &self,
        run_ids: &[&str],
        rows: Table<SpendingRow<'_>>,
    ) -> Result<(), Error> {
        let unpacking = match self {
            Self::Postgres(_) => postgres::UNPACKING,
            Self::Sqlite(_) => sqlite::UNPACKING,
        };
        let ours = format!(
            "{} given WHERE (SELECT taken_by FROM unbooked_runs WHERE id = given.run_id) = $3",
            unpacking.subquery(SpendingRow::COLUMNS, 2)
        );
        // Another store that is doing the same waits at the first of these, and then finds no row.
        let mut statements =
            vec!["UPDATE unbooked_runs SET taken_by = $3 WHERE id {in_list}".to_owned()];
        statements.extend(booking(&ours, 0));
        statements.push("DELETE FROM unbooked_runs WHERE id {in_list}".to_owned());
        let taker = format!("{:x}", fastrand::u64(..));
        let run_ids = json!(run_ids).to_string();
        self.change_together(
            &statements,
            &[Text(&run_ids), Text(&rows.finish()), Text(&taker)],
        )
        .await
    }
}

impl From<SumRow> for api::UsageRow {
    fn from(row: SumRow) -> Self {
        let totals = UsageTotals {
            input_tokens: row.input_tokens as u64,
            output_tokens: row.output_tokens as u64,
            cached_tokens: row.cached_tokens as u64,
            reasoning_tokens: row.reasoning_tokens as u64,
            cost_usd: row.nano_usd as f64 / NANO_USD,
            model_calls: row.model_calls as u64,
            estimated_calls: row.estimated_calls as u64,
            calls_without_tokens: row.calls_without_tokens as u64,
            calls_without_cost: row.calls_without_cost as u64,
        };
        Self {
            tenant: row.tenant,
            principal: row.principal,
            user: row.end_user,
            agent: row.agent,
            model: row.model,
            day: row.day,
            month: row.month,
            totals: Some(totals),
        }
    }
}
