//! Finding a model's rate limit from its refusals, as TCP finds a link's speed.
//!
//! A refusal pauses the model for as long as the provider asks. That is all while refusals are few,
//! since they may have nothing to do with how fast we send. Once many requests are refused
//! together, requests are also spaced out. Their rate grows with each one, and every refusal cuts
//! it back. After a minute it is let rise again, until refusals show anew that there is a limit.

use std::{collections::HashSet, time::Duration};

use retinue_model::ConversationId;
use tokio::time::Instant;

use super::outliers::Outliers;

/// A task gives up its slot for any longer wait, and a fallback takes over.
pub(crate) const LONGEST_WAIT_IN_SLOT: Duration = Duration::from_secs(10);

/// For a refusal that names no time.
pub(crate) const USUAL_PAUSE: Duration = Duration::from_secs(1);
/// A limit may be raised sooner than its provider said, and only a request finds that out.
const LONGEST_PAUSE: Duration = Duration::from_mins(10);

/// So many refusals together, if they are this part of the last second's requests, show a limit.
const TELLING_REFUSALS: u32 = 5;
const TELLING_SHARE: f64 = 1.0 / 3.0;
const BELIEVED_FOR: Duration = Duration::from_mins(1);

/// In requests a second.
const FIRST_RATE: f64 = 2.0;
const SLOWEST_RATE: f64 = 0.5;
const FASTEST_RATE: f64 = 10_000.0;

/// Timers are not exact, so a request that is this late does not delay the next.
const TIMER_SLACK: Duration = Duration::from_millis(20);

pub(super) struct Pace {
    episode: Episode,
    sent: RecentRate,
    accepted: RecentRate,
    last_accepted: Option<Instant>,
    /// Of the last episode: how many requests its last second had, and how many were refused.
    volley: Volley,
    /// Set while the last answer was a refusal.
    refusing: Option<Refusing>,
    pub outliers: Outliers,
    paused_until: Instant,
    /// Whether other processes have yet to hear of the pause.
    is_news: bool,
    spacing: Option<Spacing>,
}

/// Counts the pauses. Requests that were sent together are refused together, and that is one
/// lesson.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Episode(u64);

/// A request that a rate limit has refused.
pub(crate) struct Refusal<'a> {
    pub retry_after: Option<Duration>,
    pub conversation: &'a ConversationId,
    /// Whether it has been refused so often that the fault may be its own, as when it is too large.
    pub is_suspect: bool,
}

/// Whom a refusal makes wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waiters {
    EveryTask,
    OnlyItsCall,
}

#[derive(Default)]
struct Volley {
    sent: f64,
    refused: u32,
}

struct Refusing {
    since: Instant,
    /// As many as it takes to show a limit.
    calls: HashSet<ConversationId>,
}

struct Spacing {
    rate: f64,
    growth: Growth,
    next_at: Instant,
    believed_until: Instant,
}

#[derive(Clone, Copy)]
enum Growth {
    /// The rate doubles each second, until the next refusal.
    Quick,
    /// It grows by a twentieth each second.
    Slow,
}

/// Events a second, in which each counts for less with its age.
struct RecentRate {
    rate: f64,
    at: Instant,
    memory_seconds: f64,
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
            sent: RecentRate {
                rate: 0.0,
                at: now,
                memory_seconds: 1.0,
            },
            accepted: RecentRate {
                rate: 0.0,
                at: now,
                memory_seconds: 10.0,
            },
            last_accepted: None,
            volley: Volley::default(),
            refusing: None,
            outliers: Outliers::default(),
            paused_until: now,
            is_news: false,
            spacing: None,
        }
    }

    pub fn episode(&self) -> Episode {
        self.episode
    }

    /// How long ago a request got through, if requests have lately had to wait for that.
    pub fn last_served(&self, now: Instant) -> Option<Duration> {
        let was_paused = self.episode != Episode(0) && now < self.paused_until + BELIEVED_FOR;
        self.last_accepted.filter(|_| was_paused).map(|at| now - at)
    }

    pub fn is_free(&mut self, now: Instant) -> bool {
        let is_forgiven = now > self.paused_until + BELIEVED_FOR;
        self.spacing
            .take_if(|spacing| is_forgiven || spacing.rate > FASTEST_RATE);
        self.spacing.is_none() && self.paused_until <= now
    }

    pub fn admit(&mut self, now: Instant) -> Verdict {
        let at = self.spacing.as_ref().map_or(self.paused_until, |spacing| {
            spacing.next_at.max(self.paused_until)
        });
        if at > now {
            let is_hopeless = self
                .refusing
                .as_ref()
                .is_some_and(|refusing| now - refusing.since > LONGEST_WAIT_IN_SLOT);
            if is_hopeless || at - now > LONGEST_WAIT_IN_SLOT {
                return Verdict::Leave(at - now);
            }
            return Verdict::WaitUntil(at);
        }
        if let Some(spacing) = &mut self.spacing {
            spacing.note_sent(if now - at > TIMER_SLACK { now } else { at });
        }
        self.sent.count(now);
        Verdict::Go(self.episode)
    }

    pub fn note_accepted(&mut self, now: Instant) {
        self.accepted.count(now);
        self.last_accepted = Some(now);
        self.refusing = None;
    }

    /// `sent_in` is the episode of the request that was refused.
    pub fn note_refused(
        &mut self,
        now: Instant,
        sent_in: Episode,
        refusal: &Refusal<'_>,
    ) -> Waiters {
        let wait = refusal.retry_after.unwrap_or(USUAL_PAUSE);
        if self.outliers.contains(now, refusal.conversation) {
            self.outliers.note_refused(now, refusal.conversation, wait);
            return Waiters::OnlyItsCall;
        }
        let calls_needed = if refusal.is_suspect {
            TELLING_REFUSALS as usize
        } else if refusal.retry_after.is_none() && self.spacing.is_none() {
            2
        } else {
            1
        };
        let refusing = self.refusing.get_or_insert_with(|| Refusing {
            since: now,
            calls: HashSet::new(),
        });
        if refusing.calls.len() < TELLING_REFUSALS as usize {
            refusing.calls.insert(refusal.conversation.clone());
        }
        if refusing.calls.len() < calls_needed {
            // Nor does it count towards sending others away.
            refusing.since = now;
            self.outliers.note_refused(now, refusal.conversation, wait);
            return Waiters::OnlyItsCall;
        }
        if sent_in == self.episode {
            self.begin_episode(now);
            if let Some(spacing) = &mut self.spacing {
                spacing.note_refused(now);
            }
        }
        self.volley.refused += 1;
        if self.volley.shows_a_limit() {
            self.believe_in_a_limit(now);
        }
        self.pause(now, wait);
        self.is_news = true;
        Waiters::EveryTask
    }

    /// For a pause that another process was given.
    pub fn adopt_pause(&mut self, now: Instant, remaining: Duration) {
        // Its own pause comes back to a process a little longer, by the time that it travelled.
        if now + remaining > self.paused_until + USUAL_PAUSE / 4 {
            self.begin_episode(now);
            self.pause(now, remaining);
        }
    }

    /// What is left of a pause that other processes have yet to hear of.
    pub fn take_new_pause(&mut self, now: Instant) -> Option<Duration> {
        let is_news = std::mem::take(&mut self.is_news);
        (is_news && self.paused_until > now).then(|| self.paused_until - now)
    }

    fn begin_episode(&mut self, now: Instant) {
        self.episode.0 += 1;
        // A pause that grows longer has seen no requests of its own.
        if self.paused_until <= now {
            self.volley = Volley {
                sent: self.sent.at(now),
                refused: 0,
            };
            self.sent.rate = 0.0;
        }
    }

    fn pause(&mut self, now: Instant, wait: Duration) {
        self.paused_until = self.paused_until.max(now + wait.min(LONGEST_PAUSE));
    }

    fn believe_in_a_limit(&mut self, now: Instant) {
        if self
            .spacing
            .as_ref()
            .is_none_or(|spacing| spacing.believed_until < now)
        {
            self.spacing = Some(Spacing {
                rate: (self.accepted.at(now) / 2.0).max(FIRST_RATE),
                growth: Growth::Quick,
                next_at: now,
                believed_until: now + BELIEVED_FOR,
            });
        }
    }
}

impl Volley {
    fn shows_a_limit(&self) -> bool {
        self.refused >= TELLING_REFUSALS && f64::from(self.refused) >= self.sent * TELLING_SHARE
    }
}

impl Spacing {
    fn note_sent(&mut self, at: Instant) {
        self.next_at = at + Duration::from_secs_f64(1.0 / self.rate);
        self.rate += match self.growth {
            Growth::Quick => 0.7,
            Growth::Slow => 0.05,
        };
    }

    fn note_refused(&mut self, now: Instant) {
        let factor = match self.growth {
            _ if self.believed_until < now => 2.0,
            Growth::Quick => 0.5,
            Growth::Slow => 0.8,
        };
        self.rate = (self.rate * factor).max(SLOWEST_RATE);
        self.growth = Growth::Slow;
    }
}

impl RecentRate {
    fn at(&self, now: Instant) -> f64 {
        self.rate * (-(now - self.at).as_secs_f64() / self.memory_seconds).exp()
    }

    fn count(&mut self, now: Instant) {
        self.rate = self.at(now) + 1.0 / self.memory_seconds;
        self.at = now;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const LATENCY: Duration = Duration::from_millis(20);
    const MINUTE: Duration = Duration::from_mins(1);

    fn refuse(
        pace: &mut Pace,
        now: Instant,
        sent_in: Episode,
        task: u32,
        wait: Duration,
    ) -> Waiters {
        let conversation = &ConversationId::new(task.to_string());
        // Task 0 is always refused.
        let refusal = Refusal {
            retry_after: Some(wait),
            conversation,
            is_suspect: task == 0,
        };
        pace.note_refused(now, sent_in, &refusal)
    }

    /// Has `tasks` make `calls` in all. `accepts` is given the seconds since the start. Returns the
    /// seconds that this took, and the refusals.
    fn work_off(calls: u32, tasks: u32, mut accepts: impl FnMut(f64) -> bool) -> (f64, u32) {
        let start = Instant::now();
        let mut pace = Pace::new(start);
        let mut in_flight = VecDeque::new();
        let mut accepted = 0;
        let mut refused = 0;
        let mut now = start;
        while accepted < calls {
            while (in_flight.len() as u32) < tasks.min(calls - accepted) {
                pace.is_free(now);
                let Verdict::Go(episode) = pace.admit(now) else {
                    break;
                };
                in_flight.push_back((now + LATENCY, episode, accepts((now - start).as_secs_f64())));
            }
            now += Duration::from_millis(1);
            while let Some((_, episode, is_accepted)) =
                in_flight.pop_front_if(|(at, ..)| *at <= now)
            {
                if is_accepted {
                    accepted += 1;
                    pace.note_accepted(now);
                } else {
                    refused += 1;
                    refuse(&mut pace, now, episode, refused, USUAL_PAUSE);
                }
            }
        }
        ((now - start).as_secs_f64(), refused)
    }

    fn bucket(per_second: f64, burst: f64) -> impl FnMut(f64) -> bool {
        let mut tokens = burst;
        let mut filled_at = 0.0;
        move |seconds| {
            tokens = burst.min(tokens + (seconds - filled_at) * per_second);
            filled_at = seconds;
            let has_room = tokens >= 1.0;
            tokens -= f64::from(u8::from(has_room));
            has_room
        }
    }

    #[test]
    fn a_backlog_goes_at_about_the_limit_with_few_refusals() {
        let cases = [
            (500, 8.33, 50.0),
            (5000, 8.33, 50.0),
            (600, 2.0, 60.0),
            (30_000, 100.0, 600.0),
        ];
        for (calls, per_second, burst) in cases {
            let (seconds, refused) = work_off(calls, 1000, bucket(per_second, burst));
            let ideal = (f64::from(calls) - burst) / per_second;
            assert!(
                seconds < ideal * 1.1,
                "{calls} calls took {seconds} s, not {ideal}"
            );
            // The first requests are all sent before any refusal has come.
            let later = refused - (calls.min(1000) - burst as u32);
            assert!(
                later < calls / 4,
                "{later} later refusals for {calls} calls"
            );
            assert!(calls != 500 || refused < calls, "{refused} refusals");
        }
    }

    #[test]
    fn refusals_that_do_not_depend_on_the_rate_cost_only_their_pauses() {
        let mut requests = 0;
        let (seconds, _) = work_off(1500, 150, |_| {
            requests += 1;
            requests % 10 != 0
        });
        assert!(seconds < 20.0, "{seconds}");
    }

    #[test]
    fn one_call_that_is_always_refused_pauses_nobody() {
        let now = Instant::now();
        let mut pace = Pace::new(now);
        for _ in 0..10 {
            assert_eq!(
                refuse(&mut pace, now, Episode(0), 0, MINUTE),
                Waiters::OnlyItsCall
            );
        }
        assert!(pace.is_free(now));
        assert_eq!(
            refuse(&mut pace, now, Episode(0), 1, MINUTE),
            Waiters::EveryTask
        );
    }

    #[test]
    fn tasks_leave_a_long_pause_and_a_model_that_only_refuses() {
        let now = Instant::now();
        let mut paused = Pace::new(now);
        refuse(&mut paused, now, Episode(0), 1, MINUTE);
        assert_eq!(paused.admit(now), Verdict::Leave(MINUTE));
        assert_eq!(paused.take_new_pause(now), Some(MINUTE));
        assert!(paused.is_free(now + MINUTE));

        let mut refusing = Pace::new(now);
        let later = now + 2 * LONGEST_WAIT_IN_SLOT;
        refuse(&mut refusing, now, Episode(0), 1, USUAL_PAUSE);
        refuse(&mut refusing, later, Episode(1), 2, USUAL_PAUSE);
        assert_eq!(refusing.admit(later), Verdict::Leave(USUAL_PAUSE));
    }
}
