//! Which spending caps a run is under. That depends on its user, which it may have inherited.

use retinue_model::{CapSubject, RunContext, SpendingCap};

/// Keeps those of the run's caps that are for it. A limit that names a tenant or a user takes the
/// place of those in the same unit, for the same subject and period, that name less.
pub(crate) fn keep_own(run: &mut RunContext) {
    let mut caps = std::mem::take(&mut run.caps);
    caps.retain(|cap| is_for(cap, run));
    for cap in &caps {
        let mut own = cap.clone();
        for closer in caps.iter().filter(|other| is_closer(other, cap)) {
            if closer.max_tokens.is_some() {
                own.max_tokens = None;
            }
            if closer.max_cost_usd.is_some() {
                own.max_cost_usd = None;
            }
        }
        if own.max_tokens.is_some() || own.max_cost_usd.is_some() {
            run.caps.push(own);
        }
    }
}

fn is_closer(cap: &SpendingCap, other: &SpendingCap) -> bool {
    cap.subject == other.subject && cap.period == other.period && closeness(cap) > closeness(other)
}

fn is_for(cap: &SpendingCap, run: &RunContext) -> bool {
    let has_subject = cap.subject() == CapSubject::Tenant || run.user.is_some();
    has_subject
        && (cap.tenant.is_empty() || cap.tenant == run.caller.tenant.as_str())
        && (cap.user.is_empty() || cap.user == run.user_label())
}

/// A user's name counts for more than a tenant's.
fn closeness(cap: &SpendingCap) -> u8 {
    2 * u8::from(!cap.user.is_empty()) + u8::from(!cap.tenant.is_empty())
}

#[cfg(test)]
mod tests {
    use retinue_model::{CapPeriod, User};

    use super::*;
    use crate::testing::new_run;

    #[test]
    fn the_closest_cap_of_each_kind_applies() {
        let tenant = new_run().context.caller.tenant;
        let cap = |name: &str, subject: CapSubject, tenant: &str, user: &str| SpendingCap {
            name: name.to_owned(),
            subject: subject.into(),
            period: CapPeriod::Day.into(),
            tenant: tenant.to_owned(),
            user: user.to_owned(),
            max_tokens: Some(1),
            max_cost_usd: None,
        };
        let dollars = SpendingCap {
            max_tokens: None,
            max_cost_usd: Some(1.0),
            ..cap("dollars", CapSubject::User, "", "")
        };
        let monthly = SpendingCap {
            period: CapPeriod::Month.into(),
            ..cap("monthly", CapSubject::User, "", "")
        };
        let caps = vec![
            cap("tenants", CapSubject::Tenant, "", ""),
            cap("another", CapSubject::Tenant, "another", ""),
            cap("users", CapSubject::User, "", ""),
            cap("ours", CapSubject::User, tenant.as_str(), ""),
            cap("ann", CapSubject::User, "", "ann"),
            monthly,
            dollars,
        ];
        for (user, expected) in [
            (None, &["tenants"][..]),
            (Some("bob"), &["tenants", "ours", "monthly", "dollars"]),
            (Some("ann"), &["tenants", "ann", "monthly", "dollars"]),
        ] {
            let mut run = RunContext {
                user: user.map(User::new),
                caps: caps.clone(),
                ..new_run().context
            };
            keep_own(&mut run);
            let names: Vec<_> = run.caps.iter().map(|cap| cap.name.as_str()).collect();
            assert_eq!(names, expected);
        }
    }
}
