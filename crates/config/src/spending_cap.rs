//! Limits on what a tenant or a user may spend in a day or a month.

use retinue_model::{CapPeriod, CapSubject, SpendingCap};

use crate::reader::Item;

pub(crate) fn read(name: &str, item: &Item<'_>) -> Option<SpendingCap> {
    let mut fields = item.fields();
    let subjects = [("tenant", CapSubject::Tenant), ("user", CapSubject::User)];
    let subject = fields
        .key(
            "for",
            "Whose spending it adds up: each tenant's, or each user's",
        )
        .require("tenant", |item| item.choice(&subjects));
    let periods = [("day", CapPeriod::Day), ("month", CapPeriod::Month)];
    let period = fields
        .key("per", "When it starts afresh, in UTC")
        .require("month", |item| item.choice(&periods));
    let tenant = fields
        .safety_key("tenant", "The only tenant that it is for; all by default")
        .read_or(String::new(), Item::tenant);
    let user = fields
        .safety_key("user", "The only user that it is for; all by default")
        .read_or(String::new(), Item::text);
    let max_tokens = fields
        .safety_key("max_tokens", "Input and output tokens")
        .read(|item| item.whole(0, 1_000_000_000_000_000));
    let max_cost_usd = fields
        .safety_key("max_cost_usd", "US dollars at the configured `prices`")
        .read(Item::amount);

    if !user.is_empty() && subject == Some(CapSubject::Tenant) {
        item.at("user").reject(
            "this cap is for tenants",
            "write `for: user`, or remove `user`",
        );
    }
    if !user.is_empty() && tenant.is_empty() {
        item.at("user").reject(
            "any tenant can have a user of this name",
            "add `tenant`, which is `default` unless a credential names another",
        );
    }
    if max_tokens.is_none() && max_cost_usd.is_none() {
        item.reject(
            "it sets no limit",
            "add `max_cost_usd: 100` or `max_tokens: 1000000`",
        );
    }
    Some(SpendingCap {
        name: name.to_owned(),
        subject: subject?.into(),
        period: period?.into(),
        tenant,
        user,
        max_tokens,
        max_cost_usd,
    })
}
