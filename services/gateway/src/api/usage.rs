//! `UsageService`.

use retinue_config::Scope;
use retinue_mesh::call;
use retinue_proto::{
    Failure,
    api::{GetUsageRequest, GetUsageResponse, UsageDimension, usage_service_server::UsageService},
    mesh::SumUsageRequest,
    time,
};
use tonic::Request;

use super::{Answer, checks, present};
use crate::{Gateway, identity::Identity};

const MAX_NAME_BYTES: usize = 256;

#[tonic::async_trait]
impl UsageService for Gateway {
    async fn get_usage(&self, request: Request<GetUsageRequest>) -> Answer<GetUsageResponse> {
        let identity = Identity::of(request.extensions(), &[Scope::Run, Scope::Inspect])?;
        let mut filter = request.into_inner();
        check(&filter)?;
        filter.tenant = identity.which_tenant(filter.tenant)?;
        filter.principal = identity.whose(filter.principal, &[Scope::Inspect])?;
        let request = SumUsageRequest {
            filter: Some(filter),
        };
        let summed = call(self.0.store.client().sum_usage(request)).await?;
        Ok(present(summed.page)?.into())
    }
}

fn check(filter: &GetUsageRequest) -> Result<(), Failure> {
    check_day("first_day", &filter.first_day)?;
    check_day("last_day", &filter.last_day)?;
    if !filter.last_day.is_empty() && filter.last_day < filter.first_day {
        return Err(checks::invalid("`last_day` is before `first_day`"));
    }
    checks::user(&filter.user)?;
    checks::line("tenant", &filter.tenant, MAX_NAME_BYTES)?;
    checks::line("agent", &filter.agent, MAX_NAME_BYTES)?;
    checks::line("model", &filter.model, MAX_NAME_BYTES)?;
    let mut named = Vec::new();
    for number in &filter.group_by {
        let dimension = UsageDimension::try_from(*number).unwrap_or(UsageDimension::Unspecified);
        if dimension == UsageDimension::Unspecified || named.contains(&dimension) {
            return Err(checks::invalid(
                "`group_by` takes each known dimension at most once",
            ));
        }
        named.push(dimension);
    }
    Ok(())
}

fn check_day(field: &str, day: &str) -> Result<(), Failure> {
    let is_a_day = day.len() == "2027-01-31".len()
        && day
            .parse()
            .is_ok_and(|at| time::date(time::millis(at)) == day);
    if is_a_day || day.is_empty() {
        return Ok(());
    }
    Err(checks::invalid(format!("write `{field}` like 2027-01-31")))
}
