//! Telling a call that a provider will never take, such as one that is too large for its limit,
//! from one that only has to wait its turn.
//!
//! Being refused often proves nothing in a long line. What does is that the provider takes another
//! request during the wait that it gave this one.

use std::{collections::HashMap, time::Duration};

use retinue_model::ConversationId;
use tokio::time::Instant;

/// A call that has been passed over so often is at fault itself.
const STRIKES: u32 = 3;
/// Its conversation may have gone on elsewhere by then.
const REMEMBERED_FOR: Duration = Duration::from_mins(10);
const MAX_CALLS: usize = 1000;

/// Calls that were refused without pausing others, and have not been served since.
#[derive(Default)]
pub(super) struct Outliers(HashMap<ConversationId, Refused>);

struct Refused {
    at: Instant,
    /// `None` once the refusal has counted as a strike.
    wait: Option<Duration>,
    strikes: u32,
}

impl Outliers {
    pub fn contains(&self, now: Instant, conversation: &ConversationId) -> bool {
        self.0
            .get(conversation)
            .is_some_and(|call| call.strikes >= STRIKES && now < call.at + REMEMBERED_FOR)
    }

    pub fn note_refused(&mut self, now: Instant, conversation: &ConversationId, wait: Duration) {
        self.forget_old(now);
        let strikes = self.0.remove(conversation).map_or(0, |call| call.strikes);
        if self.0.len() < MAX_CALLS {
            let refused = Refused {
                at: now,
                wait: Some(wait),
                strikes,
            };
            self.0.insert(conversation.clone(), refused);
        }
    }

    pub fn note_accepted(&mut self, sent_at: Instant, conversation: &ConversationId) {
        self.forget_old(sent_at);
        self.0.remove(conversation);
        for call in self.0.values_mut().filter(|call| call.at < sent_at) {
            let waited = sent_at - call.at;
            if call.wait.take_if(|wait| waited < *wait).is_some() {
                call.strikes += 1;
            }
        }
    }

    fn forget_old(&mut self, now: Instant) {
        self.0.retain(|_, call| now < call.at + REMEMBERED_FOR);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAIT: Duration = Duration::from_secs(6);

    /// Whether a call is an outlier after rounds in which another is sent so long after its
    /// refusal, and served.
    fn is_outlier_after(rounds: u32, delay: Duration) -> bool {
        let refused = ConversationId::new("refused");
        let mut outliers = Outliers::default();
        let mut now = Instant::now();
        for _ in 0..rounds {
            outliers.note_refused(now, &refused, WAIT);
            outliers.note_accepted(now + delay, &ConversationId::new("served"));
            now += 2 * WAIT;
        }
        assert!(!outliers.contains(now + REMEMBERED_FOR, &refused));
        outliers.contains(now, &refused)
    }

    #[test]
    fn only_a_call_that_others_keep_passing_during_its_wait_is_at_fault() {
        assert!(is_outlier_after(STRIKES, WAIT / 2));
        assert!(!is_outlier_after(STRIKES - 1, WAIT / 2));
        assert!(!is_outlier_after(20, WAIT));
    }
}
