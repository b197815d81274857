//! Adding up usage without turning "unknown" into zero.

use crate::api::Usage;

impl Usage {
    /// The usage of no calls, which is known to be zero.
    pub fn zero() -> Self {
        Self {
            input_tokens: Some(0),
            output_tokens: Some(0),
            cached_tokens: Some(0),
            reasoning_tokens: Some(0),
            cost_usd: Some(0.0),
            ..Self::default()
        }
    }

    /// Adds another's figures. One that either side does not know stays unknown.
    pub fn add(&mut self, other: &Self) {
        self.input_tokens = sum(self.input_tokens, other.input_tokens);
        self.output_tokens = sum(self.output_tokens, other.output_tokens);
        self.cached_tokens = sum(self.cached_tokens, other.cached_tokens);
        self.reasoning_tokens = sum(self.reasoning_tokens, other.reasoning_tokens);
        self.cost_usd = self
            .cost_usd
            .zip(other.cost_usd)
            .map(|(ours, theirs)| ours + theirs);
        self.model_calls = self.model_calls.saturating_add(other.model_calls);
    }

    /// What a running total has added to an earlier one.
    pub fn since(&self, earlier: &Self) -> Self {
        let added = |now: Option<u64>, then: Option<u64>| Some(now?.saturating_sub(then?));
        Self {
            input_tokens: added(self.input_tokens, earlier.input_tokens),
            output_tokens: added(self.output_tokens, earlier.output_tokens),
            model_calls: self.model_calls.saturating_sub(earlier.model_calls),
            ..Self::default()
        }
    }

    pub fn total_tokens(&self) -> Option<u64> {
        sum(self.input_tokens, self.output_tokens)
    }
}

fn sum(ours: Option<u64>, theirs: Option<u64>) -> Option<u64> {
    Some(ours?.saturating_add(theirs?))
}
