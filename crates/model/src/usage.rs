//! Tokens and cost, added up without turning "unknown" into zero.

use std::collections::BTreeMap;

use crate::Cost;

/// What some model calls used. A figure is `None` if any of them did not report it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// Tokens sent, cached ones included.
    pub input_tokens: Option<u64>,
    /// Tokens generated, reasoning included.
    pub output_tokens: Option<u64>,
    /// Input tokens read from the provider's cache.
    pub cached_tokens: Option<u64>,
    /// Output tokens spent on reasoning.
    pub reasoning_tokens: Option<u64>,
    /// How many calls completed.
    pub model_calls: u32,
    /// How many more never did, and are in the figures as estimates.
    pub estimated_calls: u32,
    /// Cost at the configured prices.
    pub cost_usd: Option<f64>,
}

/// What a whole run used.
#[derive(Clone, Debug, PartialEq)]
pub struct RunUsage {
    /// Of every agent.
    pub total: Usage,
    /// The same, for each `provider/model`.
    pub by_model: BTreeMap<String, Usage>,
    /// The sub-agents' share.
    pub delegated: Usage,
}

/// What one model call costs its run.
#[derive(Clone, Debug, PartialEq)]
pub struct Spending {
    /// The agent that made the call; empty if an older process did.
    pub agent: String,
    /// The `provider/model`.
    pub model: String,
    /// What the provider reported.
    pub usage: Usage,
    /// Tokens to charge to the budget: an estimate if none were reported.
    pub tokens: u64,
    /// Cost to charge to the budget, likewise.
    pub usd: f64,
}

/// The model call that a task is making, as far as its run's budget and usage need to know.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OpenModelCall {
    /// What it needs of the budget; `None` if there is no call, or no limit.
    pub reservation: Option<Cost>,
    /// What to charge if the task is taken from its process; `None` while no request is out.
    pub if_abandoned: Option<Box<Spending>>,
}

/// A task's part of its run's budget.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BudgetShare {
    /// Other calls have reserved all that is left.
    Wanted(Cost),
    /// It is set aside for the task's model call.
    Held(Cost),
}

impl Spending {
    /// Charges the budget what `usage` says.
    pub fn as_reported(agent: String, model: String, usage: Usage) -> Self {
        Self {
            agent,
            model,
            usage,
            tokens: usage.total_tokens().unwrap_or(0),
            usd: usage.cost_usd.unwrap_or(0.0),
        }
    }
}

impl BudgetShare {
    /// How much it is.
    pub fn cost(self) -> Cost {
        match self {
            Self::Wanted(cost) | Self::Held(cost) => cost,
        }
    }
}

impl Usage {
    /// The usage of no calls, which is known to be zero.
    pub const ZERO: Self = Self {
        input_tokens: Some(0),
        output_tokens: Some(0),
        cached_tokens: Some(0),
        reasoning_tokens: Some(0),
        model_calls: 0,
        estimated_calls: 0,
        cost_usd: Some(0.0),
    };

    /// The usage of calls that reported nothing.
    pub const UNKNOWN: Self = Self {
        input_tokens: None,
        output_tokens: None,
        cached_tokens: None,
        reasoning_tokens: None,
        model_calls: 0,
        estimated_calls: 0,
        cost_usd: None,
    };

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
        self.estimated_calls = self.estimated_calls.saturating_add(other.estimated_calls);
    }

    /// What a running total has added to an earlier one.
    pub fn since(&self, earlier: &Self) -> Self {
        let added = |now: Option<u64>, then: Option<u64>| Some(now?.saturating_sub(then?));
        Self {
            input_tokens: added(self.input_tokens, earlier.input_tokens),
            output_tokens: added(self.output_tokens, earlier.output_tokens),
            model_calls: self.model_calls.saturating_sub(earlier.model_calls),
            estimated_calls: self.estimated_calls.saturating_sub(earlier.estimated_calls),
            cost_usd: self
                .cost_usd
                .zip(earlier.cost_usd)
                .map(|(now, then)| (now - then).max(0.0)),
            ..Self::default()
        }
    }

    /// Input plus output.
    pub fn total_tokens(&self) -> Option<u64> {
        sum(self.input_tokens, self.output_tokens)
    }
}

impl Default for RunUsage {
    fn default() -> Self {
        Self {
            total: Usage::ZERO,
            by_model: BTreeMap::new(),
            delegated: Usage::ZERO,
        }
    }
}

fn sum(ours: Option<u64>, theirs: Option<u64>) -> Option<u64> {
    Some(ours?.saturating_add(theirs?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_that_one_call_lacks_stays_unknown() {
        let mut total = Usage::ZERO;
        total.add(&Usage {
            input_tokens: Some(5),
            model_calls: 1,
            ..Usage::default()
        });
        total.add(&Usage {
            input_tokens: Some(2),
            model_calls: 1,
            ..Usage::ZERO
        });
        assert_eq!(total.input_tokens, Some(7));
        assert_eq!(total.output_tokens, None);
        assert_eq!(total.model_calls, 2);
    }
}
