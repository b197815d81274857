//! How long to wait before trying something again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Delays that double up to a limit. Each is stretched at random by up to as much again, so that
/// callers who failed together do not come back together.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    attempts: Option<usize>,
    patience: Option<Duration>,
}

impl Backoff {
    /// For another of our own services, or for a write that lost a race. Both are soon over.
    pub const QUICK: Self = Self::between(Duration::from_millis(5), Duration::from_millis(100));

    /// For a database, a provider or another server, which must not be pressed while it is down.
    pub const SLOW: Self = Self::between(Duration::from_millis(250), Duration::from_secs(4));

    /// For looking at work elsewhere, which may end at once or take hours.
    pub const POLLING: Self = Self::between(Duration::from_millis(10), Duration::from_secs(1));

    const fn between(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            attempts: None,
            patience: None,
        }
    }

    /// Gives up once the delays would add up to more than this.
    pub const fn within(self, patience: Duration) -> Self {
        Self {
            patience: Some(patience),
            ..self
        }
    }

    /// Gives up after this many retries.
    pub const fn at_most(self, retries: usize) -> Self {
        Self {
            attempts: Some(retries),
            ..self
        }
    }
}

impl BackoffBuilder for Backoff {
    type Backoff = ExponentialBackoff;

    fn build(self) -> ExponentialBackoff {
        let builder = ExponentialBuilder::new()
            .with_jitter()
            .with_min_delay(self.first)
            .with_max_delay(self.longest)
            .with_total_delay(self.patience);
        match self.attempts {
            Some(retries) => builder.with_max_times(retries).build(),
            None => builder.without_max_times().build(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_to_their_limit_and_end_with_the_patience() {
        let patience = Duration::from_secs(2);
        let delays: Vec<_> = Backoff::QUICK.within(patience).build().collect();
        assert!(delays[0] <= Duration::from_millis(10));
        assert!(
            delays
                .iter()
                .all(|delay| *delay <= Duration::from_millis(200))
        );
        assert!((patience / 2..=patience).contains(&delays.iter().sum()));
        assert_eq!(Backoff::SLOW.at_most(3).build().count(), 3);
    }
}
