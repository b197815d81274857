//! What `retinue usage` adds up.

use std::num::NonZeroUsize;

use clap::{Args, ValueEnum};
use retinue_model::wire::or_empty;
use retinue_proto::{
    api::{GetUsageRequest, UsageDimension, UsageOrder},
    time,
};

use super::{
    Target,
    client::{OfUser, Whose},
    filter,
};

#[derive(Args)]
pub struct Usage {
    /// What to give a row for; several are joined by commas
    #[arg(
        long,
        value_name = "WHAT",
        value_delimiter = ',',
        default_value = "day"
    )]
    by: Vec<By>,
    /// Put the rows with the most of this first [default: sort by what they are for]
    #[arg(long, value_name = "FIGURE")]
    sort: Option<Figure>,
    /// The first day in UTC that counts: a date, or an age such as 7d [default: the first of all]
    #[arg(long, value_name = "DAY", value_parser = day)]
    from: Option<String>,
    /// The last day that counts [default: today]
    #[arg(long, value_name = "DAY", value_parser = day)]
    to: Option<String>,
    /// Only that of this tenant. A server with authentication gives only the caller's
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    #[command(flatten)]
    whose: Whose,
    #[command(flatten)]
    of_user: OfUser,
    /// Only the calls that this agent made
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only the calls that this model answered
    #[arg(long, value_name = "PROVIDER/MODEL")]
    of_model: Option<String>,
    /// List at most this many rows. The total counts them all
    #[arg(long, default_value = "1000", value_name = "COUNT")]
    pub limit: NonZeroUsize,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Clone, Copy, ValueEnum)]
enum By {
    Tenant,
    Principal,
    User,
    Agent,
    Model,
    Day,
    Month,
}

#[derive(Clone, Copy, ValueEnum)]
enum Figure {
    Cost,
    Tokens,
}

impl Usage {
    pub fn request(&self) -> GetUsageRequest {
        let order = match self.sort {
            None => UsageOrder::Unspecified,
            Some(Figure::Cost) => UsageOrder::Cost,
            Some(Figure::Tokens) => UsageOrder::Tokens,
        };
        GetUsageRequest {
            order: order.into(),
            first_day: or_empty(self.from.clone()),
            last_day: or_empty(self.to.clone()),
            group_by: self.by.iter().map(|by| by.dimension().into()).collect(),
            tenant: or_empty(self.tenant.clone()),
            principal: self.whose.principal(),
            user: self.of_user.user(),
            agent: or_empty(self.agent.clone()),
            model: or_empty(self.of_model.clone()),
            ..GetUsageRequest::default()
        }
    }
}

impl By {
    fn dimension(self) -> UsageDimension {
        match self {
            Self::Tenant => UsageDimension::Tenant,
            Self::Principal => UsageDimension::Principal,
            Self::User => UsageDimension::User,
            Self::Agent => UsageDimension::Agent,
            Self::Model => UsageDimension::Model,
            Self::Day => UsageDimension::Day,
            Self::Month => UsageDimension::Month,
        }
    }
}

fn day(text: &str) -> Result<String, &'static str> {
    let at = filter::time(text).map_err(|_| "write it like 2027-01-31 or 7d")?;
    Ok(time::date(time::millis(at)))
}
