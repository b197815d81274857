//! What a run takes over from the one before it: its user and its metadata.

use std::collections::BTreeMap;

use retinue_model::{Code, Failure, MAX_METADATA_BYTES, RunContext, User, metadata_bytes};

/// Refused if the conversation is another user's.
pub(crate) fn inherit(run: &mut RunContext, previous: Option<&RunContext>) -> Result<(), Failure> {
    if let Some(previous) = previous {
        run.user = user(run, previous)?;
        run.metadata = metadata(run, previous.metadata.clone())?;
    } else if run.session.is_some() {
        run.metadata = metadata(run, BTreeMap::new())?;
    }
    Ok(())
}

fn user(run: &RunContext, previous: &RunContext) -> Result<Option<User>, Failure> {
    let whose = match (&run.user, &previous.user) {
        (None, kept) => return Ok(kept.clone()),
        (Some(named), Some(kept)) if named == kept => return Ok(Some(named.clone())),
        // A token that is its own user goes on with what it began before runs had users.
        (Some(named), None) if run.is_own_user => {
            return Ok(Some(named.clone()));
        }
        (Some(_), Some(_)) => "belongs to another user",
        (Some(_), None) => "began without a user",
    };
    Err(Code::PermissionDenied.because(format!(
        "session {} {whose}; give this user a session with an id of its own",
        run.session_label()
    )))
}

fn metadata(
    run: &RunContext,
    mut merged: BTreeMap<String, String>,
) -> Result<BTreeMap<String, String>, Failure> {
    for (key, value) in &run.metadata {
        if value.is_empty() {
            merged.remove(key);
        } else {
            merged.insert(key.clone(), value.clone());
        }
    }
    if metadata_bytes(&merged) > MAX_METADATA_BYTES {
        return Err(Code::InvalidArgument.because(format!(
            "the session's metadata would be over {MAX_METADATA_BYTES} bytes; remove a key by \
             giving it an empty value"
        )));
    }
    Ok(merged)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::new_run;

    fn run_for(user: Option<&str>) -> RunContext {
        RunContext {
            user: user.map(User::new),
            ..new_run().context
        }
    }

    fn run_with(metadata: &[(&str, &str)]) -> RunContext {
        let owned = |(key, value): &(&str, &str)| (key.to_string(), value.to_string());
        RunContext {
            metadata: metadata.iter().map(owned).collect(),
            ..new_run().context
        }
    }

    #[test]
    fn a_conversation_keeps_its_user_and_takes_no_other() {
        for (kept, named, expected) in [
            (None, None, Ok(None)),
            (Some("ann"), None, Ok(Some("ann"))),
            (Some("ann"), Some("ann"), Ok(Some("ann"))),
            (Some("ann"), Some("Ann"), Err(Code::PermissionDenied)),
            (None, Some("ann"), Err(Code::PermissionDenied)),
            (None, Some("p"), Err(Code::PermissionDenied)),
            (Some("ann"), Some("p"), Err(Code::PermissionDenied)),
        ] {
            let found = user(&run_for(named), &run_for(kept)).map_err(|failure| failure.code);
            assert_eq!(found, expected.map(|user| user.map(User::new)));
        }
    }

    #[test]
    fn a_token_that_is_its_own_user_goes_on_with_a_conversation_that_has_none() {
        let own = RunContext {
            is_own_user: true,
            ..run_for(Some("p"))
        };
        assert_eq!(user(&own, &run_for(None)).unwrap(), own.user);
        assert!(user(&own, &run_for(Some("ann"))).is_err());
    }

    #[test]
    fn metadata_is_added_to_replaced_and_removed_within_its_limit() {
        let previous = run_with(&[("plan", "gold"), ("page", "cart"), ("coupon", "x")]);
        let run = run_with(&[("page", "help"), ("coupon", ""), ("city", "Oslo")]);
        let expected = run_with(&[("plan", "gold"), ("page", "help"), ("city", "Oslo")]);
        assert_eq!(
            metadata(&run, previous.metadata.clone()).unwrap(),
            expected.metadata
        );

        let large = "x".repeat(MAX_METADATA_BYTES - 5);
        let refused = metadata(&run_with(&[("large", &large)]), previous.metadata);
        assert_eq!(refused.unwrap_err().code, Code::InvalidArgument);
    }
}
