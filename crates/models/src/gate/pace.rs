//! Finding a model's rate limit from its refusals, as TCP finds a link's speed.
//!
//! Requests are free until one is refused. The model is then paused for as long as the provider
//! asks, and requests are spaced out. Their rate grows with each one, quickly until the next
//! refusal and slowly after it, and every refusal cuts it back.

use std::time::Duration;

use tokio::time::Instant;

/// A task gives up its slot for any longer wait, and a fallback takes over.
pub(crate) const LONGEST_WAIT_IN_SLOT: Duration = Duration::from_secs(10);

/// For a refusal that names no time.
pub(crate) const USUAL_PAUSE: Duration = Duration::from_secs(1);
/// A limit may be raised sooner than its provider said, and only a request finds that out.
const LONGEST_PAUSE: Duration = Duration::from_mins(10);
/// Without a refusal for this long, requests are free again.
const FORGIVEN_AFTER: Duration = Duration::from_mins(1);

/// In requests a second.
const FIRST_RATE: f64 = 2.0;
const SLOWEST_RATE: f64 = 0.5;

/// Timers are not exact, so a request that is this late does not delay the next.
const TIMER_SLACK: Duration = Duration::from_millis(20);
/// How far back accepted requests count towards the first rate.
const MEMORY_SECONDS: f64 = 10.0;

pub(super) struct Pace {
    episode: Episode,
    throttle: Option<Throttle>,
    /// Accepted requests, each counting for less with its age at `counted_at`.
    accepted: f64,
    counted_at: Instant,
}

/// Counts the pauses. Requests that were sent together are refused together, and that is one
/// lesson.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Episode(u64);

struct Throttle {
    rate: f64,
    growth: Growth,
    paused_until: Instant,
    next_at: Instant,
    /// Since when no request has been accepted.
    refused_since: Option<Instant>,
    /// Whether other processes have yet to hear of the pause.
    is_news: bool,
}

#[derive(Clone, Copy)]
enum Growth {
    /// The rate doubles each second.
    Quick,
    /// It grows by a twentieth each second.
    Slow,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Go(Episode),
    WaitUntil(Instant),
    /// The wait is at least this long, and too long to hold a slot for.
    Leave(Duration),
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self {
            episode: Episode(0),
            throttle: None,
            accepted: 0.0,
            counted_at: now,
        }
    }

    pub fn episode(&self) -> Episode {
        self.episode
    }

    pub fn is_free(&mut self, now: Instant) -> bool {
        self.throttle
            .take_if(|throttle| now > throttle.paused_until + FORGIVEN_AFTER);
        self.throttle.is_none()
    }

    pub fn admit_if_free(&mut self, now: Instant) -> Option<Episode> {
        self.is_free(now).then_some(self.episode)
    }

    pub fn admit(&mut self, now: Instant) -> Verdict {
        let Some(throttle) = &mut self.throttle else {
            return Verdict::Go(self.episode);
        };
        let at = throttle.next_at.max(throttle.paused_until);
        if at > now {
            let is_hopeless = throttle
                .refused_since
                .is_some_and(|since| now - since > LONGEST_WAIT_IN_SLOT);
            if is_hopeless || at - now > LONGEST_WAIT_IN_SLOT {
                return Verdict::Leave(at - now);
            }
            return Verdict::WaitUntil(at);
        }
        let due = if now - at > TIMER_SLACK { now } else { at };
        throttle.next_at = due + Duration::from_secs_f64(1.0 / throttle.rate);
        throttle.rate += match throttle.growth {
            Growth::Quick => 0.7,
            Growth::Slow => 0.05,
        };
        Verdict::Go(self.episode)
    }

    pub fn note_accepted(&mut self, now: Instant) {
        self.accepted = self.accepted_lately(now) + 1.0;
        self.counted_at = now;
        if let Some(throttle) = &mut self.throttle {
            throttle.refused_since = None;
        }
    }

    /// `sent_in` is the episode of the request that was refused.
    pub fn note_refused(&mut self, now: Instant, sent_in: Episode, retry_after: Option<Duration>) {
        if sent_in == self.episode {
            self.episode.0 += 1;
            if let Some(throttle) = &mut self.throttle {
                throttle.slow_down();
            }
        }
        let throttle = self.pause(now, retry_after.unwrap_or(USUAL_PAUSE));
        throttle.refused_since.get_or_insert(now);
        throttle.is_news = true;
    }

    /// For a pause that another process was given.
    pub fn adopt_pause(&mut self, now: Instant, remaining: Duration) {
        // Its own pause comes back to a process a little longer, by the time that it travelled.
        let is_known =
            |throttle: &Throttle| now + remaining < throttle.paused_until + USUAL_PAUSE / 4;
        if !self.throttle.as_ref().is_some_and(is_known) {
            self.episode.0 += 1;
            self.pause(now, remaining);
        }
    }

    /// What is left of a pause that other processes have yet to hear of.
    pub fn take_new_pause(&mut self, now: Instant) -> Option<Duration> {
        let throttle = self.throttle.as_mut()?;
        let is_news = std::mem::take(&mut throttle.is_news);
        (is_news && throttle.paused_until > now).then(|| throttle.paused_until - now)
    }

    fn pause(&mut self, now: Instant, wait: Duration) -> &mut Throttle {
        let half_the_usual_rate = self.accepted_lately(now) / MEMORY_SECONDS / 2.0;
        let throttle = self.throttle.get_or_insert(Throttle {
            rate: half_the_usual_rate.max(FIRST_RATE),
            growth: Growth::Quick,
            paused_until: now,
            next_at: now,
            refused_since: None,
            is_news: false,
        });
        throttle.paused_until = throttle.paused_until.max(now + wait.min(LONGEST_PAUSE));
        throttle
    }

    fn accepted_lately(&self, now: Instant) -> f64 {
        self.accepted * (-(now - self.counted_at).as_secs_f64() / MEMORY_SECONDS).exp()
    }
}

impl Throttle {
    fn slow_down(&mut self) {
        // A model that refuses everything says nothing of its rate, which is found anew afterwards.
        if self.refused_since.is_some() {
            self.rate = (self.rate / 2.0).max(SLOWEST_RATE);
            if self.rate < FIRST_RATE {
                self.growth = Growth::Quick;
            }
            return;
        }
        let kept = match self.growth {
            Growth::Quick => 0.5,
            Growth::Slow => 0.8,
        };
        self.rate = (self.rate * kept).max(SLOWEST_RATE);
        self.growth = Growth::Slow;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends `calls` to a provider with a bucket of `burst` requests, which starts empty. Returns
    /// the seconds that this took, and the refusals.
    fn work_off(calls: u32, per_second: f64, burst: f64) -> (f64, u32) {
        let start = Instant::now();
        let mut now = start;
        let mut pace = Pace::new(now);
        let mut bucket = 0.0;
        let mut accepted = 0;
        let mut refused = 0;
        while accepted < calls {
            match pace.admit(now) {
                Verdict::WaitUntil(at) => {
                    bucket = burst.min(bucket + (at - now).as_secs_f64() * per_second);
                    now = at;
                }
                Verdict::Go(_) if bucket >= 1.0 => {
                    bucket -= 1.0;
                    accepted += 1;
                    pace.note_accepted(now);
                }
                Verdict::Go(episode) => {
                    refused += 1;
                    let wait = ((1.0 - bucket) / per_second).ceil();
                    pace.note_refused(now, episode, Some(Duration::from_secs_f64(wait)));
                }
                Verdict::Leave(wait) => panic!("it was sent away for {wait:?}"),
            }
        }
        ((now - start).as_secs_f64(), refused)
    }

    #[test]
    fn a_backlog_goes_at_about_the_limit_with_few_refusals() {
        for (per_second, burst) in [(1.0, 10.0), (8.3, 50.0), (10.0, 20.0), (100.0, 600.0)] {
            let calls = (per_second * 120.0) as u32;
            let (seconds, refused) = work_off(calls, per_second, burst);
            assert!(
                seconds < 120.0 * 1.1,
                "{seconds} s at {per_second} a second"
            );
            assert!(
                refused < calls / 4,
                "{refused} refusals at {per_second} a second"
            );
        }
    }

    #[test]
    fn tasks_leave_a_long_pause_and_a_model_that_only_refuses() {
        let now = Instant::now();
        let minute = Duration::from_mins(1);
        let mut paused = Pace::new(now);
        paused.note_refused(now, paused.episode(), Some(minute));
        assert_eq!(paused.admit(now), Verdict::Leave(minute));
        assert_eq!(paused.take_new_pause(now), Some(minute));
        assert!(paused.is_free(now + 3 * minute));

        let mut refusing = Pace::new(now);
        let later = now + 2 * LONGEST_WAIT_IN_SLOT;
        refusing.note_refused(now, refusing.episode(), None);
        refusing.note_refused(later, refusing.episode(), None);
        assert_eq!(refusing.admit(later), Verdict::Leave(USUAL_PAUSE));
    }
}
