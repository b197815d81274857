//! A provider's `requests_per_minute` and `tokens_per_minute`, as far as they are this process's.
//!
//! Each is a bucket that fills at the process's share of the limit, and holds a second's worth. A
//! request goes once no bucket is in debt, and may then leave it so. That lets any request through
//! in the end, however large it is and however small the share.

use std::{sync::Mutex, time::Duration};

use retinue_mesh::lock;
use retinue_model::RunContext;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::fair_semaphore::FairSemaphore;

/// A minute's limit is spread over this long, which leaves room for what a bucket holds and for
/// requests that take different times to arrive.
const SPREAD_SECONDS: f64 = 62.0;

pub(crate) struct Quota {
    state: Mutex<State>,
    /// Its holder is the next to be sent.
    turn: FairSemaphore,
    changed: Notify,
}

/// A process's part of a provider's limits.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub fraction: f64,
    /// How many processes have a part, this one included.
    pub holders: u32,
    pub until: Instant,
}

struct State {
    requests: Option<Bucket>,
    tokens: Option<Bucket>,
    share: Share,
    filled_at: Instant,
    /// Until when a call has had to wait, or will.
    short_until: Option<Instant>,
    last_used: Option<Instant>,
}

struct Bucket {
    limit: f64,
    balance: f64,
}

/// What a request has been charged on an estimate. Dropping it corrects that.
pub(super) struct Charge<'a> {
    quota: &'a Quota,
    /// Its input, until more is known.
    pub used_tokens: u64,
    requests: f64,
    tokens: f64,
}

impl Quota {
    /// `None` if there is no limit.
    pub fn new(requests: Option<u32>, tokens: Option<u32>) -> Option<Self> {
        requests.or(tokens)?;
        let now = Instant::now();
        let bucket = |limit: u32| Bucket {
            limit: limit.into(),
            balance: 0.0,
        };
        let state = State {
            requests: requests.map(bucket),
            tokens: tokens.map(bucket),
            share: Share {
                fraction: 0.0,
                holders: 1,
                until: now,
            },
            filled_at: now,

            short_until: None,
            last_used: None,
        };
        Some(Self {
            state: Mutex::new(state),
            turn: FairSemaphore::new(1),
            changed: Notify::new(),
        })
    }

    pub(super) async fn charge(
        &self,
        input_tokens: u64,
        output_tokens: u64,
        run: &RunContext,
    ) -> Charge<'_> {
        let _turn = self.turn.acquire(run).await;
        loop {
            let changed = self.changed.notified();
            let at = {
                let now = Instant::now();
                let mut state = lock(&self.state);
                let Some(at) = state.wait(now) else {
                    return self.debit(&mut state, input_tokens, output_tokens);
                };
                at
            };
            timeout_at(at, changed).await.ok();
        }
    }

    fn debit(&self, state: &mut State, input_tokens: u64, output_tokens: u64) -> Charge<'_> {
        let tokens = input_tokens.saturating_add(output_tokens) as f64;
        let holders = state.share.holders;
        Charge {
            quota: self,
            used_tokens: input_tokens,
            requests: state
                .requests
                .as_mut()
                .map_or(0.0, |bucket| bucket.debit(1.0, holders)),
            tokens: state
                .tokens
                .as_mut()
                .map_or(0.0, |bucket| bucket.debit(tokens, holders)),
        }
    }

    pub fn set_share(&self, share: Share) {
        let mut state = lock(&self.state);
        state.fill(Instant::now());
        state.share = share;
        self.changed.notify_waiters();
    }

    pub fn has_share(&self) -> bool {
        Instant::now() < lock(&self.state).share.until
    }

    /// Whether this process has wanted to send a request within `period`.
    pub fn was_used_within(&self, period: Duration) -> bool {
        lock(&self.state)
            .last_used
            .is_some_and(|at| at.elapsed() < period)
    }

    /// Whether it has had to hold one back.
    pub fn was_short_within(&self, period: Duration) -> bool {
        lock(&self.state)
            .short_until
            .is_some_and(|at| at.elapsed() < period)
    }

    /// Returns whether the process had any use for a share.
    pub fn give_up(&self) -> bool {
        lock(&self.state).last_used.take().is_some()
    }

    /// A call is on its way here, so the process must ask for a share.
    pub fn note_use(&self) {
        lock(&self.state).last_used = Some(Instant::now());
    }
}

impl State {
    /// When to look again, unless a request may go now.
    fn wait(&mut self, now: Instant) -> Option<Instant> {
        self.last_used = Some(now);
        self.fill(now);
        let fraction = self.share.fraction;
        let seconds = if now < self.share.until && fraction > 0.0 {
            let buckets = self.requests.iter().chain(&self.tokens);
            buckets
                .map(|bucket| -bucket.balance / bucket.rate(fraction))
                .fold(0.0, f64::max)
        } else {
            f64::MAX
        };
        if seconds <= 0.0 {
            return None;
        }
        let at = now + Duration::from_secs_f64(seconds.min(1.0));
        self.short_until = Some(at);
        Some(at)
    }

    fn fill(&mut self, now: Instant) {
        let seconds = (now.min(self.share.until) - self.filled_at).as_secs_f64();
        self.filled_at = now;
        for bucket in self.requests.iter_mut().chain(&mut self.tokens) {
            let rate = bucket.rate(self.share.fraction);
            bucket.balance = (bucket.balance + rate * seconds).min(rate);
        }
    }
}

impl Bucket {
    /// For each second.
    fn rate(&self, fraction: f64) -> f64 {
        self.limit * fraction / SPREAD_SECONDS
    }

    /// Returns what it took. That is more than `amount`, so that a minute has room for the debt
    /// that each of the `holders` may have at its end.
    fn debit(&mut self, amount: f64, holders: u32) -> f64 {
        let usable = (self.limit + 1.0 - amount * f64::from(holders)).max(self.limit / 2.0);
        let taken = amount * self.limit / usable;
        self.balance -= taken;
        taken
    }
}

impl Charge<'_> {
    /// The request was never sent.
    pub fn refund(mut self) {
        if let Some(bucket) = &mut lock(&self.quota.state).requests {
            bucket.balance += self.requests;
        }
        self.used_tokens = 0;
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.quota.state);
        let holders = state.share.holders;
        if let Some(bucket) = &mut state.tokens {
            bucket.balance += self.tokens;
            bucket.debit(self.used_tokens as f64, holders);
        }
        self.quota.changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When each of `holders` equal processes sends, over five minutes with a backlog.
    fn sendings(limit: u32, amount: f64, holders: u32) -> Vec<Duration> {
        let mut times = Vec::new();
        for _ in 0..holders {
            let mut state = Quota::new(None, Some(limit))
                .unwrap()
                .state
                .into_inner()
                .unwrap();
            let start = state.filled_at;
            let until = start + Duration::from_mins(5);
            state.share = Share {
                fraction: 1.0 / f64::from(holders),
                holders,
                until,
            };
            let mut now = start;
            while now < until {
                match state.wait(now) {
                    Some(at) => now = at + Duration::from_millis(1),
                    None => {
                        state.tokens.as_mut().unwrap().debit(amount, holders);
                        times.push(now - start);
                    }
                }
            }
        }
        times
    }

    #[test]
    fn no_minute_passes_the_limit_and_most_of_it_is_used() {
        for (limit, amount, holders) in [
            (1, 1, 1),
            (6, 1, 1),
            (600, 1, 1),
            (60, 1, 5),
            (10_000, 3000, 1),
            (90_000, 2000, 3),
        ] {
            let times = sendings(limit, amount.into(), holders);
            for start in &times {
                let minute = *start..*start + Duration::from_mins(1);
                let used = times.iter().filter(|at| minute.contains(at)).count() as u32 * amount;
                assert!(used <= limit, "{used} of {limit} from {start:?} on");
            }
            assert!(
                times.len() as u32 * amount * 4 >= 5 * limit * 5 / 2,
                "{} under {limit}",
                times.len()
            );
        }
    }
}
